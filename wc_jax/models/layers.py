"""Small pieces that the generator's modules share."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

Params = dict[str, Any]

RopeTable = tuple[jax.Array, jax.Array]
"""The cosines and sines of rotary position embeddings (RoPE)."""

XAVIER = nn.initializers.xavier_uniform()
FAN_IN = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
ZEROS = nn.initializers.zeros


def to_fp8(x: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """Returns `x` in FP8, and the scale by which each vector along `axis` was divided to fill FP8's range."""
    x = jnp.asarray(x, jnp.float32)
    top = float(jnp.finfo(jnp.float8_e4m3fn).max)
    scale = jnp.maximum(jnp.abs(x).max(axis, keepdims=True), 1e-12) / top
    return jnp.clip(x / scale, -top, top).astype(jnp.float8_e4m3fn), scale


class Linear(nn.Dense):
    """A dense layer that multiplies in FP8 if its weights are a `kernel` and a `kernel_scale` from `to_fp8`."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if not self.has_variable("params", "kernel_scale"):
            return super().__call__(x)
        weights = self.variables["params"]
        x, scale = to_fp8(x, -1)
        y = jnp.matmul(x, weights["kernel"], preferred_element_type=jnp.float32)
        return (y * scale * weights["kernel_scale"] + weights["bias"]).astype(self.dtype)


class Mlp(nn.Module):
    """Two linear layers with an activation between them."""

    hidden: int
    features: int
    dtype: Any = jnp.float32
    activation: Callable[[jax.Array], jax.Array] = nn.silu
    hidden_init: nn.initializers.Initializer = FAN_IN
    out_init: nn.initializers.Initializer = FAN_IN
    hidden_bias: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = Linear(self.hidden, self.hidden_bias, self.dtype, kernel_init=self.hidden_init, name="hidden")(x)
        return Linear(self.features, dtype=self.dtype, kernel_init=self.out_init, name="out")(self.activation(x))


def conv3(features: int, name: str, stride: int = 1) -> nn.Conv:
    """Returns a 3 x 3 convolution that pads by one on every side. At stride 2, "SAME" would pad differently."""
    return nn.Conv(features, (3, 3), stride, padding=1, name=name)


def group_norm(name: str) -> nn.GroupNorm:
    """Returns a group norm with 8 groups, which normalises each frame of [F, H, W, C] separately."""
    return nn.GroupNorm(8, epsilon=1e-5, name=name)


def modulate(x: jax.Array, shift: jax.Array | float, scale: jax.Array | float, eps: float) -> jax.Array:
    """Applies adaptive layer norm (adaLN): normalises the last axis, multiplies by `1 + scale` and adds `shift`."""
    x = x - x.mean(-1, keepdims=True)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps) * (1 + scale) + shift


def frequencies(count: int) -> np.ndarray:
    """Returns the `count` frequencies of a sinusoidal embedding, which fall geometrically from 1 towards 1/10000."""
    return (10000.0 ** (-np.arange(count) / count)).astype(np.float32)


def rope_table(frames: jax.Array, grid: tuple[int, int], head_dim: int) -> RopeTable:
    """Returns RoPE's cosines and sines [F, S, d / 2] for a `grid` of tokens at the frame positions `frames`.

    The first channel pairs encode the frame, the next the row, and the last the column.
    """
    spatial = head_dim // 6
    positions = jnp.meshgrid(frames, jnp.arange(grid[0]), jnp.arange(grid[1]), indexing="ij")
    pairs = head_dim // 2 - 2 * spatial, spatial, spatial
    angles = jnp.concatenate([p[..., None] * frequencies(n) for p, n in zip(positions, pairs, strict=True)], -1)
    angles = angles.reshape(len(frames), -1, head_dim // 2)
    return jnp.cos(angles), jnp.sin(angles)


def apply_rope(x: jax.Array, table: RopeTable) -> jax.Array:
    """Rotates adjacent channel pairs of `x` [..., F, S, d] by the angles in `table`."""
    cos, sin = table
    even, odd = jnp.unstack(x.reshape(*x.shape[:-1], -1, 2), axis=-1)
    return jnp.stack([even * cos - odd * sin, even * sin + odd * cos], -1).reshape(x.shape).astype(x.dtype)
