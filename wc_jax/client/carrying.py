"""A KV cache that is carried from block to block, and written anew only once in `sampling.prefill_every` blocks.

A prefill is half of a block's work. In between, a client drops its oldest recent block from the cache, and adds its
last one. The keys that stay were computed beside the memory and the rays' anchor of that prefill, so those stay too.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float

from wc_jax.arrays import Array
from wc_jax.client import denoising
from wc_jax.client.window import Memory, Shown, SlidingWindow
from wc_jax.models.generator import Generator
from wc_jax.models.kv_cache import KVCache


class Prefill(NamedTuple):
    """The work on a block's context. Every version of the block shares it, and the next block may carry it on."""

    cache: KVCache
    anchor: Float[jax.Array, "B 4 4"]  # The camera to which the cached frames' rays are relative.
    memory: Memory | None = None  # The memory that is in the cache, if that is carried.
    kept: Array = None  # How many of the client's blocks it has taken in, if it is carried.

    @classmethod
    def blank(cls, like: Callable[[], "Prefill"]) -> "Prefill":
        """Returns a placeholder of the shapes that `like` gives, which no block can carry on."""
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(like))
        return zeros._replace(kept=jnp.array(-2))

    def at_rest(self) -> "Prefill":
        """Returns it with keys and values as [B, F, S, heads, d], in which form it passes from program to program.

        That is the order in which a GPU's attention reads them, so neither program transposes them there.
        """
        return self._replace(cache=self.cache.with_axis_moved(-4, -2))

    def in_use(self) -> "Prefill":
        """Undoes `at_rest`."""
        return self._replace(cache=self.cache.with_axis_moved(-2, -4))

    def is_stale(self, kept: Array) -> jax.Array:
        """Returns whether a client that has `kept` so many blocks must prefill, as at first and after a respawn."""
        return (kept != self.kept) & (kept != self.kept + 1)


def anew(bind: Callable[..., Generator], shown: Shown) -> tuple[Generator, Prefill]:
    """Returns the generator of whole windows, and their prefill."""
    anchor = shown.window.frames.cameras[:, shown.anchor]
    generator = bind(shown.window, denoising.context_of(shown), anchor=anchor)
    return generator, Prefill(denoising.prefill(generator, shown), anchor)


def carried_on(
    bind: Callable[..., Generator], rule: SlidingWindow, shown: Shown, earlier: Prefill, kept: Array, is_due: jax.Array
) -> Prefill:
    """Returns the prefill for `shown`, which follows `kept` blocks. It is a new one if that `is_due`.

    An idle view has kept no block since the `earlier` prefill, which then serves as it is.
    """
    block = rule.model.block
    context = denoising.context_of(shown)
    last = shown.position - block

    def add_last_block(cache: KVCache) -> KVCache:
        cache = cache.closed_up(jnp.maximum(shown.position - rule.room, 0), cache.length - last, rule.room - block)
        generator = bind(shown.window, context, anchor=earlier.anchor, only=last)
        return generator.write(
            cache, *(jax.lax.dynamic_slice_in_dim(x, last, block, 1) for x in (context, shown.timesteps))
        )

    with jax.named_scope("between_prefills"):  # For the roofline.
        cache = earlier.cache.changed_if(~is_due & (kept != earlier.kept), add_last_block)
    with jax.named_scope("due_prefill"):
        cache = cache.changed_if(is_due, lambda _: anew(bind, shown)[1].cache)
    anchor = jnp.where(is_due, shown.window.frames.cameras[:, shown.anchor], earlier.anchor)
    return earlier._replace(cache=cache, anchor=anchor, kept=kept)
