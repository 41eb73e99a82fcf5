"""What the loops share about their input and output."""

from collections.abc import Callable, Iterator
from typing import Any

import jax

from wc_jax.spec import ModelSpec
from wc_jax.world.frames import Window

Metrics = dict[str, jax.Array]

BatchSource = Callable[[int], Iterator[Any]]
"""Gives a run's batches from some step on."""


def as_trained(spec: ModelSpec, batch: Window) -> Window:
    """The released weights were trained on windows that derive angles and deaths from their own rows."""
    if spec.conditioning.history_in_training:
        return batch
    return batch.replace(frames=batch.frames.replace(players=batch.frames.players.replace(history=None)))
