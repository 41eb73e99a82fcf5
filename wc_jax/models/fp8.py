"""Matrix products in 8-bit floats (FP8), with a scale for each output and for each token."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Float

from wc_jax.models.layers import Kernel
from wc_jax.parallel import products


def _rounded(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns `x` in FP8, and the scale by which each of its rows was divided to fill FP8's range."""
    x = jnp.asarray(x, jnp.float32)
    top = float(jnp.finfo(jnp.float8_e4m3fn).max)
    scale = jnp.maximum(jnp.abs(x).max(-1, keepdims=True), 1e-12) / top
    return jnp.clip(x / scale, -top, top).astype(jnp.float8_e4m3fn), scale


class Fp8Kernel(Kernel):
    """A matrix in FP8. It is stored transposed, as a GPU multiplies FP8 only in that layout."""

    values: Float[jax.Array, "outputs inputs"]
    scale: Float[jax.Array, " outputs"]

    def times(self, x: jax.Array, dtype: DTypeLike) -> jax.Array:
        rounded, scale = _rounded(x)
        product = jnp.einsum("...i,oi->...o", rounded, self.values, preferred_element_type=products.types(dtype).result)
        return product * scale * self.scale


@jax.jit
def in_fp8(kernel: Float[jax.Array, "inputs outputs"]) -> Fp8Kernel:
    """Rounds an ordinary `kernel`."""
    values, scale = _rounded(kernel.T)
    return Fp8Kernel(values, scale[:, 0])
