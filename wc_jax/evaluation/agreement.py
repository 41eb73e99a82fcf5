"""Depth agreement: whether two views show the same geometry at the same instant. Depth that is not known is NaN."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from wc_jax import geometry
from wc_jax.game import Game
from wc_jax.world import bank, z_buffers

BETWEEN, OWN_NEXT, CHANCE = range(3)
"""The kinds of row: two clients; a client and its next frame; two clients, one with the depth of another time."""

_GATE_DEPTHS, _GATE_SHARE = (1 / 32, 1 / 16, 1 / 8, 1 / 4), 50 / 1008  # Of the far distance; of a view's rays.
_CHANCE_FRAMES = 40
_BATCH = 256


class Rows(NamedTuple):
    """Comparisons of view `a` at latent frame `frame` with view `b`."""

    a: np.ndarray
    b: np.ndarray
    frame: np.ndarray
    kind: np.ndarray
    source: np.ndarray  # The frame whose depth stands for a's.

    @property
    def target(self) -> np.ndarray:
        """The frame of b."""
        return self.frame + (self.kind == OWN_NEXT)

    def take(self, index: np.ndarray | slice) -> "Rows":
        return Rows(*(column[index] for column in self))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _overlaps(game: Game, grid: tuple[int, ...], cameras: jax.Array, viewers: jax.Array) -> jax.Array:
    planes = game.far * jnp.array(_GATE_DEPTHS)[:, None, None] * jnp.ones(grid)
    points = z_buffers.back_project(cameras[:, None], planes, np.array(game.tan_half_fov, np.float32))
    lands = geometry.project(viewers[:, None, None, None], points, game.tan_half_fov).in_view
    return lands.any(1).sum((1, 2)) >= round(_GATE_SHARE * planes[0].size)


@functools.partial(jax.jit, static_argnums=0)
def _compare(game: Game, cameras: jax.Array, depth: jax.Array, viewers: jax.Array, theirs: jax.Array) -> jax.Array:
    near = jnp.where(depth < game.far / 2, depth, jnp.nan)
    reproject = jax.vmap(functools.partial(z_buffers.seen_from, game))
    moved = reproject(cameras[:, None], near[:, None], viewers[:, None])[:, 0]
    gap = jnp.where(jnp.isfinite(moved), theirs - moved, jnp.nan)
    tolerance = bank.tolerance(game, theirs)
    wide = jnp.maximum(tolerance, 0.15 * theirs)
    masks = jnp.isfinite(gap), jnp.abs(gap) <= tolerance, jnp.abs(gap) <= wide, gap > tolerance, gap < -tolerance
    return jnp.stack(masks, -1).sum((1, 2))


def _batches(rows: Rows) -> Iterator[Rows]:
    """Of one size, so that one program serves. The last is filled up."""
    count = len(rows.a)
    return (rows.take(np.arange(start, start + _BATCH) % count) for start in range(0, count, _BATCH))


def _other_time(frame: int, length: int, is_round: bool) -> int:
    if frame + _CHANCE_FRAMES < length:
        return frame + _CHANCE_FRAMES
    return frame - _CHANCE_FRAMES if is_round else length - 1 if length - 1 - frame >= frame - 1 else 1


def rows_of(
    game: Game, cameras: np.ndarray, alive: np.ndarray, lengths: Sequence[int], grid: tuple[int, ...], *, is_round: bool
) -> Rows:
    """Those in which both players live and their views overlap, by the recorded `cameras` [V, F]."""
    listed = []
    for a, own in enumerate(lengths):
        for b, length in ((b, min(own, other)) for b, other in enumerate(lengths) if b != a):
            listed += [(a, b, k, BETWEEN, k) for k in range(1, length)]
            listed += [(a, b, k, CHANCE, t) for k in range(1, length) if (t := _other_time(k, length, is_round)) >= 1]
        listed += [(a, a, k, OWN_NEXT, k) for k in range(1, own - 1)]
    rows = Rows(*np.array(listed).T)
    gates = [_overlaps(game, grid, cameras[r.a, r.frame], cameras[r.b, r.target]) for r in _batches(rows)]
    return rows.take(np.concatenate(gates)[: len(listed)] & alive[rows.a, rows.frame] & alive[rows.b, rows.target])


def counts_of(game: Game, rows: Rows, cameras: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """[rows, 5]: the cells of b that a's points reach; and of those, which agree, nearly agree, are farther, nearer."""
    parts = [
        _compare(game, cameras[r.a, r.frame], depth[r.a, r.source], cameras[r.b, r.target], depth[r.b, r.target])
        for r in _batches(rows)
    ]
    return np.concatenate([*parts, np.zeros((0, 5), int)])[: len(rows.a)]


def covisible(rows: Rows, recorded_counts: np.ndarray) -> np.ndarray:
    """The rows between clients, chance included, at which the recorded views agree anywhere."""
    keys = list(zip(rows.a.tolist(), rows.b.tolist(), rows.frame.tolist(), strict=True))
    shared = {key for key, yes in zip(keys, (rows.kind == BETWEEN) & (recorded_counts[:, 1] > 0), strict=True) if yes}
    return np.array([key in shared for key in keys], bool)


def by_frame(rows: Rows, counts: np.ndarray, kept: np.ndarray, frames: int) -> np.ndarray:
    """Agreeing and reached cells [kinds, frames, 2], over the `kept` rows and all of a client's own."""
    sums = np.zeros((3, frames, 2), int)
    kept = kept | (rows.kind == OWN_NEXT)
    np.add.at(sums, (rows.kind[kept], rows.frame[kept]), counts[kept, 1::-1])
    return sums
