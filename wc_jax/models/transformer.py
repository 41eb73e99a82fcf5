"""The Wan2.2 diffusion transformer, with a low-rank control adapter in each layer."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from wc_jax.models.conditioner import Embedded
from wc_jax.models.config import GeneratorConfig
from wc_jax.models.layers import XAVIER, ZEROS, Mlp, Params, apply_rotary, frequencies, modulate, rotary_table
from wc_jax.parallel.attention import FrameMask, attend, attend_frames
from wc_jax.parallel.mesh import split_batch

KeysValues = tuple[jax.Array, jax.Array]
"""Rotated keys, and values: [B, heads, F, S, d] in a layer, with a leading layer axis outside."""

Rotary = tuple[jax.Array, jax.Array]


class Attention(nn.Module):
    config: GeneratorConfig

    def setup(self) -> None:
        c = self.config
        self.q, self.k, self.v, self.o = (nn.Dense(c.dim, dtype=c.dtype, kernel_init=XAVIER) for _ in range(4))
        self.norm_q, self.norm_k = (nn.RMSNorm(c.eps, c.dtype) for _ in range(2))  # Over all heads together.

    def _project(self, x: jax.Array, source: jax.Array) -> list[jax.Array]:
        projected = self.norm_q(self.q(x)), self.norm_k(self.k(source)), self.v(source)
        return [jnp.moveaxis(y.reshape(*y.shape[:-1], self.config.heads, -1), -2, 1) for y in projected]

    def _merge(self, heads: jax.Array) -> jax.Array:
        return self.o(jax.lax.collapse(jnp.moveaxis(heads, 1, -2), -2))

    def to_frames(
        self, x: jax.Array, rotary: Rotary, past: KeysValues | None, mask: FrameMask, key_valid: jax.Array | None
    ) -> tuple[jax.Array, KeysValues]:
        q, k, v = self._project(x, x)
        q, k = apply_rotary(q, rotary), apply_rotary(k, rotary)
        keys, values = (k, v) if past is None else (jnp.concatenate([past[0], k], 2), jnp.concatenate([past[1], v], 2))
        return self._merge(attend_frames(q, keys, values, mask, key_valid)), (k, v)

    def to_text(self, x: jax.Array, text: jax.Array) -> jax.Array:
        return self._merge(attend(*self._project(jax.lax.collapse(x, 1, 3), text))).reshape(x.shape)


def _modulation(
    module: nn.Module, c: GeneratorConfig, time: jax.Array, control: jax.Array | None, start: tuple[int, ...]
) -> tuple[jax.Array, ...]:
    """Rows [B, F, 1, D] that sum the timestep's term, a table and the controls' adapter.

    `start` has each row's initial value when training from scratch.
    """

    def init(key: jax.Array) -> jax.Array:
        return jax.random.normal(key, (len(start), c.dim)) * c.dim**-0.5 + c.from_scratch * jnp.array(start)[:, None]

    rows = time + module.param("modulation", init)
    if control is not None:
        adapter = Mlp(c.adaln_rank, len(start) * c.dim, out_init=ZEROS, hidden_bias=False, name="control_adaln")
        rows = rows + adapter(nn.silu(control)).reshape(rows.shape)
    return jnp.unstack(rows[:, :, None], axis=3)


def _retyped(old: Any, new: Any) -> Callable[[Params], Params]:
    return functools.partial(jax.tree.map, lambda x: x.view(new) if x.dtype == old else x)


def as_bits(params: Params) -> Params:
    """Frozen weights, with the layers' bfloat16 ones as integers, which each layer turns back.

    A CPU would otherwise widen all layers to float32 before its first, and need three times the memory.
    """
    return params | {"blocks": _retyped(jnp.bfloat16, jnp.uint16)(params["blocks"])}


class Layer(nn.Module):
    config: GeneratorConfig
    mask: FrameMask

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        inject: jax.Array,
        past: KeysValues | None,
        time: jax.Array,
        given: Embedded,
        rotary: Rotary,
        key_valid: jax.Array | None,
    ) -> tuple[jax.Array, KeysValues]:
        c = self.config
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = _modulation(self, c, time, given.control, (0, 0, 1) * 2)
        x = split_batch(x)
        attention = Attention(c, name="self_attn")
        mixed, own = attention.to_frames(modulate(x, shift, scale, c.eps), rotary, past, self.mask, key_valid)
        x = x + gate * mixed
        if given.text is not None:
            x = x + Attention(c, name="cross_attn").to_text(nn.LayerNorm(c.eps, name="norm3")(x), given.text)
        ffn = Mlp(c.ffn_dim, c.dim, c.dtype, nn.gelu, XAVIER, XAVIER, name="ffn")
        x = x + ffn_gate * ffn(modulate(x, ffn_shift, ffn_scale, c.eps))
        if given.delta is not None:
            x = jnp.where(inject, x + given.delta, x)
        return x, own


class Head(nn.Module):
    config: GeneratorConfig
    features: int

    @nn.compact
    def __call__(self, x: jax.Array, time: jax.Array, control: jax.Array | None) -> jax.Array:
        shift, scale = _modulation(self, self.config, time[:, :, None], control, (0, 0))
        return nn.Dense(self.features, kernel_init=ZEROS, name="head")(modulate(x, shift, scale, self.config.eps))


class Transformer(nn.Module):
    config: GeneratorConfig

    @nn.compact
    def __call__(
        self,
        latents: jax.Array,
        timestep: jax.Array,
        given: Embedded,
        mask: FrameMask,
        start: jax.Array | int = 0,
        past: KeysValues | None = None,
        key_valid: jax.Array | None = None,
    ) -> tuple[jax.Array, KeysValues]:
        """The flow of `latents` [B, F, H, W, C] at `timestep` [B, F], and every layer's keys and values.

        The frames lie at window positions `start`, `start + 1`, ... `mask` and `key_valid` cover the frames of `past`
        followed by these.
        """
        c = self.config
        batch, frames, height, width, channels = latents.shape
        h, w, p = height // c.patch, width // c.patch, c.patch
        x = latents.reshape(batch, frames, h, p, w, p, channels).swapaxes(3, 4).reshape(batch, frames, h * w, -1)
        x = nn.Dense(c.dim, dtype=c.dtype, kernel_init=XAVIER, name="patch_embedding")(x).astype(jnp.float32)
        if given.signal is not None:
            x = x + given.signal[:, :, None]
        if given.ray is not None:
            x = x + given.ray

        phase = timestep[..., None] * frequencies(c.freq_dim // 2)
        init = nn.initializers.normal(0.02)
        embed_time = Mlp(c.dim, c.dim, hidden_init=init, out_init=init, name="time_embedding")
        time = embed_time(jnp.concatenate([jnp.cos(phase), jnp.sin(phase)], -1))
        rows = nn.Dense(6 * c.dim, kernel_init=XAVIER, name="time_projection")(nn.silu(time))

        layer = nn.map_variables(Layer, "params", _retyped(jnp.uint16, jnp.bfloat16), init=self.is_initializing())
        stack = nn.scan(
            nn.remat(layer, prevent_cse=c.unroll) if c.remat else layer,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=(0, 0, *[nn.broadcast] * 4),
            unroll=c.layers if c.unroll else 1,
        )(c, mask, name="blocks")
        inject = jnp.arange(c.layers) == c.injector_block
        rotary = rotary_table(start + jnp.arange(frames), (h, w), c.dim // c.heads)
        x, own = stack(x, inject, past, rows.reshape(batch, frames, 6, c.dim), given, rotary, key_valid)

        flow = Head(c, p * p * channels, name="head")(x, time, given.control)
        return flow.reshape(batch, frames, h, w, p, p, channels).swapaxes(3, 4).reshape(latents.shape), own
