"""Who a client can see, judged from the depth of its own view. Depth that is not known is NaN."""

import jax
import jax.numpy as jnp
import numpy as np

from wc_jax import geometry
from wc_jax.game import Game

# In body widths. They are 40 u, 40 u and 24 u in Counter-Strike.
_CENTRE_HEIGHT, _RING_RADIUS, _MARGIN = 1.25, 1.25, 0.75
_BORDER = 1 / 32  # Of a cell.


def back_project(game: Game, cameras: jax.Array, depth: jax.Array, tans: jax.Array | None = None) -> jax.Array:
    """The world point [..., rows, columns, 3] of each cell of `depth` [..., rows, columns]."""
    rays = geometry.cell_rays(
        (depth.shape[-2], depth.shape[-1]), jnp.array([game.tan_h, game.tan_v]) if tans is None else tans
    )
    cameras = cameras[..., None, None, :, :]
    return cameras[..., :3, 3] + depth[..., None] * geometry.rotate(cameras[..., :3, :3], rays)


def _project(game: Game, camera: jax.Array, points: jax.Array, grid: tuple[int, ...]) -> tuple[jax.Array, ...]:
    """Row, column and depth."""
    seen = geometry.project_bodies(camera, points, 0, (game.tan_h, game.tan_v), (grid[0], grid[1]))
    return seen.row, seen.column, seen.depth


def reproject(game: Game, points: jax.Array, camera: jax.Array, grid: tuple[int, ...]) -> jax.Array:
    """The depth [rows, columns] that `camera` would see of `points` [n, 3]."""
    row, column, z = _project(game, camera, points, grid)
    lands = (z > geometry.NEAR) & (row >= 0) & (row < grid[0]) & (column >= 0) & (column < grid[1])
    cell = jnp.where(lands, row.astype(int) * grid[1] + column.astype(int), 0)
    depth = jnp.full(grid[0] * grid[1], jnp.inf).at[cell].min(jnp.where(lands, z, jnp.inf))
    return jnp.where(jnp.isfinite(depth), depth, jnp.nan).reshape(grid)


def clearance(game: Game, camera: jax.Array, depth: jax.Array, points: jax.Array) -> jax.Array:
    """How far `points` [..., 3] are in front of the surface: NaN where that is unknown, minus infinity out of view."""
    row, column, z = _project(game, camera, points, depth.shape)
    in_view = z > geometry.NEAR
    for place, size in (row, depth.shape[0]), (column, depth.shape[1]):
        in_view &= (place >= _BORDER) & (place <= size - _BORDER)
    # The cell and its neighbours above and to the left.
    rows, columns = (jnp.maximum(place.astype(int)[..., None] - np.arange(2), 0) for place in (row, column))
    surface = jnp.nanmedian(depth[rows[..., None], columns[..., None, :]], axis=(-2, -1))
    return jnp.where(in_view, surface - z, -jnp.inf)


def visible_players(game: Game, camera: jax.Array, depth: jax.Array, feet: jax.Array) -> jax.Array:
    """Whether any of nine points around each player at `feet` [P, 3] is in view and not behind `depth`."""
    angles = np.radians(45 * np.arange(8))
    ring = np.stack([np.cos(angles), np.sin(angles), 0 * angles], -1)
    offsets = game.body_width * (
        np.concatenate([np.zeros((1, 3)), _RING_RADIUS * ring]) + np.array([0, 0, _CENTRE_HEIGHT])
    )
    points = feet[:, None] + offsets.astype(np.float32)
    return (clearance(game, camera, depth, points) > -_MARGIN * game.body_width).any(-1)
