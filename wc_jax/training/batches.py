"""What the loops share about their input and output."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from wc_jax.client.window import Remembered
from wc_jax.spec import ModelSpec
from wc_jax.world.frames import Window

Metrics = dict[str, jax.Array]

BatchSource = Callable[[int], Iterator[Any]]
"""Gives a run's batches from some step on."""


class MemoryWindow(NamedTuple):
    window: Window  # Frame 0, the recent frames and the target.
    memory: Remembered
    mask: jax.Array  # [4, h, w]: the target's tokens that only the memory shows


def as_trained(spec: ModelSpec, batch: Window) -> Window:
    """The released weights were trained on windows that derive angles and deaths from their own rows."""
    if spec.conditioning.history_in_training:
        return batch
    return batch.replace(frames=batch.frames.replace(players=batch.frames.players.replace(history=None)))
