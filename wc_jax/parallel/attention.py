"""Attention between frames. All tokens of a frame have the same permissions."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

FrameMask = tuple[tuple[bool, ...], ...]
"""Which key frames each query frame sees. Static, so closed blocks are never computed."""


def frame_mask(allowed: np.ndarray) -> FrameMask:
    return tuple(map(tuple, allowed.tolist()))


def attend(q: jax.Array, k: jax.Array, v: jax.Array, key_valid: jax.Array | None = None) -> jax.Array:
    """Softmax attention of `q` [B, heads, queries, d] over `k` and `v` [B, heads, keys, d]; `key_valid` is [keys]."""
    logits = jnp.einsum("bhqd,bhkd->bhqk", q * q.shape[-1] ** -0.5, k, preferred_element_type=jnp.float32)
    if key_valid is not None:
        logits = jnp.where(key_valid, logits, -1e30)
    return jnp.einsum("bhqk,bhkd->bhqd", jax.nn.softmax(logits).astype(v.dtype), v)


def attend_frames(q: jax.Array, k: jax.Array, v: jax.Array, mask: FrameMask, key_valid: jax.Array | None) -> jax.Array:
    """Attention over [B, heads, frames, S, d]. `key_valid` [key frames] closes further frames at run time."""
    batch, heads, _, tokens, width = q.shape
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
