"""Gathering a generator's sharded weights onto every device. The large matrices travel in the type of their products.

Left to itself, the compiler would sometimes gather every sample's activations instead of the weights.
"""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from wc_jax.arrays import Array, Params
from wc_jax.parallel.mesh import constrain, is_distributed
from wc_jax.parallel.products import types

MATRIX_MODULES = "self_attn", "cross_attn", "ffn"
"""The modules of a layer whose matrices are nearly all of a large model's weights."""


def cast_matrices(params: Params, dtype: DTypeLike, modules: tuple[str, ...] = MATRIX_MODULES) -> Params:
    """Casts the matrices of those `modules` to `dtype`, as their products would. It changes no result."""

    def cast(path: tuple, leaf: Array) -> Array:
        keys = [getattr(part, "key", None) for part in path]
        is_matrix = keys[-1] == "kernel" and any(key in modules for key in keys)
        return leaf.astype(dtype) if is_matrix and leaf.dtype == jnp.float32 else leaf

    return jax.tree.map_with_path(cast, params)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _gathered(params: Params, dtype: str) -> Params:
    """Gathers the matrices in `dtype`, and widens them again, so that their gradients are summed in float32."""
    whole = constrain(cast_matrices(params, types(dtype).operand), P())
    return jax.tree.map(lambda x, like: x.astype(like.dtype), whole, params)


_gathered.defvjp(
    lambda params, dtype: (_gathered(params, dtype), None), lambda dtype, _, gradients: (constrain(gradients, P()),)
)


def gathered(params: Params, dtype: str) -> Params:
    """Returns `params` whole on every device of a training mesh, for one pass. Elsewhere they are unchanged."""
    return _gathered(params, dtype) if is_distributed() else params


def gathered_to_keep(params: Params, dtype: str) -> Params:
    """Returns `params` whole on every device, with the matrices in `dtype`, for many passes without gradient."""
    narrow = cast_matrices(params, types(dtype).operand)
    # Without the barriers, the compiler gathers float32 and casts afterwards.
    return jax.lax.optimization_barrier(constrain(jax.lax.optimization_barrier(narrow), P()))
