"""The generator: one set of weights, bound to a window's conditions, in three attention modes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.game import BLOCK
from wc_jax.models.conditioner import Conditioner, Conditions, Embedded
from wc_jax.models.config import GeneratorConfig
from wc_jax.models.frozen import gathered
from wc_jax.models.layers import Params
from wc_jax.models.transformer import KeysValues, Transformer
from wc_jax.parallel.attention import frame_mask, using


class KVCache(flax.struct.PyTreeNode):
    layers: KeysValues  # [layers, B, heads, capacity, S, d]
    length: jax.Array  # Frames written. The next call's frames follow them.


def block_index(frames: int) -> np.ndarray:
    """The block of each of a window's frames: frame 0 alone, then fours."""
    return (np.arange(frames) + BLOCK - 1) // BLOCK


def init_params(config: GeneratorConfig, weapons: int, key: jax.Array, latents: jax.Array, given: Conditions) -> Params:
    """One tree with the conditioner's modules and the transformer's side by side."""
    embedded, conditioner = Conditioner(config, weapons).init_with_output(key, given)
    frames = latents.shape[1]
    mask = frame_mask(np.ones((frames, frames), bool))
    with using("plain"):  # One sample is traced for its shapes, and a fused kernel would need one for each device.
        transformer = Transformer(config).init(key, latents, jnp.zeros(latents.shape[:2]), embedded, mask)
    return {**conditioner.get("params", {}), **transformer["params"]}


@dataclasses.dataclass(frozen=True)
class Generator:
    """Maps noisy latents [B, F, H, W, C] and timesteps [B, F] to the flow, noise minus clean."""

    config: GeneratorConfig
    params: Params
    embedded: Embedded
    field_on_context: bool = True  # Under teacher forcing. The released model was trained without.

    @classmethod
    def bind(
        cls, config: GeneratorConfig, weapons: int, params: Params, given: Conditions, field_on_context: bool = True
    ) -> "Generator":
        # The layers gather their own weights, one layer at a time.
        params = params | gathered({name: x for name, x in params.items() if name != "blocks"}, config.dtype)
        embedded: Any = Conditioner(config, weapons).apply({"params": params}, given)
        return cls(config, params, embedded, field_on_context)

    def _run(
        self,
        x: jax.Array,
        t: jax.Array,
        allowed: np.ndarray,
        start: jax.Array | int = 0,
        past: KeysValues | None = None,
        key_valid: jax.Array | None = None,
        keys_only: bool = False,
    ) -> tuple[jax.Array, KeysValues]:
        given = self.embedded.frames(start, x.shape[1])
        apply: Callable = Transformer(self.config).apply
        return apply({"params": self.params}, x, t, given, frame_mask(allowed), start, past, key_valid, keys_only)

    def bidirectional(self, x: jax.Array, t: jax.Array) -> jax.Array:
        return self._run(x, t, np.ones((x.shape[1],) * 2, bool))[0]

    def teacher_forced(self, context: jax.Array, context_t: jax.Array, x: jax.Array, t: jax.Array) -> jax.Array:
        """Each block of `x` sees itself and the earlier blocks of `context`. `x` may be just the window's end."""
        blocks = block_index(context.shape[1])
        own, earlier = blocks[-x.shape[1] :], blocks[blocks < blocks[-1]]  # Nothing reads the last context block.
        delta = self.embedded.delta if self.field_on_context else None
        writer = dataclasses.replace(self, embedded=self.embedded.replace(signal=None, delta=delta))
        past = writer._run(context[:, : len(earlier)], context_t[:, : len(earlier)], earlier <= earlier[:, None])[1]
        allowed = np.concatenate([earlier < own[:, None], own == own[:, None]], 1)
        return self._run(x, t, allowed, len(blocks) - len(own), past)[0]

    def prefill(self, x: jax.Array, t: jax.Array, spare: int = 0) -> KVCache:
        """The cache of the window's first frames, from one block-causal pass, with room for `spare` more."""
        blocks = block_index(x.shape[1])
        layers = self._run(x, t, blocks <= blocks[:, None], keys_only=True)[1]
        padding = [(0, spare * (axis == 3)) for axis in range(6)]
        return KVCache(jax.tree.map(lambda y: jnp.pad(y, padding), layers), jnp.array(x.shape[1]))

    def _after(self, cache: KVCache, x: jax.Array, t: jax.Array, keys_only: bool) -> tuple[jax.Array, KeysValues]:
        frames = x.shape[1]
        valid = jnp.concatenate([jnp.arange(cache.layers[0].shape[3]) < cache.length, jnp.ones(frames, bool)])
        return self._run(x, t, np.ones((frames, len(valid)), bool), cache.length, cache.layers, valid, keys_only)

    def cached(self, cache: KVCache, x: jax.Array, t: jax.Array) -> jax.Array:
        """The flow of the block that follows the cached frames."""
        return self._after(cache, x, t, keys_only=False)[0]

    def write(self, cache: KVCache, x: jax.Array, t: jax.Array) -> KVCache:
        """Appends a block to the cache."""
        own = self._after(cache, x, t, keys_only=True)[1]
        layers = jax.tree.map(
            lambda a, b: jax.lax.dynamic_update_slice_in_dim(a, b, cache.length, 3), cache.layers, own
        )
        return KVCache(layers, cache.length + x.shape[1])
