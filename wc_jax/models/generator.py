"""The generator: one set of weights, bound to a batch's conditions, in three attention modes."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.arrays import Latents, Params, Timesteps
from wc_jax.models.conditioning import Conditioner
from wc_jax.models.dit import DiT
from wc_jax.models.extensions.config import GeneratorConfig
from wc_jax.models.extensions.select import hook_for
from wc_jax.models.gathering import gathered
from wc_jax.models.inputs import Conditions, Embeddings
from wc_jax.models.kv_cache import ClientCache, KeysValues, KVCache
from wc_jax.models.stack import Unstacked
from wc_jax.parallel.attention import frame_mask, using
from wc_jax.parallel.mesh import tensor_ways


def block_index(frames: int, block: int) -> np.ndarray:
    """Returns the block of each of a window's frames, for blocks of `block` frames. Frame 0 is a block by itself."""
    return (np.arange(frames) + block - 1) // block


def init_params(
    config: GeneratorConfig, weapons: int, key: jax.Array, latents: Latents, conditions: Conditions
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

    Its methods take noisy latents `x` and their timesteps `t`, or one for all frames.
    The flow that they predict is noise minus clean latents.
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
        shared = {name: x for name, x in params.items() if name != "blocks"}
        params = params | gathered(shared, config.dtype)
        embed: Callable = Conditioner(config, weapons, hook_for(config)).apply
        return cls(config, params, embed({"params": params}, conditions), field_on_context)

    def _run(
        self, x: Latents, t: Timesteps, allowed: np.ndarray, *, start: jax.Array | int = 0, **options: object
    ) -> tuple[Latents, KeysValues]:
        cond = self.embeddings.frames(start, x.shape[1])
        apply: Callable = DiT(self.config, hook_for(self.config)).apply
        t = jnp.broadcast_to(t, x.shape[:2])
        return apply({"params": self.params}, x, t, cond, frame_mask(allowed), start=start, **options)

    def bidirectional(self, x: Latents, t: Timesteps) -> Latents:
        """Returns the flow of a whole window, in which every frame attends to every other."""
        return self._run(x, t, np.ones((x.shape[1],) * 2, bool))[0]

    def teacher_forced(self, context: Latents, context_t: Timesteps, x: Latents, t: Timesteps) -> Latents:
        """Returns the flow of `x`, each block of which attends to itself and to the earlier blocks of `context`.

        `context` covers the whole window, and `x` may cover just its last blocks.
        """
        blocks = block_index(context.shape[1], self.config.frames_per_block)
        own = blocks[-x.shape[1] :]
        earlier = blocks[blocks < blocks[-1]]  # Nothing reads the last context block.
        residual = self.embeddings.field_residual if self.field_on_context else None
        writer = dataclasses.replace(self, embeddings=self.embeddings.replace(signal=None, field_residual=residual))
        context_t = jnp.broadcast_to(context_t, context.shape[:2])
        _, past = writer._run(context[:, : len(earlier)], context_t[:, : len(earlier)], earlier <= earlier[:, None])
        allowed = np.concatenate([own == own[:, None], earlier < own[:, None]], 1)
        return self._run(x, t, allowed, start=len(blocks) - len(own), past=past)[0]

    def prefill(self, x: Latents, t: Timesteps, *, spare: int = 0) -> KVCache:
        """Returns the KV cache of a window's first frames, from one block-causal pass, with room for `spare` more."""
        config = self.config
        batch, frames, *grid, _ = x.shape
        blocks = block_index(frames, config.frames_per_block)
        allowed = blocks <= blocks[:, None]
        if not isinstance(self.params["blocks"], Unstacked):
            return KVCache.of(self._run(x, t, allowed, keys_only=True)[1], spare)
        room = spare + config.frames_per_block  # Each denoising step writes the block's keys and values there.
        shape = batch, config.heads // tensor_ways(), frames + room, math.prod(grid) // config.patch**2, config.head_dim
        cache = ClientCache.empty(config.layers, jax.ShapeDtypeStruct(shape, config.types.operand)).in_place()
        self._run(x, t, np.pad(allowed, ((0, 0), (0, room))), past=cache.layers, filled=frames)
        # Without the barrier, a step could write before the prefill has read, and so would need a copy.
        return jax.lax.optimization_barrier(cache.frozen().replace(length=jnp.array(frames)))

    def _after(self, cache: KVCache, x: Latents, t: Timesteps, *, keys_only: bool) -> tuple[Latents, KeysValues]:
        frames = x.shape[1]
        allowed = np.ones((frames, cache.columns(frames)), bool)
        filled = cache.length + frames
        return self._run(x, t, allowed, start=cache.length, past=cache.layers, filled=filled, keys_only=keys_only)

    def cached(self, cache: KVCache, x: Latents, t: Timesteps) -> Latents:
        """Returns the flow of the block that follows the cached frames."""
        return self._after(cache.in_place(), x, t, keys_only=False)[0]

    def write(self, cache: KVCache, x: Latents, t: Timesteps) -> KVCache:
        """Returns the KV cache with the keys and values of the block `x` appended."""
        cache = cache.in_place()
        _, own = self._after(cache, x, t, keys_only=True)
        return cache.replace(layers=cache.appended(own), length=cache.length + x.shape[1])
