"""Times retrieval from sixteen full banks at the paper's size, against the paper's rule written plainly in NumPy."""

import time

import jax
import numpy as np

from wc_jax.bench.workload import full_bank, room_views
from wc_jax.data.made_up import walks
from wc_jax.game import COUNTER_STRIKE, Game
from wc_jax.system import timing
from wc_jax.world.bank import NOTHING, MemoryBank

_OWNERS = 16
_PLACES = 64
_GRID = (24, 42)
_BLOCK = 4
_RECENT = 12
_QUERIES = 7


def points_of(game: Game, cameras: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Returns the world points [n, 3] that `cameras` [F, 4, 4] see at `depth` [F, rows, columns], in float64."""
    y, x = (2 * np.indices(depth.shape[1:]) + 1) / np.reshape(depth.shape[1:], (2, 1, 1)) - 1
    rays = np.einsum("fij,jrc->frci", cameras[:, :3, :3], [x * game.tan_h, y * game.tan_v, np.ones_like(x)])
    return (cameras[:, None, None, :3, 3] + depth[..., None] * rays)[(depth > 0) & (depth < 0.95 * game.far)]


def _z_buffer(game: Game, points: np.ndarray, camera: np.ndarray, grid: tuple[int, ...]) -> np.ndarray:
    """Returns the depth of the nearest point in each cell of a camera's flattened `grid`, or infinity."""
    x, y, z = camera[:3, :3].T.astype(float) @ (points - camera[:3, 3]).T
    lands = (z > 1) & (np.abs(x) <= z * game.tan_h) & (np.abs(y) <= z * game.tan_v)
    row, column = (
        np.minimum(size * (at[lands] / (z[lands] * tan) + 1) / 2, size - 1).astype(int)
        for at, tan, size in ((y, game.tan_v, grid[0]), (x, game.tan_h, grid[1]))
    )
    buffer = np.full(grid[0] * grid[1], np.inf)
    np.minimum.at(buffer, row * grid[1] + column, z[lands])
    return buffer


def plain_scores(
    game: Game, entries: list[np.ndarray], recent: np.ndarray, cameras: np.ndarray, grid: tuple[int, ...]
) -> np.ndarray:
    """Returns each entry's score: how many cells in `cameras` it fills that the `recent` frames leave empty.

    It fills a cell only if no other entry is much nearer there. `recent` and each of the `entries` are points [n, 3].
    """
    missing = np.isinf([_z_buffer(game, recent, camera, grid) for camera in cameras])
    buffers = np.array([[_z_buffer(game, points, camera, grid) for camera in cameras] for points in entries])
    nearest = buffers.min(0)
    near = buffers <= nearest + np.maximum(0.75 * game.body_width, 0.05 * nearest)
    return (missing & np.isfinite(buffers) & near).sum((1, 2))


def compare() -> dict[str, float | bool]:
    """Returns the mean seconds of both versions over several places on the map, and whether they always agree.

    The plain version is given its entries' points for free.
    """
    game = COUNTER_STRIKE
    bank = full_bank(COUNTER_STRIKE, _OWNERS, _PLACES, (_BLOCK, *_GRID))
    held, order = jax.tree.map(lambda x: np.asarray(x).reshape(-1, *x.shape[2:]), (bank.entries, bank.order))
    points = [points_of(game, *entry) for entry in zip(held.cameras, held.depth, strict=True)]
    retrieve = jax.jit(MemoryBank.retrieve, static_argnums=1)
    rows = []
    views = jax.device_get(room_views(game, walks(_QUERIES, _RECENT + _BLOCK, seed=_PLACES), _GRID))
    for cameras, depth in zip(*views, strict=True):
        query = (cameras[:_RECENT], depth[:_RECENT], cameras[_RECENT:])
        clock = time.perf_counter()
        scores = plain_scores(game, points, points_of(game, *query[:2]), query[2], _GRID)
        best = np.lexsort((order, held.block, scores))[-1]
        plain = time.perf_counter() - clock
        found = retrieve(bank, game, *query)
        same = (found.owner, found.block) == ((best // _PLACES, held.block[best]) if scores[best] else (NOTHING,) * 2)
        rows.append((timing.median_seconds(retrieve, bank, game, *query), plain, same))
    ours, theirs, agreed = np.mean(rows, 0).tolist()
    return {"ours": ours, "plain": theirs, "same": agreed == 1}
