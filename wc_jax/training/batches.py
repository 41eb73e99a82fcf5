"""What the loops share about their input and output."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from wc_jax.client.window import Remembered
from wc_jax.parallel import hosts
from wc_jax.parallel.mesh import BATCH
from wc_jax.spec import ModelSpec
from wc_jax.world.frames import Window

Metrics = dict[str, Any]

BatchSource = Callable[[int], Iterator[Any]]
"""Gives this host's rows of a run's batches, from some step on."""


class MemoryWindow(NamedTuple):
    window: Window  # Frame 0, the recent frames and the target.
    memory: Remembered
    mask: jax.Array  # [4, h, w]: the target's tokens that only the memory shows


class Strips(NamedTuple):
    """A sample whose upright strips each come from another window, and are denoised apart."""

    windows: Window  # One for each strip, along the axis after B.


def as_trained(spec: ModelSpec, batch: Window) -> Window:
    """The released weights were trained on windows that derive angles and deaths from their own rows."""
    if spec.conditioning.history_in_training:
        return batch
    return batch.replace(frames=batch.frames.replace(players=batch.frames.players.replace(history=None)))


def own_rows(mesh: Mesh, size: int) -> list[int]:
    return hosts.own_rows(NamedSharding(mesh, BATCH), size)


def on_mesh(batches: Iterator[Any], mesh: Mesh, size: int) -> Iterator[tuple[Any, float]]:
    """Each whole batch, split over the devices, with the seconds spent waiting for it."""
    clock = time.perf_counter()
    for rows in batches:
        waited = time.perf_counter() - clock
        yield hosts.assemble(rows, NamedSharding(mesh, BATCH), size), waited
        clock = time.perf_counter()


def mean_over_parts(function: Callable, parts: int, *batches: Any) -> Any:
    """The mean of `function` over equal parts of `batches`, one after another. No sample leaves its device."""
    if parts == 1:
        return function(*batches)
    split = jax.tree.map(lambda x: x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1), batches)
    function = jax.jit(function)  # So that it is traced once.
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *jax.tree.map(lambda x: x[0], split)))

    def add(total: Any, part: tuple) -> tuple[Any, None]:
        return jax.tree.map(lambda a, b: a + b / parts, total, function(*part)), None

    return jax.lax.scan(add, zero, split)[0]
