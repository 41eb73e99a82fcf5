"""The generator: one set of weights, bound to a batch's conditions, in three attention modes."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.models.conditioning import Conditioner
from wc_jax.models.dit import Buffers, DiT
from wc_jax.models.extensions.config import GeneratorConfig
from wc_jax.models.extensions.select import hook_for
from wc_jax.models.gathering import gathered
from wc_jax.models.inputs import Conditions, Embeddings
from wc_jax.models.layers import Params
from wc_jax.parallel.attention import frame_mask, using
from wc_jax.parallel.mesh import HEADS, constrain, tensor_ways

_FRAME_AXIS = 3  # The axis of frames in a KV cache.


class KVCache(flax.struct.PyTreeNode):
    """The keys and values of a window's earlier frames, with room for more."""

    layers: Any  # Keys and values [layers, B, heads, capacity, S, d], or a pair for each of a client's layers.
    length: jax.Array  # The number of frames written. The next call's frames follow them.


def block_index(frames: int, block: int) -> np.ndarray:
    """Returns the block of each of a window's frames, for blocks of `block` frames. Frame 0 is a block by itself."""
    return (np.arange(frames) + block - 1) // block


def init_params(
    config: GeneratorConfig, weapons: int, key: jax.Array, latents: jax.Array, conditions: Conditions
) -> Params:
    """Returns fresh weights, as one tree with the conditioner's modules and the DiT's side by side."""
    hook = hook_for(config)
    embeddings, conditioner = Conditioner(config, weapons, hook).init_with_output(key, conditions)
    frames = latents.shape[1]
    mask = frame_mask(np.ones((frames, frames), bool))
    with using("plain"):  # One sample is traced for its shapes, and a fused kernel would need one for each device.
        dit = DiT(config, hook).init(key, latents, jnp.zeros(latents.shape[:2]), embeddings, mask)
    return {**conditioner.get("params", {}), **dit["params"]}


@dataclasses.dataclass(frozen=True)
class Generator:
    """The DiT with its weights and a batch's embedded conditions.

    Its methods take noisy latents `x` [B, F, H, W, C] and timesteps `t` [B, F]. The flow that they predict is noise
    minus clean latents.
    """

    config: GeneratorConfig
    params: Params
    embeddings: Embeddings
    field_on_context: bool = True  # Whether teacher forcing's context has the field. The released model's did not.

    @classmethod
    def bind(
        cls,
        config: GeneratorConfig,
        weapons: int,
        params: Params,
        conditions: Conditions,
        *,
        field_on_context: bool = True,
    ) -> "Generator":
        """Returns a generator with `conditions` embedded once, for any number of passes."""
        # The layers gather their own weights, one layer at a time.
        shared = {name: x for name, x in params.items() if name not in ("blocks", "layers")}
        params = params | gathered(shared, config.dtype)
        embeddings: Any = Conditioner(config, weapons, hook_for(config)).apply({"params": params}, conditions)
        return cls(config, params, embeddings, field_on_context)

    @property
    def frames_per_block(self) -> int:
        """The number of latent frames in a block."""
        return self.config.frames_per_block

    def _run(
        self, x: jax.Array, t: jax.Array, allowed: np.ndarray, *, start: jax.Array | int = 0, **options: Any
    ) -> tuple[jax.Array, Any]:
        cond = self.embeddings.frames(start, x.shape[1])
        apply: Callable = DiT(self.config, hook_for(self.config)).apply
        return apply({"params": self.params}, x, t, cond, frame_mask(allowed), start=start, **options)

    def bidirectional(self, x: jax.Array, t: jax.Array) -> jax.Array:
        """Returns the flow of a whole window, in which every frame attends to every other."""
        return self._run(x, t, np.ones((x.shape[1],) * 2, bool))[0]

    def teacher_forced(self, context: jax.Array, context_t: jax.Array, x: jax.Array, t: jax.Array) -> jax.Array:
        """Returns the flow of `x`, each block of which attends to itself and to the earlier blocks of `context`.

        `context` covers the whole window, and `x` may cover just its last blocks.
        """
        blocks = block_index(context.shape[1], self.frames_per_block)
        own = blocks[-x.shape[1] :]
        earlier = blocks[blocks < blocks[-1]]  # Nothing reads the last context block.
        residual = self.embeddings.field_residual if self.field_on_context else None
        writer = dataclasses.replace(self, embeddings=self.embeddings.replace(signal=None, field_residual=residual))
        _, past = writer._run(context[:, : len(earlier)], context_t[:, : len(earlier)], earlier <= earlier[:, None])
        allowed = np.concatenate([own == own[:, None], earlier < own[:, None]], 1)
        return self._run(x, t, allowed, start=len(blocks) - len(own), past=past)[0]

    def prefill(self, x: jax.Array, t: jax.Array, *, spare: int = 0) -> KVCache:
        """Returns the KV cache of a window's first frames, from one block-causal pass, with room for `spare` more."""
        blocks = block_index(x.shape[1], self.frames_per_block)
        if "layers" in self.params:
            config = self.config
            batch, frames, *grid, _ = x.shape
            room = spare + self.frames_per_block  # Each denoising step writes the block's keys and values there.
            tokens = math.prod(grid) // config.patch**2
            shape = batch, config.heads // tensor_ways(), frames + room, tokens, config.head_dim
            empty = constrain(jnp.zeros(shape, config.types.operand), HEADS)
            cache = self.in_place(KVCache(((empty, empty),) * config.layers, jnp.array(frames)))
            self._run(x, t, np.pad(blocks <= blocks[:, None], ((0, 0), (0, room))), past=cache.layers, filled=frames)
            # Without the barrier, a step could write before the prefill has read, and so would need a copy.
            return jax.lax.optimization_barrier(self.frozen(cache))
        _, layers = self._run(x, t, blocks <= blocks[:, None], keys_only=True)
        padding = [(0, spare if axis == _FRAME_AXIS else 0) for axis in range(layers[0].ndim)]
        return KVCache(jax.tree.map(lambda y: jnp.pad(y, padding), layers), jnp.array(x.shape[1]))

    def in_place(self, cache: KVCache) -> KVCache:
        """Returns a client's cache as `Buffers`, so that all the denoising steps of a block use the same memory."""
        if "layers" not in self.params or isinstance(cache.layers[0], Buffers):
            return cache
        return cache.replace(layers=tuple(Buffers(*map(jax.new_ref, pair)) for pair in cache.layers))

    def frozen(self, cache: KVCache) -> KVCache:
        """Returns the arrays that the `Buffers` of `in_place` hold."""
        if "layers" not in self.params:
            return cache
        return cache.replace(layers=tuple(tuple(constrain(x[...], HEADS) for x in pair) for pair in cache.layers))

    def _after(self, cache: KVCache, x: jax.Array, t: jax.Array, *, keys_only: bool) -> tuple[jax.Array, Any]:
        frames = x.shape[1]
        capacity = jax.tree.leaves(cache.layers)[0].shape[-3]
        allowed = np.ones((frames, capacity if "layers" in self.params else frames + capacity), bool)
        options = {"past": cache.layers, "filled": cache.length + frames, "keys_only": keys_only}
        return self._run(x, t, allowed, start=cache.length, **options)

    def cached(self, cache: KVCache, x: jax.Array, t: jax.Array) -> jax.Array:
        """Returns the flow of the block that follows the cached frames."""
        return self._after(self.in_place(cache), x, t, keys_only=False)[0]

    def write(self, cache: KVCache, x: jax.Array, t: jax.Array) -> KVCache:
        """Returns the KV cache with the keys and values of the block `x` appended."""

        def append(cached: jax.Array, new: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_slice_in_dim(cached, new, cache.length, _FRAME_AXIS)

        cache = self.in_place(cache)
        _, own = self._after(cache, x, t, keys_only=True)
        layers = self.frozen(cache).layers if own is None else jax.tree.map(append, cache.layers, own)
        return KVCache(layers, cache.length + x.shape[1])
