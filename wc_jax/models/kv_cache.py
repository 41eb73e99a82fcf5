"""The KV cache: stacked as in training, or with arrays for each layer that a client writes in place."""

from collections.abc import Callable
from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp

from wc_jax.arrays import Heads
from wc_jax.models.layers import apply_rope, rope_table
from wc_jax.parallel.attention import as_attended
from wc_jax.parallel.mesh import HEADS, constrain

KeysValues = tuple[Heads, Heads]
"""Keys with RoPE applied, and values. Those of stacked layers have a layer axis in front."""

_FRAME_AXIS = -3


class Buffers(NamedTuple):
    """References to a layer's KV cache, into which it writes its new keys and values in place."""

    keys: jax.Ref
    values: jax.Ref


Past = KeysValues | Buffers | None
"""What a layer is given of earlier frames."""


@jax.custom_batching.custom_vmap
def _written(cache: Heads, new: Heads, start: jax.Array) -> Heads:
    """Returns `cache` with the frames `new` from `start` on."""
    return jax.lax.dynamic_update_slice_in_dim(cache, new, start, 2)


@_written.def_vmap
def _written_by_client(clients: int, is_mapped: list[bool], *arrays: jax.Array) -> tuple[jax.Array, bool]:
    """Writes for one client after another. The usual rule gives a scatter, into which XLA fuses nothing."""
    cache, new, start = (x if y else jax.lax.broadcast(x, [clients]) for x, y in zip(arrays, is_mapped, strict=True))
    for client in range(clients):
        cache = jax.lax.dynamic_update_slice(cache, new[client, None], (client, 0, 0, start[client], 0, 0))
    return cache, True


def attended(own: KeysValues, past: Past, start: jax.Array | int) -> KeysValues:
    """Returns a layer's `own` keys and values followed by those of `past`, or else written into it from `start` on."""
    if isinstance(past, Buffers):
        for buffer, new in zip(past, own, strict=True):
            buffer[...] = _written(buffer[...], as_attended(new.astype(buffer.dtype)), start)
        return past.keys[...], past.values[...]
    return own if past is None else jax.tree.map(lambda *parts: jnp.concatenate(parts, 2), own, past)


class KVCache(flax.struct.PyTreeNode):
    """The stacked keys and values of a window's earlier frames, with room for more."""

    layers: tuple
    length: jax.Array  # The number of frames written. The next call's frames follow them.

    @classmethod
    def of(cls, layers: KeysValues, spare: int) -> "KVCache":
        """Returns a cache that holds `layers`, and has room for `spare` more frames."""
        padded = tuple(jnp.pad(x, [(0, 0)] * 3 + [(0, spare), (0, 0), (0, 0)]) for x in layers)
        return cls(padded, jnp.array(layers[0].shape[_FRAME_AXIS]))

    def columns(self, frames: int) -> int:
        """Returns how many frames the keys have to which a call on that many `frames` attends."""
        return frames + self.layers[0].shape[_FRAME_AXIS]

    def appended(self, new: KeysValues | None) -> tuple:
        """Returns the `layers` after a call that has given the `new` keys and values."""
        return jax.tree.map(lambda x, y: jax.lax.dynamic_update_slice_in_dim(x, y, self.length, 3), self.layers, new)

    def with_axis_moved(self, source: int, destination: int) -> "KVCache":
        """Returns the cache with an axis of its keys and values in another place."""
        return self.replace(layers=jax.tree.map(lambda x: jnp.moveaxis(x, source, destination), self.layers))

    def closed_up(self, start: jax.Array, gap: jax.Array, frames: int) -> "KVCache":
        """Drops `gap` frames from `start` on, and moves the `frames` that follow them into their place.

        RoPE depends only on differences, so turning the moved keys back is all that their new positions need.
        """
        rope = rope_table(-gap[None], (1, 1), jax.tree.leaves(self.layers)[0].shape[-1])

        def move(path: tuple, cached: jax.Array) -> jax.Array:
            moved = jax.lax.dynamic_slice_in_dim(cached, start + gap, frames, _FRAME_AXIS)
            moved = apply_rope(moved, rope) if path[-1].idx == 0 else moved
            return jax.lax.dynamic_update_slice_in_dim(cached, moved, start, _FRAME_AXIS)

        layers = jax.tree.map_with_path(move, self.layers) if frames else self.layers
        return self.replace(layers=layers, length=self.length - gap)

    def changed_if(self, wanted: jax.Array, change: Callable[["KVCache"], "KVCache"]) -> "KVCache":
        """Returns the cache after a `change` that is made only if it is `wanted`."""
        return jax.lax.cond(wanted, change, lambda cache: cache, self)

    def in_place(self) -> "KVCache":
        """Returns the cache in a form whose memory all the denoising steps of a block share."""
        return self

    def frozen(self) -> "KVCache":
        """Undoes `in_place`."""
        return self


class ClientCache(KVCache):
    """A cache with keys and values for each layer. Each call writes its own frames after those that are filled."""

    @classmethod
    def empty(cls, layers: int, like: jax.ShapeDtypeStruct) -> "ClientCache":
        """Returns a cache of zeros, whose keys and values are each `like` that."""
        zeros = constrain(jnp.zeros(like.shape, like.dtype), HEADS)
        return cls(((zeros, zeros),) * layers, jnp.array(0))

    def columns(self, frames: int) -> int:
        return self.layers[0][0].shape[_FRAME_AXIS]

    def appended(self, new: KeysValues | None) -> tuple:
        return self.frozen().layers

    def changed_if(self, wanted: jax.Array, change: Callable[[KVCache], KVCache]) -> KVCache:
        with jax.named_scope("at_most_once"):  # For the roofline. A conditional would copy the cache.
            return jax.lax.fori_loop(0, wanted.astype(int), lambda _, cache: change(cache), self)

    def in_place(self) -> KVCache:
        if isinstance(self.layers[0], Buffers):
            return self
        return self.replace(layers=tuple(Buffers(*map(jax.new_ref, pair)) for pair in self.layers))

    def frozen(self) -> KVCache:
        return self.replace(layers=tuple(tuple(constrain(x[...], HEADS) for x in pair) for pair in self.layers))
