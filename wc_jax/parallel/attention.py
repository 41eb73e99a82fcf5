"""Attention between frames, and the choice of its kernel. All tokens of a frame have the same permissions.

Each run of query frames attends to just the key frames that are open to it. So no kernel is given a mask, and none
computes a closed block.
"""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.parallel.mesh import by_sample

FrameMask = tuple[tuple[bool, ...], ...]
"""Which key frames each query frame sees."""

Kernel = Literal["plain", "cudnn", "splash", "splash_interpreted"]

_LANES, _SPLASH_BLOCK = 128, 512
_chosen: contextvars.ContextVar[Kernel | None] = contextvars.ContextVar("attention kernel", default=None)


@contextlib.contextmanager
def using(kernel: Kernel) -> Iterator[None]:
    """Overrides the platform's kernel in functions that are traced meanwhile, to compare it or to lower for another."""
    token = _chosen.set(kernel)
    try:
        yield
    finally:
        _chosen.reset(token)


def _kernel(q: jax.Array) -> Kernel:
    platform, width = jax.default_backend(), q.shape[-1]
    if platform == "gpu" and q.dtype == jnp.bfloat16 and width % 8 == 0 and width <= 128:
        return _chosen.get() or "cudnn"
    return _chosen.get() or ("splash" if platform == "tpu" and width % _LANES == 0 else "plain")


def _plain(q: jax.Array, k: jax.Array, v: jax.Array, valid: jax.Array | None) -> jax.Array:
    logits = jnp.einsum("bhqd,bhkd->bhqk", q * q.shape[-1] ** -0.5, k, preferred_element_type=jnp.float32)
    if valid is not None:
        logits = jnp.where(valid, logits, -1e30)
    return jnp.einsum("bhqk,bhkd->bhqd", jax.nn.softmax(logits).astype(v.dtype), v)


def valid_first(k: jax.Array, v: jax.Array, valid: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Keys and values [B, heads, keys, d] with the valid ones in front, and how many those are in each sample."""
    order = jnp.argsort(~valid, stable=True)
    return k[:, :, order], v[:, :, order], jnp.full(len(k), valid.sum(), jnp.int32)


def _cudnn(q: jax.Array, k: jax.Array, v: jax.Array, valid: jax.Array | None) -> jax.Array:
    lengths = None
    if valid is not None:
        k, v, lengths = valid_first(k, v, valid)
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths, implementation="cudnn").swapaxes(1, 2)


def _splash(q: jax.Array, k: jax.Array, v: jax.Array, valid: jax.Array | None, interpret: bool = False) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # It takes a second to import.

    (_, heads, queries, width), keys = q.shape, k.shape[2]
    rows, columns = (min(_SPLASH_BLOCK, n + -n % _LANES) for n in (queries, keys))
    q, k, v = (
        jnp.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % block), (0, 0)])
        for x, block in ((q * width**-0.5, rows), (k, columns), (v, columns))
    )
    blocks = splash.BlockSizes(rows, columns, columns, rows, columns, columns, rows, columns)
    mask = splash.MultiHeadMask([splash.FullMask((q.shape[2], k.shape[2]))] * heads)
    # Padded and invalid keys are in a segment of their own, in which there is no query.
    open_keys = jnp.pad(jnp.ones(keys, bool) if valid is None else valid, (0, k.shape[2] - keys))

    def run(q: jax.Array, k: jax.Array, v: jax.Array, open_keys: jax.Array) -> jax.Array:
        kernel = splash.make_splash_mha_single_device(mask, block_sizes=blocks, interpret=interpret)
        return jax.vmap(kernel)(
            q, k, v, segment_ids=splash.SegmentIds(jnp.ones_like(q[:, 0, :, 0], jnp.int32), open_keys)
        )

    return by_sample(run)(q, k, v, jnp.tile(open_keys.astype(jnp.int32), (len(q), 1)))[:, :, :queries]


_KERNELS: dict[str, Callable] = {
    "plain": _plain,
    "cudnn": _cudnn,
    "splash": _splash,
    "splash_interpreted": functools.partial(_splash, interpret=True),
}


def attend(q: jax.Array, k: jax.Array, v: jax.Array, key_valid: jax.Array | None = None) -> jax.Array:
    """Attention of `q` [B, heads, queries, d] over `k`, `v` [B or 1, heads, keys, d], with `key_valid` [keys]."""
    k, v = (jnp.broadcast_to(x, (len(q), *x.shape[1:])) for x in (k, v))
    return _KERNELS[_kernel(q)](q, k, v, key_valid)


def frame_mask(allowed: np.ndarray) -> FrameMask:
    return tuple(map(tuple, allowed.tolist()))


def attend_frames(q: jax.Array, k: jax.Array, v: jax.Array, mask: FrameMask, key_valid: jax.Array | None) -> jax.Array:
    """Attention over [B, heads, frames, S, d]. `key_valid` [key frames] closes further frames at run time."""
    batch, heads, _, tokens, width = k.shape
    outputs = []
    for start, stop, row in _runs(mask):
        spans = [slice(a, b) for a, b, is_open in _runs(row) if is_open]
        queries, keys, values = (
            x.reshape(batch, heads, -1, width)
            for x in (q[:, :, start:stop], *(jnp.concatenate([x[:, :, s] for s in spans], 2) for x in (k, v)))
        )
        valid = None if key_valid is None else jnp.repeat(key_valid[np.flatnonzero(row)], tokens)
        outputs.append(attend(queries, keys, values, valid))
    return jnp.concatenate(outputs, 2).reshape(q.shape)


def _runs(values: tuple) -> list[tuple]:
    """The start, stop and value of each run of equal values."""
    runs, start = [], 0
    for value, group in itertools.groupby(values):
        stop = start + len(list(group))
        runs.append((start, stop, value))
        start = stop
    return runs
