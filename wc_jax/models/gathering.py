"""Gathering a generator's sharded weights onto every device, a layer at a time or all at once."""

import jax
from jax.sharding import PartitionSpec as P

from wc_jax.models.layers import Params
from wc_jax.models.quantization import as_bits, cast_matrices
from wc_jax.parallel.mesh import constrain, is_distributed
from wc_jax.parallel.products import types


def gathered(params: Params, dtype: str) -> Params:
    """Returns `params` replicated on every device of a training mesh, with the large matrices in `dtype`.

    Without such a mesh they are returned unchanged. Left to itself, the compiler would sometimes gather every sample's
    activations instead of the weights.
    """
    return constrain(cast_matrices(params, types(dtype).operand), P()) if is_distributed() else params


def gather_all(params: Params, dtype: str) -> Params:
    """Gathers all of a generator's weights at once, for many passes without gradient."""
    # Without the integer view and the barriers, the compiler gathers float32 and casts afterwards.
    shards = jax.lax.optimization_barrier(as_bits(cast_matrices(params, types(dtype).operand)))
    return jax.lax.optimization_barrier(constrain(shards, P()))
