"""The work of a stage's step, by arithmetic on its shapes."""

import math
from typing import NamedTuple

from wc_jax.game import BLOCK
from wc_jax.models.generator import block_index
from wc_jax.spec import ModelSpec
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
    context = _causal(frames - BLOCK)
    whole = _causal(frames)
    unscored = _causal(scored)
    return Pass(context.frames + frames - scored, context.pairs + whole.pairs - unscored.pairs, frames - BLOCK)


def forward_flops(spec: ModelSpec, work: Pass) -> float:
    """Of the layers. The embeddings and the head add less than 1% at the paper's size."""
    c = spec.generator
    tokens = math.prod(spec.token_grid)
    text = 4 * c.dim * (c.dim + c.text_len) if c.text_dim else 0
    linear = 8 * c.dim**2 + 4 * c.dim * c.ffn_dim + text
    return c.layers * tokens * (work.frames * linear + work.pairs * c.views * tokens * 4 * c.dim)


def block_flops(spec: ModelSpec, frames: int) -> float:
    """Of a client's block on a window of `frames`, before any exact saving: the prefill, and the steps."""
    step = Pass(BLOCK, BLOCK * frames)
    return forward_flops(spec, _causal(frames - BLOCK)) + len(spec.schedule.steps) * forward_flops(spec, step)


def flow_passes(config: FlowConfig) -> list[tuple[float, Pass]]:
    """Returns each kind of window that a run has, after the fraction of its steps that are on that kind."""
    memory = config.memory.share
    short = config.short_share
    kinds = []
    for fraction, frames, has_memory in [
        ((1 - memory) * short, 1 + BLOCK, False),
        ((1 - memory) * (1 - short), config.frames, False),
        (memory * short, 1 + 2 * BLOCK, True),
        (memory * (1 - short), 1 + 2 * BLOCK + config.memory.recent, True),
    ]:
        causal = _teacher_forced(frames, frames - BLOCK if has_memory else 1)
        if fraction > 0:
            kinds.append((fraction, causal if config.stage == 3 else _bidirectional(frames)))
    return kinds


def gradient_pass(config: StageConfig) -> Pass:
    """Returns the teacher-forced pass that carries stage 4's gradient."""
    return _teacher_forced(config.frames, 0)


def step_flops(config: StageConfig, spec: ModelSpec) -> float:
    """The mean over a run. Teacher and critic count as having the student's size."""
    if isinstance(config, FlowConfig):
        return config.batch_size * _BACKWARD * sum(w * forward_flops(spec, work) for w, work in flow_passes(config))
    assert isinstance(config, DistillConfig)
    works = _causal(config.frames), gradient_pass(config), _bidirectional(config.frames)
    once, replayed, judge = (forward_flops(spec, work) for work in works)
    rollout = once * (1 + config.rollout_steps)  # With the writes to the cache.
    student = rollout + _BACKWARD * replayed + 2 * judge
    critic = rollout + replayed + _BACKWARD * judge
    return config.batch_size * (student / config.generator_every + critic)
