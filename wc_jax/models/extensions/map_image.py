"""A learnt map, rendered into each frame's camera as an image of features that is finer than the tokens.

A floor plan says where walls are. Each column of the image marches through it to the first wall, and a hashed grid at
that point gives a vertical strip of features. Each pixel reads its column's strip at the height at which its ray meets
the wall, so the strip's ends become the floor and the ceiling. Only the generator's loss trains any of it.

A wall that a player can see over, or a second floor, is beyond one plan, and is left to the DiT.
"""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PyTree

from wc_jax.models.extensions.config import GeneratorConfig
from wc_jax.models.extensions.hook import WindowView
from wc_jax.models.extensions.recall import Columns, Recall, sample_grid
from wc_jax.models.layers import ZEROS, Mlp
from wc_jax.world import geometry

_STOPS = 72  # Distances at which a column samples the plan. Each is the same multiple of the one before.
_NEAREST = 0.3  # The first of them, in body widths.
_INSIDE = 0.8  # The share of a table's side that covers the extent. The rest holds what lies beyond,
_REACH = 4.0  # up to this many times as far from the centre.
_HEADROOM = 2.0  # Body heights that a strip reaches above and below any eye.
# The plan is a sum of tables, here by the size of their cells, with the factor by which each learns faster than other
# weights. The coarse one moves whole walls.
_PLAN_GAINS = {8: 20.0, 1: 8.0}
_CLEARANCE = 3.0  # The untrained plan's logit of free space, which falls to its negative outside the extent.
_GRID_GAIN = 10.0
_GRID_LEVELS = (0.125, 0.5, 1.5, 3.0)  # The cells along a side of each hashed grid, as a multiple of the plan's.
_GRID_CHANNELS = 16
_HASH_PRIME = np.uint32(2654435761)
_STRIP_HIDDEN = 96
_STRIP_HEIGHTS = 64


class MapRays(NamedTuple):
    """The rays of each frame of a window, in units in which the map's extent runs from -1 to 1 on every axis."""

    maps: Float[jax.Array, "F maps"]  # One-hot.
    unit: Float[jax.Array, "F 2"]  # The length of 1 on the horizontal axes, in body widths.
    eye: Float[jax.Array, "F 3"]
    stops: Float[jax.Array, "F stops"]  # Horizontal distances, in u.
    heading: Float[jax.Array, "F columns 2"]  # The way that a column goes for each u.
    column: Int[jax.Array, "F rows columns"]  # The column in whose vertical plane each pixel's ray lies.
    climb: Float[jax.Array, "F rows columns"]  # The height that the ray gains for each horizontal u.

    @classmethod
    def blank(cls, maps: int, size: tuple[int, ...]) -> "MapRays":
        """Returns placeholders for one frame, without the axis F."""
        return cls._make([*map(jnp.ones, (maps, 2, 3, _STOPS, (size[1], 2))), jnp.zeros(size, int), jnp.zeros(size)])


def map_rays(view: WindowView, size: tuple[int, int]) -> MapRays:
    """Returns the rays of images of `size`.

    A level camera has one column for each column of pixels. A pitched one sees a wider range of bearings, up to the
    whole circle, so its columns fan out, and each pixel takes the nearest.
    """
    game = view.game
    cameras = view.frames.cameras
    frames = len(cameras)
    low, high = view.extent
    half = (high - low) / 2 + np.array([game.body_width / 2] * 2 + [_HEADROOM * game.body_height])
    centre = (low + high) / 2 + np.array([0, 0, game.eye_height])

    right = cameras[:, None, :2, 0]
    ahead = jnp.stack([-right[..., 1], right[..., 0]], -1)
    rays = geometry.rotate(cameras[:, None, None, :3, :3], geometry.cell_rays(size, view.tan_half_fov))
    across, along = (rays[..., 0] * axis[..., :1] + rays[..., 1] * axis[..., 1:] for axis in (right, ahead))
    bearing = jnp.arctan2(across, along)
    level = geometry.cell_rays((1, size[1]), view.tan_half_fov)[:, 0, :, 0]
    fan = jnp.abs(bearing[:, (0, -1)]).max((1, 2))[:, None] / jnp.arctan(level[:, -1:])
    bearings = (fan * jnp.arctan(level))[..., None]
    column = (jnp.tan(bearing / fan[..., None]) / view.tan_half_fov[:, :1, None] + 1) * size[1] / 2

    nearest = _NEAREST * game.body_width
    farthest = jnp.minimum(3 * half[:2].max(), 2 * game.far)
    return MapRays(
        maps=jnp.tile(jax.nn.one_hot(view.info.map_id, len(game.maps)), (frames, 1)),
        unit=jnp.tile(half[:2] / game.body_width, (frames, 1)),
        eye=(cameras[:, :3, 3] - centre) / half,
        stops=jnp.tile(nearest * (farthest / nearest) ** np.linspace(0, 1, _STOPS), (frames, 1)),
        heading=(jnp.cos(bearings) * ahead + jnp.sin(bearings) * right) / half[:2],
        column=column.astype(int).clip(0, size[1] - 1),
        climb=rays[..., 2] / jnp.maximum(jnp.hypot(across, along), 1e-3) / half[2],
    )


def _table_place(points: jax.Array) -> jax.Array:
    """Returns where `points` lie in a table whose sides run from 0 to 1. Beyond the extent, its cells are longer."""
    outer = (1 - _INSIDE) / (_REACH - 1)
    return 0.5 + (_INSIDE - outer) / 2 * points.clip(-1, 1) + outer / 2 * points.clip(-_REACH, _REACH)


def _corner_weights(x: jax.Array, y: jax.Array) -> list[jax.Array]:
    """Returns the bilinear weights of the corners 00, 01, 10 and 11 of the cells in which `x` and `y` lie."""
    x = x - jnp.floor(x)
    y = y - jnp.floor(y)
    return [(1 - x) * (1 - y), (1 - x) * y, x * (1 - y), x * y]


def _rows(table: jax.Array, index: jax.Array) -> jax.Array:
    return table.at[index].get(mode="clip", wrap_negative_indices=False)


def wall_distance(plan: jax.Array, rays: MapRays) -> jax.Array:
    """Returns the horizontal distance [F, columns] to the first wall of `plan` [maps, n, n], a logit of free space.

    As in NeuS, a ray is stopped wherever the probability of free space falls, and so a wall lies where the logit
    crosses zero, between two stops.
    """
    side = plan.shape[-1] - 1
    x, y = (
        (side - 1e-3) * _table_place(eye[:, None, None] + heading[..., None] * rays.stops[:, None])
        for eye, heading in zip(rays.eye.T[:2], jnp.unstack(rays.heading, axis=-1), strict=True)
    )
    cell = (rays.maps.argmax(-1)[:, None, None] * side + x.astype(int)) * side + y.astype(int)
    corners = jnp.stack([plan[:, :-1, :-1], plan[:, :-1, 1:], plan[:, 1:, :-1], plan[:, 1:, 1:]], -1).reshape(-1, 4)
    values = jnp.unstack(_rows(corners, cell), axis=-1)
    logit = sum(map(jnp.multiply, values, _corner_weights(x, y)), jnp.zeros(()))

    before = logit[..., :-1]
    after = logit[..., 1:]
    absorbed = jax.nn.relu(-jnp.diff(jax.nn.log_sigmoid(logit)))
    survives = jnp.exp(-jnp.matmul(absorbed, np.tri(_STOPS, _STOPS - 1, -1, np.float32).T, precision="highest"))
    crossing = np.arange(_STOPS - 1) + (before / jnp.maximum(before - after, 0.1)).clip(0, 1)
    stop = (-jnp.diff(survives) * crossing).sum(-1) + survives[..., -1] * (_STOPS - 1)
    return rays.stops[:, :1] * (rays.stops[:, 1:2] / rays.stops[:, :1]) ** stop


def _hashed_codes(grids: jax.Array, rays: MapRays, distance: jax.Array, side: int) -> jax.Array:
    """Returns the features [F, columns, n] of `grids` [maps, levels, entries, c] where each column meets its wall."""
    levels, entries = grids.shape[1:3]
    sides = side * np.array(_GRID_LEVELS, np.float32)
    reach = distance[..., None] * rays.heading
    x, y = (place[..., None] * sides for place in jnp.unstack(_table_place(rays.eye[:, None, :2] + reach), axis=-1))
    first = (rays.maps.argmax(-1)[:, None, None] * levels + np.arange(levels)) * entries
    table = grids.reshape(-1, grids.shape[-1])
    codes = jnp.zeros(())
    for (dx, dy), weight in zip(np.ndindex(2, 2), _corner_weights(x, y), strict=True):
        entry = ((x.astype("uint32") + dx) ^ ((y.astype("uint32") + dy) * _HASH_PRIME)) % entries
        codes += weight[..., None] * _rows(table, first + entry.astype(int))
    # A level whose cells are narrower than a column would only alias, so it fades.
    width = jnp.linalg.norm(jax.lax.stop_gradient(reach), axis=-1, keepdims=True) * _INSIDE / distance.shape[1]
    return jax.lax.collapse(codes / (1 + jnp.square(width * sides / 2))[..., None], -2)


def read_strips(strips: jax.Array, rays: MapRays, distance: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the image [F, rows, c, columns] of `strips` [F, columns, heights, c], and each pixel's wall distance."""
    frames, columns, heights, channels = strips.shape
    column = rays.column + columns * np.arange(frames)[:, None, None]
    distance = _rows(distance.ravel(), column)
    height = (rays.eye[:, 2, None, None] + rays.climb * distance + 1) / 2 * (heights - 1)
    height = height.clip(0, heights - 1.001)
    index = column * heights + height.astype(int)
    share = height - jnp.floor(height)
    values = strips.reshape(-1, channels)
    pairs = _rows(jnp.concatenate([values[:-1], jnp.diff(values, axis=0)], -1), index).swapaxes(2, 3)
    return pairs[:, :, :channels] + share[:, :, None] * pairs[:, :, channels:], distance


class MapImage(nn.Module):
    """Renders each map's tables into F frames."""

    config: GeneratorConfig

    def _plan(self, maps: int) -> jax.Array:
        """Returns the logits of free space, [maps, n, n]. Before training, one wall runs around the extent."""
        side = self.config.map_cells
        outwards = np.abs(np.linspace(-1, 1, side, dtype=np.float32))
        plan = jnp.clip((_INSIDE - np.maximum(outwards, outwards[:, None])) * side / 2, -_CLEARANCE, _CLEARANCE)
        for size, gain in _PLAN_GAINS.items():
            table = self.param(f"plan_{size}", ZEROS, (maps, side // size, side // size))
            plan = plan + gain * jax.image.resize(jnp.asarray(table, jnp.float32), (maps, side, side), "linear")
        return plan

    def _recall(self, rays: MapRays, distance: jax.Array, codes: jax.Array, seen: jax.Array) -> jax.Array:
        distance = jax.lax.stop_gradient(distance)
        at = (slice(None), *sample_grid(rays.column.shape[1:], seen.shape[2:4]))
        column = rays.column[at]
        height = rays.eye[:, 2, None, None] + rays.climb[at] * jnp.take_along_axis(distance[:, None], column, 2)
        place = (rays.eye[:, None, :2] + distance[..., None] * rays.heading) * rays.unit[:, None]
        columns = Columns._make(x.reshape(len(seen), -1, *x.shape[1:]) for x in (codes, place, column, height))
        recall = Recall(
            self.config.recall_hidden, self.config.frames_per_block, self.config.recall_in_order, name="recall"
        )
        return jax.lax.collapse(recall(columns, seen), 0, 2)

    @nn.compact
    def __call__(
        self, rays: MapRays, seen: jax.Array | None = None, pick: Callable[[PyTree], PyTree] = lambda x: x
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the features [F, rows, c, columns], and each pixel's horizontal distance to its wall.

        With recall, the frames are those of B windows, which begin with the tokens `seen` [B, G, h, w, n]. `pick`
        takes the frames that are to be drawn from a pytree.
        """
        config = self.config
        maps = rays.maps.shape[-1]
        distance = wall_distance(self._plan(maps), rays)
        shape = maps, len(_GRID_LEVELS), config.map_cells**2 // 4, _GRID_CHANNELS
        grids = jnp.asarray(self.param("grids", nn.initializers.normal(0.01), shape), jnp.float32)
        codes = _GRID_GAIN * _hashed_codes(grids, rays, distance, config.map_cells)
        shade = jnp.log(distance / rays.stops[:, _STOPS // 2, None])[..., None]
        facing = rays.heading / jnp.maximum(jnp.linalg.norm(rays.heading, axis=-1, keepdims=True), 1e-9)
        mlp = Mlp(_STRIP_HIDDEN, _STRIP_HEIGHTS * config.image_channels, config.dtype, name="strip")
        codes = jnp.concatenate([codes, shade, facing], -1)
        if seen is not None:
            codes = jnp.concatenate([codes, self._recall(rays, distance, codes, seen)], -1)
        rays, distance, codes = pick((rays, distance, codes))
        strips = mlp(codes).astype(jnp.float32)
        return read_strips(strips.reshape(*distance.shape, _STRIP_HEIGHTS, -1), rays, distance)
