"""Merging a run's adapters into its frozen weights on the host, which gives an ordinary bundle."""

import functools

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from wc_jax.arrays import Params
from wc_jax.training.parameters.adapters import FACTORS
from wc_jax.weights.tensors import Lazy, Tensor, cast


def _sum(kernel: Tensor, down: Tensor, up: Tensor) -> np.ndarray:
    total = np.asarray(down) @ np.asarray(up)
    total += np.asarray(kernel)
    return total


def merged(params: Params, factors: Params) -> Params:
    """Returns `params` in float32, with the products of `factors` added. Each tensor is made only when it is read.

    `params` should be as their bundle stores them. If they were rounded first, a client's own rounding would undo any
    change of less than half a step of bfloat16.
    """
    flat = {path: cast(tensor, np.float32) for path, tensor in flatten_dict(params).items()}
    parts = flatten_dict(factors)
    for module in {path[:-1] for path in parts}:
        kernel = flat[*module, "kernel"]
        make = functools.partial(_sum, kernel, *(parts[*module, name] for name in FACTORS))
        flat[*module, "kernel"] = Lazy(kernel.shape, np.dtype(np.float32), make)
    return unflatten_dict(flat)
