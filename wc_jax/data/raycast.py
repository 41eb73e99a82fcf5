"""Casting rays at a map's mesh, for depth and for lines of sight. It all runs on the host, with NumPy arrays."""

import functools

import igl
import numpy as np
import trimesh

from wc_jax.game import Game
from wc_jax.world import geometry
from wc_jax.world.players import PlayerState

_PROBES = 4  # Probes along each side of a body's box.
_BODY_FILL = 0.5  # The fraction of its box that a body fills.
_BODY_RADIUS = 42 / 72  # The radius, in body heights, of the sphere that stands for a body.


class Mesh:
    """A triangle mesh in the game's units and axes, with a tree of bounding boxes for casting rays."""

    def __init__(self, vertices: np.ndarray, faces: np.ndarray) -> None:
        self.vertices = np.array(vertices, np.float64)
        self.faces = np.array(faces, np.int64)
        self._tree = igl.AABB()
        self._tree.init(self.vertices, self.faces)

    def cast(self, origins: np.ndarray, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the distance to the first triangle along each of `rays` [..., 3], and that triangle's index.

        The distance is in multiples of the ray's length, and is infinite if the ray hits nothing.
        """
        origins, rays = np.broadcast_arrays(origins, rays)
        rows = (np.ascontiguousarray(x.reshape(-1, 3), np.float64) for x in (origins, rays))
        face, distance, _ = self._tree.intersect_ray_first(self.vertices, self.faces, *rows)
        return np.where(face < 0, np.inf, distance).reshape(rays.shape[:-1]), face.reshape(rays.shape[:-1])

    def normals(self, faces: np.ndarray) -> np.ndarray:
        """Returns the unit normals [..., 3] of the triangles with the indices `faces`."""
        a, b, c = np.moveaxis(self.vertices[self.faces[faces]], -2, 0)
        normals = np.cross(b - a, c - a)
        return normals / np.linalg.norm(normals, axis=-1, keepdims=True)

    def floor_plan(self, height: float) -> np.ndarray:
        """Returns the line segments [n, 2, 2], in x and y, along which the mesh crosses the plane at `height`."""
        mesh = trimesh.Trimesh(self.vertices, self.faces, process=False)
        return trimesh.intersections.mesh_plane(mesh, (0, 0, 1), (0, 0, height))[..., :2]


@functools.cache
def _square_rays(grid: tuple[int, int]) -> np.ndarray:
    """Returns the rays through the cell centres of `grid`, for a field of view of 90 degrees both ways."""
    return np.asarray(geometry.cell_rays(grid, np.ones(2)))


def view_rays(cameras: np.ndarray, tan_half_fov: np.ndarray, grid: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the positions [T, 1, 1, 3] of `cameras` [T, 4, 4], and their rays through the cell centres of `grid`.

    The rays [T, rows, columns, 3] are in the map's axes, and are scaled to a depth of 1.
    """
    rays = _square_rays(grid) * np.insert(tan_half_fov, 2, 1, -1)[..., None, None, :]
    return cameras[:, None, None, :3, 3], rays @ cameras[:, None, :3, :3].swapaxes(-1, -2)


def map_depth(
    game: Game, mesh: Mesh, cameras: np.ndarray, grid: tuple[int, int], tan_half_fov: np.ndarray | None = None
) -> np.ndarray:
    """Returns the depth [T, rows, columns] of the map without players, in u, as `cameras` [T, 4, 4] see it.

    The field of view is the game's, unless `tan_half_fov` [T, 2] gives a zoomed one.
    """
    eyes, rays = view_rays(
        np.asarray(cameras), np.array(game.tan_half_fov) if tan_half_fov is None else tan_half_fov, grid
    )
    return mesh.cast(eyes, rays)[0].clip(geometry.NEAR, game.far)


def in_frustum(cameras: np.ndarray, tan_half_fov: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Returns whether `points` [..., n, 3] are in view of `cameras` [..., 4, 4] with `tan_half_fov` [..., 2]."""
    return np.asarray(geometry.project(cameras[..., None, :, :], points, tan_half_fov[..., None, :]).in_view)


def behind_player(
    game: Game, eyes: np.ndarray, points: np.ndarray, states: PlayerState, slots: np.ndarray
) -> np.ndarray:
    """Returns whether a living player stands between each of `eyes` [n, 3] and its row of `points`.

    The players are at `states` [n, P], and the eyes belong to those in `slots` [n].
    """
    line = (points - eyes)[:, None]
    centres = states.position + np.array([0, 0, game.body_height / 2]) - eyes[:, None]
    along = ((centres * line).sum(-1) / np.square(line).sum(-1)).clip(0, 1)
    near = np.linalg.norm(centres - along[..., None] * line, axis=-1) < _BODY_RADIUS * game.body_height
    others = states.alive & (np.arange(states.shape[1]) != slots[:, None])
    return (near & others & (along < 0.999)).any(-1)


def screen_share(game: Game, mesh: Mesh | None, states: PlayerState, slot: int) -> np.ndarray:
    """Estimates the fraction [T, P] of the image of `slot` that each player fills, from `states` [T, P] alone.

    A player is a flat sprite that faces the camera, and hides what is behind the middle half of its width.
    """
    across, up = (2 * np.indices((_PROBES, _PROBES)).reshape(2, -1, 1) + 1) / (2 * _PROBES)
    cameras = np.asarray(states[:, slot].camera(game))
    tan_half_fov = np.array(game.tan_half_fov)
    eyes = cameras[:, None, None, :3, 3]
    right = cameras[:, None, None, :3, 0]
    probes = states.position[:, :, None] + (across - 0.5) * game.body_width * right + up * (0, 0, game.body_height)
    seen = in_frustum(cameras[:, None], tan_half_fov, probes)
    if mesh is not None:
        seen = seen & (mesh.cast(eyes, probes - eyes)[0] > 1)

    x, _, z = np.moveaxis(np.asarray(geometry.to_camera(cameras[:, None], states.position)), -1, 0)
    drawn = (np.arange(game.players) != slot) & states.alive & (z > geometry.NEAR)
    z = np.maximum(z, geometry.NEAR)
    slopes = (x[..., None] + (across[:, 0] - 0.5) * game.body_width) / z[..., None]  # [T, P, probes]
    x_other, z_other, drawn_other = (values[:, None, None] for values in (x, z, drawn))
    covers = np.abs(slopes[..., None] * z_other - x_other) < _BODY_FILL * game.body_width / 2
    hidden = (covers & drawn_other & (z_other < z[..., None, None])).any(-1)
    box = game.body_width * game.body_height / (4 * tan_half_fov.prod() * np.square(z))
    return _BODY_FILL * box * (seen & ~hidden).mean(-1) * drawn
