"""Small pieces that the generator's modules share."""

from collections.abc import Callable

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from wc_jax.parallel import devices, products
from wc_jax.parallel.mesh import is_distributed

RopeTable = tuple[jax.Array, jax.Array]
"""The cosines and sines of rotary position embeddings (RoPE)."""

XAVIER = nn.initializers.xavier_uniform()
FAN_IN = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
ZEROS = nn.initializers.zeros


class Kernel(flax.struct.PyTreeNode):
    """A `Linear`'s matrix in another form than an array."""

    def times(self, x: jax.Array, dtype: DTypeLike) -> jax.Array:
        """Returns the product of `x` and the matrix, for a model of that `dtype`."""
        raise NotImplementedError


class Linear(nn.Dense):
    """A dense layer whose products suit the hardware. Its `kernel` is an array or a `Kernel`."""

    dtype: DTypeLike = jnp.float32
    split_over: str | None = None  # A mesh axis whose devices each have some of the inputs, and sum their products.

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel: Kernel | jax.Array | None = self.get_variable("params", "kernel")
        result = products.types(self.dtype).result
        is_plain = not isinstance(kernel, Kernel) and not self.split_over and result == self.dtype
        is_summed = is_distributed() and result != jnp.float32  # Flax's gradients would be summed in `dtype`.
        if (is_plain and not is_summed) or kernel is None:
            return super().__call__(x).astype(result)
        y = kernel.times(x, self.dtype) if isinstance(kernel, Kernel) else products.matmul(x, kernel, self.dtype)
        if self.split_over:
            y = jax.lax.psum(y.astype(result), self.split_over)
        return (y + self.get_variable("params", "bias", 0)).astype(result)


class Conv3x3(nn.Conv):
    """A 3 x 3 convolution of [..., H, W, C]. Where a CPU multiplies in bfloat16, it is a product of patches."""

    kernel_size: tuple[int, int] = (3, 3)
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weights = self.variables.get("params", {})
        if not (weights and products.types(self.dtype).is_mixed):
            return super().__call__(x)
        height, width = x.shape[-3:-1]
        padded = jnp.pad(x, [(0, 0)] * (x.ndim - 3) + [(1, 1), (1, 1), (0, 0)])
        patches = jnp.concatenate([padded[..., i : i + height, j : j + width, :] for i, j in np.ndindex(3, 3)], -1)
        return products.matmul(patches, weights["kernel"].reshape(-1, self.features), self.dtype) + weights["bias"]


class Mlp(nn.Module):
    """Two linear layers with an activation between them."""

    hidden: int
    features: int
    dtype: DTypeLike = jnp.float32
    activation: Callable[[jax.Array], jax.Array] = nn.silu
    hidden_init: nn.initializers.Initializer = FAN_IN
    out_init: nn.initializers.Initializer = FAN_IN
    hidden_bias: bool = True
    split_over: str | None = None  # A mesh axis whose devices each have `hidden` of the hidden units.

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = Linear(self.hidden, self.hidden_bias, self.dtype, kernel_init=self.hidden_init, name="hidden")(x)
        out = Linear(self.features, dtype=self.dtype, kernel_init=self.out_init, split_over=self.split_over, name="out")
        return out(self.activation(x))


def conv3(features: int, name: str, stride: int = 1) -> nn.Conv:
    """Returns a 3 x 3 convolution that pads by one on every side. At stride 2, "SAME" would pad differently."""
    return nn.Conv(features, (3, 3), stride, padding=1, name=name)


def group_norm(name: str) -> nn.GroupNorm:
    """Returns a group norm with 8 groups, which normalises each frame of [F, H, W, C] separately."""
    return nn.GroupNorm(8, epsilon=1e-5, name=name)


def modulate(x: jax.Array, shift: jax.Array | float, scale: jax.Array | float, eps: float) -> jax.Array:
    """Applies adaptive layer norm (adaLN): normalises the last axis, multiplies by `1 + scale` and adds `shift`."""
    x = x.astype(jnp.float32)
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

    def cos_sin(x: jax.Array) -> RopeTable:
        return jnp.cos(x), jnp.sin(x)

    # On a CPU, only a loop stops XLA from computing the table again for each sample and head of each layer.
    return jax.lax.map(cos_sin, angles) if devices.platform() == "cpu" else cos_sin(angles)


def apply_rope(x: jax.Array, table: RopeTable) -> jax.Array:
    """Rotates adjacent channel pairs of `x` [..., F, S, d] by the angles in `table`."""
    cos, sin = table
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    if devices.platform() == "cpu":  # XLA does not vectorise the reversal there.
        first, second = jnp.unstack(pairs, axis=-1)
        rotated = jnp.stack([first * cos - second * sin, first * sin + second * cos], -1)
    else:
        rotated = pairs * cos[..., None] + pairs[..., ::-1] * jnp.stack([-sin, sin], -1)
    return rotated.reshape(x.shape).astype(x.dtype)
