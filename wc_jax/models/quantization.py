"""Narrower forms of a generator's weights: bfloat16 matrices, their raw bits, and FP8."""

from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from wc_jax.models.layers import Params, to_fp8

_LARGE = {"self_attn": ("q", "k", "v", "o"), "cross_attn": ("q",), "ffn": ("hidden", "out")}
"""The matrices of a layer that every token goes through."""


def cast_matrices(params: Params, dtype: str) -> Params:
    """Casts the attention and feed-forward matrices to `dtype`, as the layers would. It changes no result."""

    def cast(path: tuple, leaf: Any) -> Any:
        is_matrix = path[-1].key == "kernel" and any(part.key in _LARGE for part in path)
        return leaf.astype(dtype) if is_matrix and leaf.dtype == jnp.float32 else leaf

    return jax.tree.map_with_path(cast, params)


def as_bits(params: Params) -> Params:
    """Returns `params` with the layers' bfloat16 weights viewed as integers. Each layer undoes that with `from_bits`.

    On a CPU, the compiler would otherwise widen all layers to float32 before it runs the first, which needs three times
    the memory.
    """
    blocks = jax.tree.map(lambda x: x.view(jnp.uint16) if x.dtype == jnp.bfloat16 else x, params["blocks"])
    return params | {"blocks": blocks}


def from_bits(params: Any) -> Any:
    """Views the integers that `as_bits` made as bfloat16 again."""
    return jax.tree.map(lambda x: x.view(jnp.bfloat16) if x.dtype == jnp.uint16 else x, params)


@jax.jit
def _layers_to_fp8(kernels: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.lax.map(lambda kernel: to_fp8(from_bits(kernel), 0), kernels)


def quantize_fp8(params: Params) -> Params:
    """Returns `params` with the layers' large matrices in FP8, with a scale for each column.

    `Linear` then quantises their inputs too, with a scale for each token.
    """
    flat = flatten_dict(params)
    for module, names in _LARGE.items():
        for path in (("blocks", module, name) for name in names if module in params["blocks"]):
            flat[*path, "kernel"], flat[*path, "kernel_scale"] = _layers_to_fp8(flat[*path, "kernel"])
    return unflatten_dict(flat)
