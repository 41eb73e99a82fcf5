"""Counts the FLOPs of a training step or of a client's block from the model's shapes."""

import math
from typing import NamedTuple

from flax.traverse_util import flatten_dict

from wc_jax.models.generator import block_index
from wc_jax.models.spec import ModelSpec
from wc_jax.training.config import DistillConfig, FlowConfig, StageConfig


class Pass(NamedTuple):
    """The size of one forward pass of a window through the DiT's layers."""

    frames: float
    pairs: float  # The number of pairs of a query frame and a key frame that it sees.
    context: int = 0  # Frames whose keys and values are kept for later ones.


def _bidirectional(frames: int) -> Pass:
    return Pass(frames, frames**2)


def _causal(frames: int, block: int) -> Pass:
    blocks = block_index(frames, block)
    return Pass(frames, int((blocks <= blocks[:, None]).sum()))


def _teacher_forced(frames: int, scored: int, block: int) -> Pass:
    """Returns the pass over the context without its last block, and over the noisy frames from `scored` on."""
    context = _causal(frames - block, block)
    whole = _causal(frames, block)
    unscored = _causal(scored, block)
    return Pass(context.frames + frames - scored, context.pairs + whole.pairs - unscored.pairs, frames - block)


def forward_flops(spec: ModelSpec, work: Pass) -> float:
    """Returns the FLOPs of the DiT's layers in a pass. At the paper's size, embeddings and head add less than 1%."""
    c = spec.generator
    tokens = math.prod(spec.token_grid)
    text = 4 * c.dim * (c.dim + c.text_len) if c.text_dim else 0
    linear = 8 * c.dim**2 + 4 * c.dim * c.ffn_dim + text
    return c.layers * tokens * (work.frames * linear + work.pairs * c.views * tokens * 4 * c.dim)


def block_flops(spec: ModelSpec, frames: int) -> float:
    """Returns the FLOPs with which a client generates the last block of a window of `frames` latent frames.

    They count the prefill of the KV cache and every denoising step in full, without any work that a client can skip.
    For a carried cache they are the mean over its blocks.
    """
    block = spec.block
    step = Pass(block, block * frames)
    prefill, write = (
        forward_flops(spec, x) for x in (_causal(frames - block, block), Pass(block, block * (frames - block)))
    )
    context = write + (prefill - write) / spec.sampling.prefill_every
    return context + len(spec.schedule.steps) * forward_flops(spec, step)


def flow_passes(config: StageConfig) -> list[tuple[float, Pass]]:
    """Returns, for each kind of window in a run, the fraction of the steps that train on it and its pass."""
    block = config.model.block
    memory = config.memory.share
    short = config.short_share
    kinds = []
    for fraction, frames, has_memory in [
        ((1 - memory) * short, 1 + block, False),
        ((1 - memory) * (1 - short), config.frames, False),
        (memory * short, 1 + 2 * block, True),
        (memory * (1 - short), 1 + 2 * block + config.memory.recent, True),
    ]:
        causal = _teacher_forced(frames, frames - block if has_memory else 1, block)
        if fraction > 0:
            kinds.append((fraction, causal if config.stage == 3 else _bidirectional(frames)))
    return kinds


def _sliding(config: StageConfig) -> tuple[int, Pass, Pass]:
    """Returns the blocks of a rollout that slides its window, with the prefill and one denoising step of each."""
    block = config.model.block
    context = 1 + config.model.sampling.recent + block * bool(config.memory.share)
    return (config.frames - 1) // block, _causal(context, block), Pass(block, block * (context + block))


def gradient_pass(config: DistillConfig) -> Pass:
    """Returns the work that carries stage 4's gradient."""
    if config.growing_cache:
        return _teacher_forced(config.frames, 0, config.model.block)
    blocks, prefill, step = _sliding(config)
    steps = 1 + config.model.carries_cache  # A carried cache keeps room for a prefill and for a write.
    frames = blocks * (prefill.frames + steps * step.frames)
    return Pass(frames, blocks * (prefill.pairs + steps * step.pairs), blocks * int(prefill.frames))


def _flow_flops(spec: ModelSpec, work: Pass, backward: int) -> float:
    """Returns the FLOPs of a window's loss and gradient, with its embeddings and head."""
    c = spec.generator
    shapes = flatten_dict(spec.param_shapes(), sep="/")

    def frame_flops(*modules: str) -> int:
        kernels = (x for name, x in shapes.items() if name.startswith(modules) and name.endswith("/kernel"))
        return 2 * math.prod(spec.token_grid) * sum(x.size for x in kernels)

    layers = forward_flops(spec, work)
    window = work.frames
    if work.context:  # Of the context's last layer, only the keys and values are needed.
        keys_values = work.context * math.prod(spec.token_grid) * 4 * c.dim**2
        layers -= forward_flops(spec, _causal(work.context, spec.block)) / c.layers - keys_values
        window = work.context + spec.block
    head = (work.frames - work.context) * frame_flops("head/head")
    embeddings = window * frame_flops("state_injector", "ray_embedding/mlp/out")
    # The latents and the rays need no gradient.
    inputs = work.frames * frame_flops("patch_embedding") + window * frame_flops("ray_embedding/mlp/hidden")
    return backward * (layers + head + embeddings) + (backward - 1) * inputs


def step_flops(config: StageConfig, spec: ModelSpec) -> float:
    """Returns the mean FLOPs of a run's steps. The teacher and the critic count as having the student's size."""
    # The cost of a pass with gradients, in forward passes. Frozen matrices need none, and remat is not counted.
    backward = 2 if config.lora.rank or "blocks" in config.frozen else 3
    if isinstance(config, FlowConfig):
        return config.batch_size * sum(w * _flow_flops(spec, work, backward) for w, work in flow_passes(config))
    assert isinstance(config, DistillConfig)
    works = _causal(config.frames, spec.block), gradient_pass(config), _bidirectional(config.frames)
    causal, exit_step, score = (forward_flops(spec, work) for work in works)
    rollout = causal * (1 + config.rollout_steps)  # One more pass writes the KV cache.
    if not config.growing_cache:
        blocks, prefill, step = _sliding(config)
        rollout = blocks * (forward_flops(spec, prefill) + config.rollout_steps * forward_flops(spec, step))
        rollout += config.lead_frames / spec.block / 2 * block_flops(spec, int(prefill.frames) + spec.block)
    student = rollout + backward * exit_step + 2 * score
    critic = rollout + exit_step * config.growing_cache + backward * score
    return config.batch_size * (student / config.generator_every + critic)
