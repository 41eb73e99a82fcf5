"""Cameras, projection and Plücker rays.

The world has z up. Yaw turns from +x towards +y, and pitch is positive looking down. Camera space is x right, y down,
z forward, and depths are measured along z. A camera is a camera-to-world matrix [..., 4, 4].
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from wc_jax.arrays import Array

NEAR = 1.0


def wrap_degrees(angle: Array) -> Array:
    return (angle + 180) % 360 - 180


def round_bf16(x: ArrayLike) -> jax.Array:
    """Rounds to bfloat16's values but keeps float32. The compiler may remove a pair of casts, but not this."""
    return jax.lax.reduce_precision(jnp.asarray(x, jnp.float32), exponent_bits=8, mantissa_bits=7)


def round_float16(x: jax.Array) -> jax.Array:
    """Likewise to float16's values, as training sets and messages hold them."""
    return jax.lax.reduce_precision(x, exponent_bits=5, mantissa_bits=10)


def camera(feet: jax.Array, yaw: jax.Array, pitch: jax.Array, eye_height: float) -> jax.Array:
    """The camera of a player at `feet` [..., 3]."""
    yaw, pitch = jnp.radians(yaw), jnp.radians(pitch)
    forward = jnp.stack([jnp.cos(yaw) * jnp.cos(pitch), jnp.sin(yaw) * jnp.cos(pitch), -jnp.sin(pitch)], -1)
    right = jnp.stack([forward[..., 1], -forward[..., 0], jnp.zeros_like(yaw)], -1)
    right = right / (jnp.linalg.norm(right, axis=-1, keepdims=True) + 1e-9)
    top = jnp.stack([right, jnp.cross(forward, right), forward, feet + jnp.array([0, 0, eye_height])], -1)
    return jnp.concatenate([top, jnp.broadcast_to(jnp.eye(4)[3], (*top.shape[:-2], 1, 4))], -2)


def rotate(rotation: jax.Array, vectors: jax.Array) -> jax.Array:
    """`rotation` [..., 3, 3] applied to `vectors` [..., 3]. Not a matrix product, which accelerators would round."""
    return sum((rotation[..., i] * vectors[..., i, None] for i in (1, 2)), rotation[..., 0] * vectors[..., :1])


def to_camera(cameras: jax.Array, points: jax.Array) -> jax.Array:
    """World points [..., 3] in camera space."""
    return rotate(jnp.swapaxes(cameras[..., :3, :3], -1, -2), points - cameras[..., :3, 3])


def cell_rays(grid: tuple[int, int], tans: ArrayLike) -> jax.Array:
    """Camera-space rays [..., rows, columns, 3] of depth 1 through cell centres, for (tan_h, tan_v) [..., 2]."""
    tans = jnp.asarray(tans)[..., None, None, :]
    y, x = ((2 * jnp.arange(size) + 1) / size - 1 for size in grid)
    return jnp.stack(jnp.broadcast_arrays(x * tans[..., 0], y[:, None] * tans[..., 1], 1.0), -1)


def plucker_rays(
    cameras: jax.Array, tans: jax.Array, anchor: jax.Array, grid: tuple[int, int], unit: float
) -> jax.Array:
    """Direction and moment [F, h, w, 6] of each token's ray, in the frame of `anchor` [4, 4] and in `unit`s."""
    rays = cell_rays(grid, tans)
    rays = rotate(cameras[:, None, None, :3, :3], rays / jnp.linalg.norm(rays, axis=-1, keepdims=True))
    direction = rotate(anchor[:3, :3].T, rays)
    origin = to_camera(anchor, cameras[:, None, None, :3, 3]) / unit
    return jnp.concatenate([direction, jnp.cross(origin, direction)], -1)


class Projection(NamedTuple):
    """Where bodies fall on a grid, in cells. Cell (i, j) has its centre at row i + 0.5 and column j + 0.5."""

    column: jax.Array
    row: jax.Array  # Of the feet.
    radius: jax.Array  # Half the body's height.
    depth: jax.Array

    @property
    def in_front(self) -> jax.Array:
        return self.depth > NEAR

    def boxes(self, aspect: ArrayLike) -> jax.Array:
        """Left, top, right and bottom [..., 4] of bodies whose width on the grid is `aspect` times their height."""
        half = self.radius * aspect
        return jnp.stack([self.column - half, self.row - 2 * self.radius, self.column + half, self.row], -1)


def project_bodies(
    cameras: jax.Array, feet: jax.Array, height: ArrayLike, tans: tuple[float, float], grid: tuple[int, ...]
) -> Projection:
    """Projects bodies at `feet` [..., P, 3] into `cameras` [..., 4, 4]."""
    x, y, depth = jnp.unstack(to_camera(cameras[..., None, :, :], feet), axis=-1)
    z = jnp.maximum(depth, NEAR)
    rows, columns = grid
    radius = jnp.clip(rows * jnp.asarray(height) / (4 * z * tans[1]), 0.5, rows / 2)
    return Projection(columns / 2 * (1 + x / (z * tans[0])), rows / 2 * (1 + y / (z * tans[1])), radius, depth)
