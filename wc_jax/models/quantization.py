"""Which of a generator's weights are held in the type of their products."""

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
