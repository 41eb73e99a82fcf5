"""Depth of the bare map and lines of sight, by casting rays at its mesh."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import trimesh

from wc_jax import geometry
from wc_jax.errors import InputError
from wc_jax.game import Game
from wc_jax.world.frames import state_cameras

MAX_TRIANGLES = 20_000  # Every ray is tested against every triangle.
_TESTS_AT_ONCE = 1 << 18
_PROBES = 4  # Along each side of a body.
_BODY_FILL = 0.5  # Of its box.


def read_mesh(path: Path) -> np.ndarray:
    """Triangles [n, 3, 3], in the game's units and axes."""
    try:
        triangles = trimesh.load_mesh(path).triangles
    except (OSError, ValueError, IndexError, KeyError):
        raise InputError(f"{path}: missing, or not a binary glTF mesh; put the map's mesh there") from None
    if not 0 < len(triangles) <= MAX_TRIANGLES:
        raise InputError(f"{path}: has {len(triangles)} triangles; simplify it to between 1 and {MAX_TRIANGLES}")
    return np.asarray(triangles, np.float32)


def floor_plan(triangles: np.ndarray, height: float) -> np.ndarray:
    """Line segments [n, 2, 2] where the mesh crosses `height`."""
    mesh = trimesh.Trimesh(**trimesh.triangles.to_kwargs(triangles))
    return trimesh.intersections.mesh_plane(mesh, (0, 0, 1), (0, 0, height))[..., :2]


def cast(triangles: jax.Array, origin: jax.Array, rays: jax.Array) -> jax.Array:
    """How many times each of `rays` [n, 3] fits between `origin` and each triangle: [triangles, n], inf on a miss."""
    a, b, c = jnp.unstack(triangles - origin, axis=1)
    # A ray meets a triangle if it passes all three edges on the same side. The three terms sum to ray . normal.
    edges = jnp.cross(a, b), jnp.cross(b, c), jnp.cross(c, a)
    sides = [sum(edge[:, i, None] * rays[:, i] for i in range(3)) for edge in edges]
    total = sum(sides)
    inside = functools.reduce(jnp.minimum, [side * total for side in sides]) >= -1e-5 * jnp.square(total)
    distance = (edges[0] * c).sum(-1)[:, None] / total
    return jnp.where(inside & (distance > 0), distance, jnp.inf)


@functools.partial(jax.jit, static_argnames=("tans", "grid", "far"))
def map_depth(
    triangles: jax.Array, cameras: jax.Array, tans: tuple[float, float], grid: tuple[int, int], far: float
) -> jax.Array:
    """The depth [T, rows, columns] along each cell's centre ray of `cameras` [T, 4, 4], clipped to `far`."""
    rays = geometry.cell_rays(grid, jnp.array(tans)).reshape(-1, 3)

    def view(camera: jax.Array) -> jax.Array:
        return cast(triangles, camera[:3, 3], geometry.rotate(camera[:3, :3], rays)).min(0).reshape(grid)

    depth = jax.lax.map(view, cameras, batch_size=max(1, _TESTS_AT_ONCE // (len(rays) * len(triangles))))
    return jnp.clip(depth, geometry.NEAR, far)


@functools.partial(jax.jit, static_argnums=0)
def screen_share(game: Game, triangles: jax.Array, states: jax.Array, slot: int) -> jax.Array:
    """Roughly how much of the picture of `slot` each player fills [T, P], for `states` [T, P, 6] that nobody recorded.

    Only the map hides a player here; other players do not.
    """
    across, up = ((2 * np.indices((_PROBES, _PROBES)).reshape(2, -1) + 1) / (2 * _PROBES))[..., None]
    others = jnp.arange(game.players) != slot

    def frame(rows: jax.Array) -> jax.Array:
        camera = state_cameras(game, rows[slot])
        probes = (
            rows[:, None, :3]
            + (across - 0.5) * game.body_width * camera[:3, 0]
            + up * np.array([0, 0, game.body_height])
        )
        x, y, z = jnp.unstack(geometry.to_camera(camera, probes), axis=-1)
        in_view = (z > geometry.NEAR) & (jnp.abs(x) < z * game.tan_h) & (jnp.abs(y) < z * game.tan_v)
        clear = cast(triangles, camera[:3, 3], (probes - camera[:3, 3]).reshape(-1, 3)).min(0).reshape(z.shape) > 1
        box = game.body_width * game.body_height / (4 * game.tan_h * game.tan_v * jnp.square(z))
        return _BODY_FILL * jnp.where(in_view & clear, box, 0).mean(-1) * (others & (rows[:, 5] > 0.5))

    return jax.lax.map(frame, states)
