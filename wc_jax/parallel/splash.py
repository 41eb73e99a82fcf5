"""Attention on a TPU, by Pallas's splash kernel."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from wc_jax.parallel.mesh import HEADS, per_device

LANES = 128
BLOCK = 1152  # The most queries, and the most keys, that the kernel holds in fast memory by default.
RESIDUALS = "splash_residuals"
_MATRIX_UNIT = 256  # The side of a v6e's. Those of earlier chips have 128.


def query_block(queries: int, limit: int) -> int:
    """Returns the size of the fewest blocks that cover the `queries`, with the least padding."""
    return LANES * math.ceil(queries / math.ceil(queries / limit) / LANES)


def key_block(keys: int, limit: int) -> int:
    """Returns the size of block that pads the `keys` least. It fills the matrix unit, and is near the `limit`."""
    sizes = range(_MATRIX_UNIT, limit + 1, _MATRIX_UNIT)[::-1]
    return min((size for size in sizes if 3 * size >= min(limit, keys)), key=lambda size: -keys % size)


def _skipping(mask: Any, length: jax.Array, shape: tuple[int, int], columns: int) -> Any:
    """Returns splash's `mask` of `shape` blocks, with those past the first `length` keys marked as not to be read."""
    block = jnp.arange(shape[1], dtype=jnp.int32)
    is_open = jnp.broadcast_to(block * columns < length, (1, *shape))
    # In a closed block the kernel fetches the next open one, which is the first of the next row.
    return mask._replace(block_mask=jnp.where(is_open, 2, 0), data_next=jnp.where(is_open, block, 0))


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, length: jax.Array | None, *, limit: int, interpret: bool = False
) -> jax.Array:
    """Returns the attention of `q` over `length` of `k` and `v`, all [B, heads, n, d], in blocks of at most `limit`."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # It takes a second to import.

    queries, width = q.shape[2:]
    keys = k.shape[2]
    rows = query_block(queries, limit)
    columns = key_block(keys, limit)
    q, k, v = (
        jnp.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % block), (0, 0)])
        for x, block in ((q * width**-0.5, rows), (k, columns), (v, columns))
    )
    at_once = math.gcd(columns, 2 * _MATRIX_UNIT)  # The keys whose scores are computed at a time.
    blocks = splash.BlockSizes(rows, columns, at_once, rows, columns, at_once, rows, at_once)
    # Padded and invalid keys are in a segment of their own, in which there is no query.
    open_keys = jnp.arange(k.shape[2]) < (keys if length is None else length)
    segments = splash.SegmentIds(jnp.ones(q.shape[2], jnp.int32), open_keys.astype(jnp.int32))

    def run(*arrays: jax.Array) -> jax.Array:
        # The backward kernels share only the batch between a chip's two cores, so half of the heads join it.
        batch, heads = arrays[0].shape[:2]
        halves = math.gcd(heads, 2)
        q, k, v = (x.reshape(halves * batch, heads // halves, *x.shape[2:]) for x in arrays)
        mask = splash.MultiHeadMask([splash.FullMask((q.shape[2], k.shape[2]))] * q.shape[1])
        kernel = splash.make_splash_mha_single_device(
            mask, block_sizes=blocks, residual_checkpoint_name=RESIDUALS, interpret=interpret
        )
        if length is not None:
            grid = q.shape[2] // rows, k.shape[2] // columns
            kernel.fwd_mask_info = _skipping(kernel.fwd_mask_info, length, grid, columns)
        return jax.vmap(functools.partial(kernel, segment_ids=segments))(q, k, v).reshape(arrays[0].shape)

    return per_device(run, HEADS)(q, k, v)[:, :, :queries]
