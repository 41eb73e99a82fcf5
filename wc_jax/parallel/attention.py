"""Attention between frames, and the choice of its kernel. All tokens of a frame see the same key frames.

Consecutive query frames with the same mask attend to just the key frames that they see. So no kernel is given an
attention mask, and none computes a masked block.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import Primitive

from wc_jax.arrays import Heads, Tokens
from wc_jax.parallel import devices, products, splash
from wc_jax.parallel.mesh import HEADS, TOKENS, constrain, per_device
from wc_jax.parallel.products import mixed_product

FrameMask = tuple[tuple[bool, ...], ...]
"""Which key frames each query frame sees."""

Kernel = Literal["plain", "mixed", "cudnn", "splash", "splash_interpreted"]

Length = jax.Array | int | None
"""How many of the first keys may be attended to. With None, all may."""

_chosen = jax.make_user_context(None)  # It is part of the key under which JAX caches a trace.


@contextlib.contextmanager
def using(kernel: Kernel) -> Iterator[None]:
    """Overrides the platform's kernel in the functions that are traced in this context, to compare kernels."""
    with _chosen(kernel):
        yield


def _kernel(q: jax.Array) -> Kernel:
    if products.types(q.dtype).is_mixed:
        return _chosen.value or "mixed"
    platform = devices.platform()
    width = q.shape[-1]
    suits_cudnn = q.dtype == jnp.bfloat16 and width % 8 == 0 and width <= 128
    if platform == "gpu" and suits_cudnn and devices.has_tensor_cores("bfloat16"):
        return _chosen.value or "cudnn"
    return _chosen.value or ("splash" if platform == "tpu" and width % splash.LANES == 0 else "plain")


def save_attention_policy(primitive: Primitive, *_: object, **parameters: object) -> bool:
    """Returns whether remat should save a result. Under this policy no fused attention kernel runs forward twice."""
    return primitive.name.startswith("dot_product_attention_fwd") or parameters.get("name") == splash.RESIDUALS


def _masked(logits: jax.Array, length: Length) -> jax.Array:
    return logits if length is None else jnp.where(jnp.arange(logits.shape[-1]) < length, logits, -1e30)


def _plain(q: jax.Array, k: jax.Array, v: jax.Array, length: Length) -> jax.Array:
    logits = jnp.einsum("bhqd,bhkd->bhqk", q * q.shape[-1] ** -0.5, k, preferred_element_type=jnp.float32)
    return jnp.einsum("bhqk,bhkd->bhqd", jax.nn.softmax(_masked(logits, length)).astype(v.dtype), v)


@jax.custom_vjp
def _mixed(q: jax.Array, k: jax.Array, v: jax.Array, length: Length) -> jax.Array:
    """Attends with a CPU's bfloat16 products. The softmax's sum divides the output, not the many weights.

    It is chosen for queries in bfloat16, and takes keys and values in either type.
    """
    return _mixed_forward(q, k, v, length)[0]


def _mixed_forward(q: jax.Array, k: jax.Array, v: jax.Array, length: Length) -> tuple[jax.Array, tuple]:
    logits = _masked(mixed_product(q, k, transpose_b=True), length)
    weights = jnp.exp((logits - logits.max(-1, keepdims=True)) * q.shape[-1] ** -0.5).astype(jnp.bfloat16)
    with_ones = jnp.concatenate([v, jnp.ones_like(v[..., :1])], -1)  # The product then sums the weights too.
    weighted, total = jnp.split(mixed_product(weights, with_ones), [v.shape[-1]], -1)
    output = weighted / total
    return output.astype(v.dtype), (q, k, v, weights, total, output)


def _mixed_backward(saved: tuple, cotangent: jax.Array) -> tuple:
    q, k, v, weights, total, output = saved
    by_sum = cotangent / total
    by_weights = mixed_product(by_sum, v, transpose_b=True) - (by_sum * output).sum(-1, keepdims=True)
    by_logits = weights * by_weights
    by_q = mixed_product(by_logits, k) * q.shape[-1] ** -0.5
    by_k = mixed_product(by_logits, q, transpose_a=True) * q.shape[-1] ** -0.5
    by_v = mixed_product(weights, by_sum, transpose_a=True)
    return by_q.astype(q.dtype), by_k.astype(k.dtype), by_v.astype(v.dtype), None


_mixed.defvjp(_mixed_forward, _mixed_backward)


def _mapped_together(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Returns the same values, each made to depend on all, so that `vmap` maps all or none. XLA folds this away.

    Before JAX 0.11, cuDNN's rule for `vmap` fails if clients share some operand, such as the prompt or a length.
    """
    zero = 0 * sum((x[(0,) * x.ndim] > 0).astype(jnp.int32) for x in arrays.values())
    return {name: jnp.where(zero == 0, x, 0) for name, x in arrays.items()}


def _cudnn(q: jax.Array, k: jax.Array, v: jax.Array, length: Length) -> jax.Array:
    def run(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        operands = {"query": q.swapaxes(1, 2), "key": k.swapaxes(1, 2), "value": v.swapaxes(1, 2)}
        if length is not None:
            operands["query_seq_lengths"] = jnp.full(len(q), q.shape[2], jnp.int32)
            operands["key_value_seq_lengths"] = jnp.full(len(q), length, jnp.int32)
        attention: Callable = jax.nn.dot_product_attention
        return attention(**_mapped_together(operands), implementation="cudnn").swapaxes(1, 2)

    with jax.named_scope(f"keys_{length if isinstance(length, int) else k.shape[2]}"):  # For the roofline.
        # cuDNN can partition itself, but only through a callback whose address defeats the compilation cache.
        return per_device(run, HEADS)(q, k, v)


def attend(q: jax.Array, k: jax.Array, v: jax.Array, length: Length = None, *, block: int = splash.BLOCK) -> jax.Array:
    """Returns the attention of `q` [B, heads, queries, d] over `length` of `k` and `v` [B or 1, heads, n, d].

    `block` is the most queries or keys that splash takes at a time.
    """
    k, v = (jnp.broadcast_to(x, (len(q), *x.shape[1:])) for x in (k, v))
    kernel = _kernel(q)
    if kernel == "cudnn":
        return _cudnn(q, k, v, length)
    if isinstance(length, int):  # Only cuDNN skips the other keys without a copy.
        k, v, length = k[:, :, :length], v[:, :, :length], None
    if kernel.startswith("splash"):
        return splash.attend(q, k, v, length, limit=block, interpret=kernel == "splash_interpreted")
    return (_mixed if kernel == "mixed" else _plain)(q, k, v, length)


def split_heads(x: jax.Array, head_dim: int) -> jax.Array:
    """Turns [B, ..., D] into [B, heads, ..., d]."""
    return jnp.moveaxis(x.reshape(*x.shape[:-1], -1, head_dim), -2, 1)


def to_heads(x: Tokens, head_dim: int) -> Heads:
    """Splits tokens into heads. Under sequence parallelism a device has some tokens before, and some heads after."""
    return constrain(split_heads(constrain(x, TOKENS), head_dim), HEADS)


def from_heads(heads: Heads) -> Tokens:
    """Undoes `to_heads`."""
    return jax.lax.collapse(constrain(jnp.moveaxis(constrain(heads, HEADS), 1, -2), TOKENS), -2)


def as_attended(x: jax.Array) -> jax.Array:
    """Lays keys or values [B, heads, F, S, d] out in memory as the kernel reads them.

    Where no attention follows, XLA would choose another layout, and transpose a whole KV cache to match it.
    """
    if _kernel(x) != "cudnn":
        return x
    return per_device(lambda own: with_layout_constraint(own, Layout((0, 2, 3, 1, 4))), HEADS)(x)


def frame_mask(allowed: np.ndarray) -> FrameMask:
    """Returns the boolean array `allowed` [query frames, key frames] as tuples, which can be a static argument."""
    return tuple(map(tuple, allowed.tolist()))


def attend_frames(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: FrameMask, length: Length = None, *, block: int = splash.BLOCK
) -> jax.Array:
    """Returns the attention of `q` over `k` and `v`, all [B, heads, frames, S, d], under the static `mask`.

    With a `length` the keys are a KV cache, of which that many frames are filled. Each row of the mask must then allow
    some first frames of it, and the kernel reads them where they are.
    """
    tokens = k.shape[3]
    outputs = []
    for start, stop, row in _runs(mask):
        spans = [slice(a, b) for a, b, is_open in _runs(row) if is_open]
        if length is None:
            seen = None
            keys, values = (jnp.concatenate([x[:, :, span] for span in spans], 2) for x in (k, v))
        else:
            seen = tokens * (length if all(row) else spans[0].stop)
            keys, values = k, v
        queries, keys, values = (jax.lax.collapse(x, 2, 4) for x in (q[:, :, start:stop], keys, values))
        outputs.append(attend(queries, keys, values, seen, block=block))
    return jnp.concatenate(outputs, 2).reshape(q.shape)


def _runs(values: tuple) -> list[tuple]:
    """Returns the start, stop and value of each run of equal values."""
    runs = []
    start = 0
    for value, group in itertools.groupby(values):
        stop = start + len(list(group))
        runs.append((start, stop, value))
        start = stop
    return runs
