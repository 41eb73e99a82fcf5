"""Reprojection of depth maps into other cameras.

In a depth map, a cell without a point is NaN. In a z-buffer, a cell on which no point lands is infinite.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from wc_jax.game import Game
from wc_jax.world import geometry

_CHUNK = 1 << 16  # Points that are drawn at a time. So many fit in a processor's cache.
_SLACK = 1.0  # A margin in u, so that rounding culls no point that would land.


def back_project(cameras: jax.Array, depth: jax.Array, tan_half_fov: ArrayLike) -> jax.Array:
    """Returns the world point [..., rows, columns, 3] of each cell of `depth` [..., rows, columns]."""
    rays = geometry.cell_rays((depth.shape[-2], depth.shape[-1]), tan_half_fov)
    cameras = cameras[..., None, None, :, :]
    return cameras[..., :3, 3] + depth[..., None] * geometry.rotate(cameras[..., :3, :3], rays)


def _draw(
    buffers: jax.Array,
    into: ArrayLike,
    cameras: jax.Array,
    depth: jax.Array,
    viewers: jax.Array,
    *tan_half_fov: ArrayLike,
) -> jax.Array:
    """Reprojects frames into `viewers`, and keeps the nearest depths in the rows `into` of `buffers` [n, cells + 1].

    The last cell of a buffer takes the points that miss the view. `tan_half_fov` is that of the frames and then that of
    the viewers. This is `back_project` followed by `geometry.project`, folded into one matrix for each pair of cameras,
    because retrieval spends its time here.
    """
    rows, columns = depth.shape[-2:]
    theirs, ours = (
        jnp.concatenate([pair, jnp.ones_like(pair[..., :1])], -1) for pair in map(jnp.asarray, tan_half_fov)
    )
    axes = cameras[..., :3, :3] * theirs[..., None, :]
    eye = cameras[..., :3, 3:] - viewers[..., :3, 3:]
    pose = jnp.concatenate([jnp.broadcast_to(axes, (*eye.shape[:-1], 3)), eye], -1)
    pose = jnp.einsum("...ji,...jk->...ik", viewers[..., :3, :3] / ours[..., None, :], pose, precision="highest")
    cells = np.indices((rows, columns), np.float32).reshape(2, -1)
    down, across = (2 * cells + 1) / np.array([[rows], [columns]], np.float32) - 1
    depth = jax.lax.collapse(depth, -2)
    x, y, z = (
        m[..., 3:] + depth * (m[..., :1] * across + m[..., 1:2] * down + m[..., 2:3])
        for m in jnp.unstack(pose, axis=-2)
    )
    lands = (z > geometry.NEAR) & (jnp.abs(x) <= z) & (jnp.abs(y) <= z)
    row, column = (jnp.minimum(((at / z + 1) * (n / 2)).astype(int), n - 1) for at, n in ((y, rows), (x, columns)))
    cell = jnp.where(lands, row * columns + column, rows * columns) + buffers.shape[1] * jnp.asarray(into)[..., None]
    return buffers.ravel().at[cell].min(z, mode="promise_in_bounds", wrap_negative_indices=False).reshape(buffers.shape)


def reproject(
    game: Game, cameras: jax.Array, depth: jax.Array, viewers: jax.Array, tan_half_fov: tuple[ArrayLike, ...] = ()
) -> jax.Array:
    """Returns the z-buffers [m, rows, columns] in m `viewers` of frames with `cameras` and `depth` [F, rows, columns].

    `tan_half_fov` holds that of the frames, [F, 2], and that of the viewers, [m, 1, 2]. By default both are the game's.
    """
    buffers = jnp.full((len(viewers), depth[0].size + 1), jnp.inf)
    into = np.arange(len(viewers))[:, None]
    tan_half_fov = tan_half_fov or (np.array(game.tan_half_fov, np.float32),) * 2
    return _draw(buffers, into, cameras, depth, viewers[:, None], *tan_half_fov)[:, :-1].reshape(-1, *depth.shape[1:])


def bounds(game: Game, cameras: jax.Array, depth: jax.Array) -> jax.Array:
    """Returns the lowest and highest corner [F, 2, 3] of the box around each frame's points, or NaN if it has none."""
    points = back_project(cameras, depth, np.array(game.tan_half_fov, np.float32))
    return jnp.stack([jnp.nanmin(points, (1, 2)), jnp.nanmax(points, (1, 2))], 1)


def may_land(game: Game, boxes: jax.Array, viewer: jax.Array, wanted: jax.Array) -> jax.Array:
    """Returns whether points in `boxes` [..., 2, 3] could land on the cells `wanted` [rows, columns] of `viewer`.

    It is a conservative frustum test against the rectangle around those cells.
    """
    sides = [jnp.array([0.0, 0.0, 1.0])]
    for axis, (used, tan) in enumerate([(wanted.any(0), game.tan_h), (wanted.any(1), game.tan_v)]):
        for sign, margin in (1, used.argmax()), (-1, used[::-1].argmax()):
            sides.append(jnp.zeros(3).at[axis].set(sign).at[2].set(tan * (1 - 2 * margin / len(used))))
    normals = geometry.rotate(viewer[:3, :3], jnp.stack(sides))
    reach = ((boxes - viewer[:3, 3])[..., None, :, :] * normals[:, None]).max(-2).sum(-1)
    return (reach > -_SLACK).all(-1) & wanted.any()


def reproject_pairs(
    game: Game, cameras: jax.Array, depth: jax.Array, viewers: jax.Array, pairs: jax.Array
) -> jax.Array:
    """Returns `reproject` for n groups of F frames at once, [n, m, rows, columns].

    Only the pairs of a frame and a viewer that are true in `pairs` [n, F, m] are drawn.
    """
    groups = len(depth)
    chunk = max(_CHUNK // depth[0, 0].size, 1)
    tan_half_fov = np.array(game.tan_half_fov, np.float32)
    (chosen,) = jnp.nonzero(pairs.ravel(), size=pairs.size + chunk, fill_value=pairs.argmax())  # Repeats do no harm.

    def draw(index: jax.Array, buffers: jax.Array) -> jax.Array:
        group, frame, viewer = jnp.unravel_index(
            jax.lax.dynamic_slice_in_dim(chosen, index * chunk, chunk), pairs.shape
        )
        into = group * len(viewers) + viewer
        return _draw(
            buffers, into, cameras[group, frame], depth[group, frame], viewers[viewer], tan_half_fov, tan_half_fov
        )

    empty = jnp.full((groups * len(viewers), depth[0, 0].size + 1), jnp.inf, float)
    buffers = jax.lax.fori_loop(0, -(-pairs.sum() // chunk), draw, empty)
    return buffers[:, :-1].reshape(groups, len(viewers), *depth.shape[2:])
