"""Depth agreement: whether two views show the same geometry at the same instant.

One view's depth is reprojected into the other's camera, and compared cell by cell. Depth that is not known is NaN.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.game import Game
from wc_jax.world import bank, geometry, z_buffers

BETWEEN, OWN_NEXT, CHANCE = range(3)
"""The kinds of row: two clients; a client and its next frame; two clients, one with the depth of another time."""

_GATE_DEPTHS = (1 / 32, 1 / 16, 1 / 8, 1 / 4)  # Where rays are tested for overlap, as fractions of the far distance.
_GATE_SHARE = 50 / 1008  # The fraction of a view's rays that must land in the other view.
_CHANCE_FRAMES = 40  # Latent frames by which the chance baseline's depth is out of time.
_BATCH = 256


class Comparisons(NamedTuple):
    """Comparisons of view `a` at latent frame `frame` with view `b`, one to a row."""

    a: np.ndarray
    b: np.ndarray
    frame: np.ndarray
    kind: np.ndarray
    source: np.ndarray  # The latent frame from which a's depth is taken.

    @property
    def target(self) -> np.ndarray:
        """The latent frame of view `b`."""
        return self.frame + (self.kind == OWN_NEXT)

    def take(self, index: np.ndarray | slice) -> "Comparisons":
        """Returns the rows at `index`."""
        return Comparisons(*(column[index] for column in self))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _overlaps(game: Game, grid: tuple[int, ...], cameras: jax.Array, viewers: jax.Array) -> jax.Array:
    """Returns whether enough of each camera's rays, sampled at a few fixed depths, land in its viewer's image."""
    planes = game.far * jnp.array(_GATE_DEPTHS)[:, None, None] * jnp.ones(grid)
    points = z_buffers.back_project(cameras[:, None], planes, np.array(game.tan_half_fov, np.float32))
    lands = geometry.project(viewers[:, None, None, None], points, game.tan_half_fov).in_view
    return lands.any(1).sum((1, 2)) >= round(_GATE_SHARE * planes[0].size)


@functools.partial(jax.jit, static_argnums=0)
def _compare(game: Game, cameras: jax.Array, depth: jax.Array, viewers: jax.Array, theirs: jax.Array) -> jax.Array:
    """Reprojects `depth` from `cameras` into `viewers`, and returns the counts of `count_cells` against `theirs`."""
    near = jnp.where(depth < game.far / 2, depth, jnp.nan)
    reproject = jax.vmap(functools.partial(z_buffers.reproject, game))
    moved = reproject(cameras[:, None], near[:, None], viewers[:, None])[:, 0]
    gap = jnp.where(jnp.isfinite(moved), theirs - moved, jnp.nan)
    tolerance = bank.tolerance(game, theirs)
    wide = jnp.maximum(tolerance, 0.15 * theirs)
    masks = jnp.isfinite(gap), jnp.abs(gap) <= tolerance, jnp.abs(gap) <= wide, gap > tolerance, gap < -tolerance
    return jnp.stack(masks, -1).sum((1, 2))


def _batches(rows: Comparisons) -> Iterator[Comparisons]:
    """Yields batches of one size, so that they compile once. The last is padded with rows from the start."""
    count = len(rows.a)
    return (rows.take(np.arange(start, start + _BATCH) % count) for start in range(0, count, _BATCH))


def _other_time(frame: int, length: int, is_round: bool) -> int:
    """Returns a frame far from `frame`, whose depth gives the chance baseline. If there is none, it is below 1."""
    if frame + _CHANCE_FRAMES < length:
        return frame + _CHANCE_FRAMES
    if is_round:
        return frame - _CHANCE_FRAMES
    return length - 1 if length - 1 - frame >= frame - 1 else 1


def list_comparisons(
    game: Game, cameras: np.ndarray, alive: np.ndarray, lengths: Sequence[int], grid: tuple[int, ...], *, is_round: bool
) -> Comparisons:
    """Returns the comparisons in which both players are alive and their views overlap.

    `cameras` [N, F, 4, 4] and `alive` [N, F] are the recorded ones, `lengths` has each view's number of latent frames,
    and `grid` is the size of a depth map. `is_round` says that the views are whole rounds and not short windows.
    """
    listed = []
    for a, own in enumerate(lengths):
        for b, length in ((b, min(own, other)) for b, other in enumerate(lengths) if b != a):
            listed += [(a, b, k, BETWEEN, k) for k in range(1, length)]
            listed += [(a, b, k, CHANCE, t) for k in range(1, length) if (t := _other_time(k, length, is_round)) >= 1]
        listed += [(a, a, k, OWN_NEXT, k) for k in range(1, own - 1)]
    rows = Comparisons(*np.array(listed).T)
    gates = [_overlaps(game, grid, cameras[r.a, r.frame], cameras[r.b, r.target]) for r in _batches(rows)]
    return rows.take(np.concatenate(gates)[: len(listed)] & alive[rows.a, rows.frame] & alive[rows.b, rows.target])


def count_cells(game: Game, rows: Comparisons, cameras: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Returns five counts of cells [rows, 5] for each comparison, given `depth` [N, F, rows, columns].

    The first counts the cells of view b that a's points reach. The others count those among them in which b's depth
    agrees, nearly agrees, is farther and is nearer.
    """
    parts = [
        _compare(game, cameras[r.a, r.frame], depth[r.a, r.source], cameras[r.b, r.target], depth[r.b, r.target])
        for r in _batches(rows)
    ]
    return np.concatenate([*parts, np.zeros((0, 5), int)])[: len(rows.a)]


def covisible(rows: Comparisons, recorded_counts: np.ndarray) -> np.ndarray:
    """Returns a mask of the rows between clients, chance included, at which the recorded views agree anywhere."""
    keys = list(zip(rows.a.tolist(), rows.b.tolist(), rows.frame.tolist(), strict=True))
    shared = {key for key, yes in zip(keys, (rows.kind == BETWEEN) & (recorded_counts[:, 1] > 0), strict=True) if yes}
    return np.array([key in shared for key in keys], bool)


def by_frame(rows: Comparisons, counts: np.ndarray, kept: np.ndarray, frames: int) -> np.ndarray:
    """Sums the agreeing and the reached cells [kinds, frames, 2] over the `kept` rows and all `OWN_NEXT` rows."""
    sums = np.zeros((3, frames, 2), int)
    kept = kept | (rows.kind == OWN_NEXT)
    np.add.at(sums, (rows.kind[kept], rows.frame[kept]), counts[kept, 1::-1])
    return sums
