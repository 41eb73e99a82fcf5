"""The work and the memory of a stage's step, by arithmetic on its shapes. Nothing is allocated."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh

from wc_jax.game import BLOCK
from wc_jax.models.generator import block_index
from wc_jax.parallel.mesh import DATA, FSDP, shardings
from wc_jax.spec import ModelSpec
from wc_jax.training import distill, loop
from wc_jax.training.config import DistillConfig, FlowConfig, StageConfig

_BACKWARD = 3  # A pass with gradients, in forward passes. Rematerialisation is not counted as work.


class Pass(NamedTuple):
    """One window through the layers."""

    frames: float
    pairs: float  # Of a query frame and a key frame that it sees.
    context: int = 0  # Frames whose keys and values are kept for later ones.


def _bidirectional(frames: int) -> Pass:
    return Pass(frames, frames**2)


def _causal(frames: int) -> Pass:
    blocks = block_index(frames)
    return Pass(frames, int((blocks <= blocks[:, None]).sum()))


def _teacher_forced(frames: int, scored: int) -> Pass:
    """The context without its last block, and the noisy frames from `scored` on."""
    context, whole, unscored = _causal(frames - BLOCK), _causal(frames), _causal(scored)
    return Pass(context.frames + frames - scored, context.pairs + whole.pairs - unscored.pairs, frames - BLOCK)


def forward_flops(spec: ModelSpec, work: Pass) -> float:
    """Of the layers. The embeddings and the head add less than 1% at the paper's size."""
    c, tokens = spec.generator, math.prod(spec.token_grid)
    text = 4 * c.dim * (c.dim + c.text_len) if c.text_dim else 0
    linear = 8 * c.dim**2 + 4 * c.dim * c.ffn_dim + text
    return c.layers * tokens * (work.frames * linear + work.pairs * c.views * tokens * 4 * c.dim)


def block_flops(spec: ModelSpec, frames: int) -> float:
    """Of a client's block on a window of `frames`, before any exact saving: the prefill, and the steps."""
    step = Pass(BLOCK, BLOCK * frames)
    return forward_flops(spec, _causal(frames - BLOCK)) + len(spec.schedule.steps) * forward_flops(spec, step)


def _flow_passes(config: FlowConfig) -> list[tuple[float, Pass]]:
    """Each kind of window, with its share of the steps."""
    share, short, kinds = config.memory.share, config.short_share, []
    for weight, frames, remembering, strips in [
        ((1 - share) * short, 1 + BLOCK, False, config.strips),
        ((1 - share) * (1 - short), config.frames, False, 1),
        (share * short, 1 + 2 * BLOCK, True, 1),
        (share * (1 - short), 1 + 2 * BLOCK + config.memory.recent, True, 1),
    ]:
        causal = _teacher_forced(frames, frames - BLOCK if remembering else 1)
        work = causal if config.stage == 3 else _bidirectional(frames)
        kinds += [(weight, work._replace(pairs=work.pairs / strips))] * (weight > 0)
    return kinds


def step_flops(config: StageConfig, spec: ModelSpec) -> float:
    """The mean over a run. Teacher and critic count as having the student's size."""
    if isinstance(config, FlowConfig):
        return config.batch_size * _BACKWARD * sum(w * forward_flops(spec, work) for w, work in _flow_passes(config))
    assert isinstance(config, DistillConfig)
    works = _causal(config.frames), _teacher_forced(config.frames, 0), _bidirectional(config.frames)
    once, replay, judge = (forward_flops(spec, work) for work in works)
    rollout = once * (1 + (1 + len(spec.schedule.steps)) / 2)  # The writes, and the steps up to a uniform exit.
    student, critic = rollout + _BACKWARD * replay + 2 * judge, rollout + replay + _BACKWARD * judge
    return config.batch_size * (student / config.generator_every + critic)


def state_shapes(config: StageConfig, spec: ModelSpec) -> dict[str, Any]:
    """All that stays on the devices between steps, by part. Teacher and critic count as having the student's size."""
    params = spec.param_shapes()
    if isinstance(config, DistillConfig):
        state = jax.eval_shape(lambda s, c: distill.initial_state(config, s, c), params, params)
        learner, more = state.student, {"critic and its optimizer": state.critic, "teacher": params}
    else:
        learner, more = jax.eval_shape(lambda p: loop.initial_state(config, p), params), {}
    return {"weights": learner.params, "optimizer": learner.opt_state, "EMA": learner.ema, **more}


def bytes_per_device(tree: Any, mesh: AbstractMesh) -> int:
    sizes = jax.tree.map(lambda x, s: math.prod(s.shard_shape(x.shape)) * x.dtype.itemsize, tree, shardings(tree, mesh))
    return sum(jax.tree.leaves(sizes))


def _activations(spec: ModelSpec, work: Pass, samples: int) -> dict[str, float]:
    """For fused attention. A layer's backward pass holds about 8 float32 and 12 narrow copies of its input."""
    c, tokens, narrow = spec.generator, samples * math.prod(spec.token_grid), jnp.dtype(spec.generator.dtype).itemsize
    working = tokens * (c.dim * (8 * 4 + 12 * narrow) + 4 * c.ffn_dim * narrow)
    longest = max(work.context, work.frames - work.context)
    return {
        "saved activations": c.layers * work.frames * (tokens * c.dim * 4 if c.remat else working),
        "context keys and values": 2 * c.layers * work.context * tokens * 2 * c.dim * narrow,  # And their gradients.
        "one layer at work": longest * working,
    }


def memory(config: StageConfig, spec: ModelSpec, devices: int, shapes: dict[str, Any]) -> tuple[dict, dict]:
    """Bytes on each device, by part: the state, which is exact, and an estimate of what a step adds at its peak."""
    fsdp = config.fsdp or devices
    mesh = AbstractMesh((devices // fsdp, fsdp), (DATA, FSDP))
    state = {name: bytes_per_device(tree, mesh) for name, tree in shapes.items()}
    passes = (
        [work for _, work in _flow_passes(config)]
        if isinstance(config, FlowConfig)
        else [_teacher_forced(config.frames, 0)]
    )
    samples = config.batch_size // devices // config.accumulate
    layer = sum(np.prod(x.shape[1:]) for x in jax.tree.leaves(shapes["weights"]["blocks"]))
    windows = config.batch_size // devices * config.frames * math.prod(spec.latent_shape) * 4
    return state, {
        "gradients": state["weights"] * (1 + (config.accumulate > 1)),
        "gathered layers": int(3 * 4 * layer) * (fsdp > 1),  # This one, the next, and a whole gradient.
        "batch and noise": windows * (5 + len(spec.schedule.steps) * spec.distilled),
        **max((_activations(spec, work, samples) for work in passes), key=lambda parts: sum(parts.values())),
    }
