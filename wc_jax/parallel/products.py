"""Matrix products in a model's `dtype`, and what bfloat16 means on each kind of hardware.

An accelerator multiplies in bfloat16, and keeps the results in it. A CPU has no other arithmetic in that type, so its
results stay in float32. Its operands are bfloat16 if it has instructions for them, and otherwise float32 too.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from wc_jax.parallel import devices, mesh

_TILE = 8
_MOST_TERMS = 512  # A product that sums more terms than this no longer fits a core's cache, and takes twice as long.
_PART_ROWS = 384  # About how many of a batch's rows go into each part of a kernel's gradient.


class Types(NamedTuple):
    """The types in which the hardware computes a model's products."""

    operand: DTypeLike
    result: DTypeLike

    @property
    def is_mixed(self) -> bool:
        """Whether bfloat16 operands give a float32 result, as on a CPU that has the instructions."""
        return self.operand != self.result


def types(dtype: DTypeLike) -> Types:
    """Returns the types that a model's `dtype` stands for in the function that is being traced."""
    named = jnp.dtype(dtype)
    wide = jnp.dtype(jnp.float32)
    if named != jnp.bfloat16 or devices.platform() != "cpu":
        return Types(named, named)
    return Types(named if devices.cpu_has_bfloat16() else wide, wide)


def _transposed(x: jax.Array) -> jax.Array:
    """Returns `x.mT`, copied by tiles. XLA would fold an ordinary transpose into the product beside it."""
    *stack, rows, columns = x.shape
    height, width = math.gcd(rows, _TILE), math.gcd(columns, _TILE)
    tiles = x.reshape(*stack, rows // height, height, columns // width, width)
    return jnp.moveaxis(tiles, (-2, -1), (-4, -3)).reshape(*stack, columns, rows)


def mixed_product(a: jax.Array, b: jax.Array, *, transpose_a: bool = False, transpose_b: bool = False) -> jax.Array:
    """Returns the float32 product of two stacks of matrices, which are rounded to bfloat16 and transposed as asked.

    XLA uses a CPU's bfloat16 instructions only for a float32 result, and only if it sums along the rows of `a` as they
    are stored. In any other product it widens both operands.
    """
    if transpose_a and a.size > b.size:  # The transpose is a copy, so it is made of the smaller operand.
        return mixed_product(b, a, transpose_a=not transpose_b).mT
    a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    axis_of_a = -2 if transpose_a else -1
    count = max(math.ceil(a.shape[axis_of_a] / _MOST_TERMS), 1)
    parts = jnp.array_split(a, count, axis_of_a), jnp.array_split(b, count, -1 if transpose_b else -2)
    axes = "...mk,...nk->...mn" if transpose_b else "...mk,...kn->...mn"

    def multiply(left: jax.Array, right: jax.Array) -> jax.Array:
        product = jnp.einsum(axes, _transposed(left) if transpose_a else left, right, preferred_element_type="float32")
        # XLA would fold a later transpose into the product too, and then have no kernel for it when the program runs.
        return jax.lax.optimization_barrier(product)

    return functools.reduce(jnp.add, map(multiply, *parts))


@jax.custom_vjp
def _mixed_matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return mixed_product(x, kernel)


def _forward(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, tuple]:
    return mixed_product(x, kernel), (x, kernel)


def _backward(saved: tuple, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Rounds the cotangent too. JAX's own rule would multiply it in float32."""
    x, kernel = saved
    by_x = mixed_product(cotangent, kernel, transpose_b=True)
    # No part spans two devices, or each would gather the other's rows.
    ways = math.gcd(len(x), jax.sharding.get_abstract_mesh().size) if mesh.is_distributed() else 1
    rows = len(x) // ways
    # With no fewer rows in a part than the kernel has, the parts' products take no more memory than the cotangent.
    most = max(rows // max(_PART_ROWS, len(kernel)), 1)
    parts = ways * max(count for count in range(1, most + 1) if rows % count == 0)
    x_parts, cotangent_parts = (y.reshape(parts, len(y) // parts, y.shape[1]) for y in (x, cotangent))
    by_kernel = mixed_product(x_parts, cotangent_parts, transpose_a=True).sum(0)
    return by_x.astype(x.dtype), by_kernel.astype(kernel.dtype)


_mixed_matmul.defvjp(_forward, _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _narrow_matmul(x: jax.Array, kernel: jax.Array, dtype: DTypeLike) -> jax.Array:
    return x @ kernel.astype(dtype)


def _narrow_backward(dtype: DTypeLike, saved: tuple, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Gives the kernel's gradient in the kernel's own type. JAX's rule would sum the devices' parts in `dtype`."""
    x, kernel = saved
    by_kernel = jnp.einsum("...i,...o->io", x, cotangent, preferred_element_type=kernel.dtype)
    return cotangent @ kernel.astype(dtype).T, by_kernel


_narrow_matmul.defvjp(lambda x, kernel, dtype: (_narrow_matmul(x, kernel, dtype), (x, kernel)), _narrow_backward)


def matmul(x: jax.Array, kernel: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Returns the product of `x` [..., k] and `kernel` [k, n], in the `types` of `dtype`."""
    used = types(dtype)
    if not used.is_mixed:
        return _narrow_matmul(x.astype(used.operand), jnp.asarray(kernel), used.operand)
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return _mixed_matmul(rows, jnp.asarray(kernel)).reshape(*x.shape[:-1], kernel.shape[-1])
