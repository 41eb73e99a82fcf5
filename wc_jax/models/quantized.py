"""Matrix products in eight bits, as integers (INT8) or floats (FP8), with a scale for each output and each token."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Float, Shaped

from wc_jax.models.layers import Kernel
from wc_jax.parallel import products

Format = Literal["int8", "fp8"]
Quantization = Literal["off", "auto", "int8", "fp8"]
"""In which format clients multiply by the large matrices. `auto` is the quicker one on the device."""

_TYPES: dict[Format, DTypeLike] = {"int8": jnp.int8, "fp8": jnp.float8_e4m3fn}


def format_for(choice: Quantization, capability: float) -> Format | None:
    """Returns the format of a `choice` on a GPU of that compute `capability`, which is 0 for any other device."""
    if choice == "auto":
        return "fp8" if capability >= 9 else "int8"
    return None if choice == "off" else choice


def _rounded(x: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """Returns `x` in `dtype`, and the scale by which each of its rows was divided to fill that type's range."""
    x = jnp.asarray(x, jnp.float32)
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    top = float((jnp.iinfo if is_integer else jnp.finfo)(dtype).max)
    scale = jnp.maximum(jnp.abs(x).max(-1, keepdims=True), 1e-12) / top
    scaled = jnp.clip(x / scale, -top, top)
    return (jnp.rint(scaled) if is_integer else scaled).astype(dtype), scale


class QuantizedKernel(Kernel):
    """A matrix in eight bits. It is stored transposed, as a GPU multiplies those only in that layout."""

    values: Shaped[jax.Array, "outputs inputs"]
    scale: Float[jax.Array, " outputs"]

    def times(self, x: jax.Array, dtype: DTypeLike) -> jax.Array:
        rounded, scale = _rounded(x, self.values.dtype)
        result = jnp.int32 if rounded.dtype == jnp.int8 else products.types(dtype).result
        return jnp.einsum("...i,oi->...o", rounded, self.values, preferred_element_type=result) * scale * self.scale


@functools.partial(jax.jit, static_argnums=1)
def quantize(kernel: Float[jax.Array, "inputs outputs"], format: Format) -> QuantizedKernel:
    """Rounds an ordinary `kernel`."""
    values, scale = _rounded(kernel.T, _TYPES[format])
    return QuantizedKernel(values, scale[:, 0])
