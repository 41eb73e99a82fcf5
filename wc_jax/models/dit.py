"""The Wan2.2 diffusion transformer (DiT), with a low-rank adapter for the controls in each adaLN modulation."""

import functools
from typing import NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from wc_jax.arrays import Latents, Timesteps, Tokens
from wc_jax.models import kv_cache, prompt, stack
from wc_jax.models.config import DiTConfig
from wc_jax.models.extensions.hook import NO_HOOK, Hook
from wc_jax.models.inputs import Embeddings
from wc_jax.models.kv_cache import KeysValues, Past
from wc_jax.models.layers import XAVIER, ZEROS, Linear, Mlp, RopeTable, apply_rope, frequencies, modulate, rope_table
from wc_jax.parallel.attention import FrameMask, Length, attend, attend_frames, from_heads, to_heads
from wc_jax.parallel.mesh import TOKENS, constrain, tensor_axis, tensor_ways


class SharedInputs(NamedTuple):
    """The inputs that are the same for every layer."""

    time: Float[jax.Array, "B F 6 D"]  # The timestep's part of the modulation.
    cond: Embeddings
    rope: RopeTable
    start: jax.Array | int  # The position of the first frame in its window.
    filled: Length  # If the keys are a KV cache, the number of its frames that exist, with the new ones.


class Attention(nn.Module):
    """Multi-head attention with RMS-normalised queries and keys. Each norm spans all heads."""

    config: DiTConfig
    hook: Hook = NO_HOOK

    def setup(self) -> None:
        config = self.config
        linear = functools.partial(Linear, dtype=config.dtype, kernel_init=XAVIER)
        self.q, self.k, self.v = (linear(config.dim // tensor_ways()) for _ in range(3))
        self.o = linear(config.dim, split_over=tensor_axis())
        norm = functools.partial(nn.RMSNorm, config.eps, config.types.result, axis_name=tensor_axis())
        self.norm_q, self.norm_k = (norm() for _ in range(2))

    def keys_values(self, x: Tokens, rope: RopeTable) -> KeysValues:
        """Returns the keys and values that the tokens `x` add to the KV cache."""
        width = self.config.head_dim
        return apply_rope(to_heads(self.norm_k(self.k(x)), width), rope), to_heads(self.v(x), width)

    def self_attention(self, x: Tokens, past: Past, mask: FrameMask, shared: SharedInputs) -> tuple[Tokens, KeysValues]:
        """Attends to the frames of `x` and of `past` that `mask` allows. Also returns the keys and values of `x`."""
        config = self.config
        q = apply_rope(to_heads(self.norm_q(self.q(x)), config.head_dim), shared.rope).astype(config.types.operand)
        own = self.keys_values(x, shared.rope)
        k, v = self.hook.keys_values(kv_cache.attended(own, past, shared.start))
        return self.o(from_heads(attend_frames(q, k, v, mask, shared.filled, block=config.splash_block))), own

    def cross_attention(self, x: Tokens, text: Float[jax.Array, "#B rows D"]) -> Tokens:
        """Attends from the tokens `x` to the embedded prompt `text`."""
        config = self.config
        q = self.norm_q(self.q(x))
        if prompt.is_short(config, text) and not self.is_initializing():
            return prompt.folded(self, text).attend(q, config)
        q = to_heads(q, config.head_dim).astype(config.types.operand)
        k, v = prompt.keys_values(self, text)
        return self.o(from_heads(attend(jax.lax.collapse(q, 2, 4), k, v, block=config.splash_block).reshape(q.shape)))


def _adaln(
    module: nn.Module, config: DiTConfig, time: jax.Array, control: jax.Array | None, initial: tuple[int, ...]
) -> tuple[Float[jax.Array, "B F 1 D"], ...]:
    """Returns adaLN's shifts, scales and gates: the sum of the timestep's term, a table and the controls' adapter.

    `initial` has each one's value at the start of training from scratch.
    """

    def init(key: jax.Array) -> jax.Array:
        table = jax.random.normal(key, (len(initial), config.dim)) * config.dim**-0.5
        return table + jnp.array(initial)[:, None] if config.from_scratch else table

    rows = time + module.param("modulation", init)
    if control is not None:
        width = len(initial) * config.dim
        adapter = Mlp(config.adaln_rank, width, out_init=ZEROS, hidden_bias=False, name="control_adaln")
        rows = rows + adapter(nn.silu(control)).reshape(rows.shape)
    return jnp.unstack(rows[:, :, None], axis=3)


class DiTBlock(nn.Module):
    """One layer: self-attention, cross-attention to the prompt and a feed-forward network.

    The layer for which `injects` is true also adds the player state field's residual to its output.
    """

    config: DiTConfig
    mask: FrameMask
    hook: Hook

    @nn.compact
    def __call__(
        self, x: Tokens, injects: Bool[jax.Array, ""], past: Past, shared: SharedInputs, keys_only: bool = False
    ) -> tuple[Tokens, KeysValues]:
        config = self.config
        cond = shared.cond
        modulation = _adaln(self, config, shared.time, cond.control, initial=(0, 0, 1, 0, 0, 1))
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = modulation
        x = constrain(self.hook.before_layer(x, cond), TOKENS)
        dtype = x.dtype

        attention = Attention(config, self.hook, name="self_attn")
        normed = modulate(x, shift, scale, config.eps)
        if keys_only:
            return x, attention.keys_values(normed, shared.rope)
        attended, own = attention.self_attention(normed, past, self.mask, shared)
        x = (x + gate * attended).astype(dtype)

        if cond.text is not None:
            normed = nn.LayerNorm(config.eps, jnp.float32, use_fast_variance=False, name="norm3")(x)
            x = (x + Attention(config, name="cross_attn").cross_attention(normed, cond.text)).astype(dtype)

        hidden = config.ffn_dim // tensor_ways()
        ffn = Mlp(hidden, config.dim, config.dtype, nn.gelu, XAVIER, XAVIER, split_over=tensor_axis(), name="ffn")
        x = x + ffn_gate * ffn(modulate(x, ffn_shift, ffn_scale, config.eps))

        x = self.hook.after_layer(x, cond, injects)
        if cond.field_residual is not None:
            x = jnp.where(injects, x + cond.field_residual, x)
        return x.astype(dtype), own


class OutputHead(nn.Module):
    """The last adaLN, and the projection of each token to a patch of flow."""

    config: DiTConfig
    features: int

    @nn.compact
    def __call__(self, x: Tokens, time: jax.Array, control: jax.Array | None) -> jax.Array:
        shift, scale = _adaln(self, self.config, time[:, :, None], control, initial=(0, 0))
        return nn.Dense(self.features, kernel_init=ZEROS, name="head")(modulate(x, shift, scale, self.config.eps))


class DiT(nn.Module):
    """The diffusion transformer. It predicts the flow, which is noise minus clean latents.

    `hook` must be `hook_for` of the config, as the weights mean nothing without their extensions.
    """

    config: DiTConfig
    hook: Hook

    @nn.compact
    def __call__(
        self,
        latents: Latents,
        timestep: Timesteps,
        cond: Embeddings,
        mask: FrameMask,
        *,
        start: jax.Array | int = 0,
        past: tuple | None = None,
        filled: Length = None,
        keys_only: bool = False,
    ) -> tuple[Latents, KeysValues | None]:
        """Returns the flow of the noisy `latents`, and the keys and values that `stack.run_layers` gives.

        Args:
            cond: The embedded conditions of these frames.
            mask: Which frames each frame attends to, in the order of `kv_cache.attended`.
            start: The position of the first frame in its window, for RoPE.
            past: The keys and values of earlier frames, for every layer.
            filled: If `past` is a KV cache, how many of the mask's first columns exist.
            keys_only: Lets the last layer stop at its keys and values. The flow is then not to be used.
        """
        chex.assert_rank(latents, 5)
        chex.assert_shape(timestep, latents.shape[:2])
        config = self.config
        batch, frames, height, width, channels = latents.shape
        patch = config.patch
        grid = height // patch, width // patch

        sigma = timestep[..., None, None, None] / 1000
        x = self.hook.latents(latents, sigma, cond)
        x = x.reshape(batch, frames, grid[0], patch, grid[1], patch, channels).swapaxes(3, 4)
        x = x.reshape(batch, frames, grid[0] * grid[1], -1)
        x = Linear(config.dim, dtype=config.dtype, kernel_init=XAVIER, name="patch_embedding")(x).astype(jnp.float32)
        if cond.signal is not None:
            x = x + cond.signal[:, :, None]
        if cond.ray is not None:
            x = x + cond.ray

        phase = timestep[..., None] * frequencies(config.freq_dim // 2)
        init = nn.initializers.normal(0.02)
        embed_time = Mlp(config.dim, config.dim, hidden_init=init, out_init=init, name="time_embedding")
        time = embed_time(jnp.concatenate([jnp.cos(phase), jnp.sin(phase)], -1))
        modulation = nn.Dense(6 * config.dim, kernel_init=XAVIER, name="time_projection")(nn.silu(time))

        positions = start + jnp.arange(frames)
        rope = self.hook.rope(rope_table(positions, grid, config.head_dim), positions, grid, batch)
        shared = SharedInputs(modulation.reshape(batch, frames, 6, config.dim), cond, rope, start, filled)
        block = DiTBlock(config, mask, self.hook, parent=None)
        x, keys_values = stack.run_layers(self, block, x, past, shared, keys_only=keys_only)

        head = OutputHead(config, patch * patch * self.hook.output_channels(channels), name="head")
        flow = head(constrain(x, TOKENS), time, cond.control).reshape(batch, frames, *grid, patch, patch, -1)
        flow = flow.swapaxes(3, 4).reshape(batch, frames, height, width, -1)
        return self.hook.flow(flow, latents, sigma, cond), keys_values
