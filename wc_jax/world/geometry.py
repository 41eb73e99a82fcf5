"""Cameras, the pinhole projection and Plücker rays.

The world has z up. Yaw turns from +x towards +y, and pitch is positive looking down. Camera space is x right, y down,
z forward, and depths are measured along z. A camera is a camera-to-world matrix [..., 4, 4]. A field of view is given
as `tan_half_fov`, the tangents of half its horizontal and half its vertical angle.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from wc_jax.arrays import Array

NEAR = 1.0
"""The near plane, in the game's units."""


def wrap_degrees(angle: Array) -> Array:
    """Returns the same angle between -180 and 180."""
    return (angle + 180) % 360 - 180


def round_bf16(x: ArrayLike) -> jax.Array:
    """Rounds to bfloat16's values but keeps float32. The compiler may remove a pair of casts, but not this."""
    return jax.lax.reduce_precision(jnp.asarray(x, jnp.float32), exponent_bits=8, mantissa_bits=7)


def round_float16(x: jax.Array) -> jax.Array:
    """Rounds to float16's values, in which training sets and messages hold latents, but keeps float32."""
    return jax.lax.reduce_precision(x, exponent_bits=5, mantissa_bits=10)


def camera(feet: Array, yaw: Array, pitch: Array, eye_height: float) -> jax.Array:
    """Returns the cameras [..., 4, 4] of players who stand at `feet` [..., 3] and look along `yaw` and `pitch`."""
    chex.assert_shape(feet, (*jnp.shape(yaw), 3))
    yaw = jnp.radians(yaw)
    pitch = jnp.radians(pitch)
    forward = jnp.stack([jnp.cos(yaw) * jnp.cos(pitch), jnp.sin(yaw) * jnp.cos(pitch), -jnp.sin(pitch)], -1)
    right = jnp.stack([forward[..., 1], -forward[..., 0], jnp.zeros_like(yaw)], -1)
    right = right / (jnp.linalg.norm(right, axis=-1, keepdims=True) + 1e-9)
    top = jnp.stack([right, jnp.cross(forward, right), forward, feet + jnp.array([0, 0, eye_height])], -1)
    return jnp.concatenate([top, jnp.broadcast_to(jnp.eye(4)[3], (*top.shape[:-2], 1, 4))], -2)


def rotate(rotation: Array, vectors: Array) -> Array:
    """Applies `rotation` [..., 3, 3] to `vectors` [..., 3], without a matmul, which an accelerator would round."""
    chex.assert_shape([rotation], (..., 3, 3))
    chex.assert_shape([vectors], (..., 3))
    return sum((rotation[..., i] * vectors[..., i, None] for i in (1, 2)), rotation[..., 0] * vectors[..., :1])


def to_camera(cameras: Array, points: Array) -> Array:
    """Returns world `points` [..., 3] in the space of `cameras` [..., 4, 4]."""
    return rotate(cameras[..., :3, :3].swapaxes(-1, -2), points - cameras[..., :3, 3])


class ImagePoint(NamedTuple):
    """Where points fall in an image whose edges are at -1 and 1 on both axes."""

    x: Array  # To the right.
    y: Array  # Down.
    depth: Array

    @property
    def in_front(self) -> Array:
        """Whether each point is beyond the near plane. The `x` and `y` of the others mean little."""
        return self.depth > NEAR

    @property
    def in_view(self) -> Array:
        """Whether each point is in front of the camera and within the image."""
        return self.in_front & (abs(self.x) < 1) & (abs(self.y) < 1)

    def pixel(self, size: tuple[int, ...]) -> tuple[Array, Array]:
        """Returns the column and the row in an image of `size`. Pixel (i, j) has its centre at i + 0.5, j + 0.5."""
        return size[1] / 2 * (1 + self.x), size[0] / 2 * (1 + self.y)


def project(cameras: Array, points: Array, tan_half_fov: Array, *, near: float = NEAR) -> ImagePoint:
    """Projects world `points` [..., 3] into pinhole `cameras` [..., 4, 4] with `tan_half_fov` [..., 2].

    It takes JAX or NumPy arrays, and returns the same kind. A point that is nearer than `near` is placed as if it were
    at that depth.
    """
    chex.assert_shape([cameras], (..., 4, 4))
    chex.assert_shape([points], (..., 3))
    tangents = np.array(tan_half_fov, np.float32) if isinstance(tan_half_fov, tuple) else tan_half_fov
    local = to_camera(cameras, points)
    depth = local[..., 2]
    z = depth.clip(min=near)
    return ImagePoint(local[..., 0] / (z * tangents[..., 0]), local[..., 1] / (z * tangents[..., 1]), depth)


def cell_rays(grid: tuple[int, int], tan_half_fov: ArrayLike) -> jax.Array:
    """Returns camera-space rays [..., rows, columns, 3] of depth 1 through the centres of a grid's cells."""
    tangents = jnp.asarray(tan_half_fov)[..., None, None, :]
    y, x = ((2 * jnp.arange(size) + 1) / size - 1 for size in grid)
    return jnp.stack(jnp.broadcast_arrays(x * tangents[..., 0], y[:, None] * tangents[..., 1], 1.0), -1)


def plucker_rays(cameras: Array, tan_half_fov: Array, anchor: Array, grid: tuple[int, int], unit: Array) -> jax.Array:
    """Returns the direction and moment [F, h, w, 6] of each token's ray, relative to `anchor` and in `unit`s."""
    chex.assert_shape([cameras, tan_half_fov, anchor], [(None, 4, 4), (len(cameras), 2), (4, 4)])
    rays = cell_rays(grid, tan_half_fov)
    rays = rotate(cameras[:, None, None, :3, :3], rays / jnp.linalg.norm(rays, axis=-1, keepdims=True))
    direction = rotate(anchor[:3, :3].T, rays)
    origin = to_camera(anchor, cameras[:, None, None, :3, 3]) / unit
    return jnp.concatenate([direction, jnp.cross(origin, direction)], -1)


class Projection(NamedTuple):
    """Where bodies fall on a grid, in cells."""

    column: jax.Array
    row: jax.Array  # Of the feet.
    radius: jax.Array  # Half the body's height.
    depth: jax.Array

    @property
    def in_front(self) -> jax.Array:
        """Whether each body is beyond the near plane."""
        return self.depth > NEAR

    def boxes(self, aspect: ArrayLike) -> jax.Array:
        """Returns left, top, right and bottom [..., 4] of bodies that are `aspect` times as wide as they are tall."""
        half = self.radius * aspect
        return jnp.stack([self.column - half, self.row - 2 * self.radius, self.column + half, self.row], -1)


def project_bodies(
    cameras: Array, feet: Array, height: ArrayLike, tan_half_fov: tuple[float, float], grid: tuple[int, ...]
) -> Projection:
    """Projects bodies at `feet` [..., P, 3] into `cameras` [..., 4, 4]. The radius is clipped as in the release."""
    point = project(jnp.asarray(cameras)[..., None, :, :], feet, tan_half_fov)
    radius = grid[0] * jnp.asarray(height) / (4 * point.depth.clip(min=NEAR) * tan_half_fov[1])
    return Projection(*point.pixel(grid), jnp.clip(radius, 0.5, grid[0] / 2), point.depth)
