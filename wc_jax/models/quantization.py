"""Narrower forms of a generator's weights: bfloat16 matrices, and their raw bits."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from wc_jax.models.layers import Params

MATRIX_MODULES = "self_attn", "cross_attn", "ffn"
"""The modules of a layer whose matrices are nearly all of a large model's weights."""


def cast_matrices(params: Params, dtype: DTypeLike) -> Params:
    """Casts the attention and feed-forward matrices to `dtype`, as the layers would. It changes no result."""

    def cast(path: tuple, leaf: Any) -> Any:
        is_matrix = path[-1].key == "kernel" and any(part.key in MATRIX_MODULES for part in path)
        return leaf.astype(dtype) if is_matrix and leaf.dtype == jnp.float32 else leaf

    return jax.tree.map_with_path(cast, params)


def as_bits(params: Params) -> Params:
    """Returns `params` with the layers' bfloat16 weights viewed as integers. Each layer undoes that with `from_bits`.

    The compiler cannot widen integers to float32 again, so they stay narrow while they are gathered.
    """
    blocks = jax.tree.map(lambda x: x.view(jnp.uint16) if x.dtype == jnp.bfloat16 else x, params["blocks"])
    return params | {"blocks": blocks}


def from_bits(params: Any) -> Any:
    """Views the integers that `as_bits` made as bfloat16 again."""
    return jax.tree.map(lambda x: x.view(jnp.bfloat16) if x.dtype == jnp.uint16 else x, params)
