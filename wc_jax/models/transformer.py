"""The Wan2.2 diffusion transformer, with a low-rank control adapter in each layer."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.models.conditioner import Embedded
from wc_jax.models.config import GeneratorConfig
from wc_jax.models.frozen import from_bits, gathered
from wc_jax.models.layers import XAVIER, ZEROS, Linear, Mlp, apply_rotary, frequencies, modulate, rotary_table
from wc_jax.parallel.attention import FrameMask, attend, attend_frames, keeps_results
from wc_jax.parallel.mesh import HEADS, TOKENS, constrain

KeysValues = tuple[jax.Array, jax.Array]
"""Rotated keys, and values: [B, heads, F, S, d] in a layer, with a leading layer axis outside."""

Rotary = tuple[jax.Array, jax.Array]

_REMAT_POLICIES = {
    "nothing": None,
    "attention": keeps_results,
    "products": jax.checkpoint_policies.save_from_both_policies(
        keeps_results, jax.checkpoint_policies.dots_with_no_batch_dims_saveable
    ),
}


class Attention(nn.Module):
    """Under sequence parallelism a device has some tokens outside attention, and some heads of all tokens inside."""

    config: GeneratorConfig

    def setup(self) -> None:
        c = self.config
        self.q, self.k, self.v, self.o = (Linear(c.dim, dtype=c.dtype, kernel_init=XAVIER) for _ in range(4))
        self.norm_q, self.norm_k = (nn.RMSNorm(c.eps, c.dtype) for _ in range(2))  # Over all heads together.

    def _split(self, x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x.reshape(*x.shape[:-1], self.config.heads, -1), -2, 1)

    def _to_heads(self, x: jax.Array) -> jax.Array:
        """Turns [B, F, S, D] into [B, heads, F, S, d]."""
        return constrain(self._split(constrain(x, TOKENS)), HEADS)

    def _from_heads(self, heads: jax.Array) -> jax.Array:
        tokens = constrain(jnp.moveaxis(constrain(heads, HEADS), 1, -2), TOKENS)
        return self.o(jax.lax.collapse(tokens, -2))

    def keys_values(self, x: jax.Array, rotary: Rotary) -> KeysValues:
        return apply_rotary(self._to_heads(self.norm_k(self.k(x))), rotary), self._to_heads(self.v(x))

    def to_frames(
        self, x: jax.Array, rotary: Rotary, past: KeysValues | None, mask: FrameMask, key_valid: jax.Array | None
    ) -> tuple[jax.Array, KeysValues]:
        q, (k, v) = apply_rotary(self._to_heads(self.norm_q(self.q(x))), rotary), self.keys_values(x, rotary)
        keys, values = (k, v) if past is None else (jnp.concatenate([past[0], k], 2), jnp.concatenate([past[1], v], 2))
        if (views := self.config.views) > 1:  # Each view gets the tokens of all.
            keys, values = (jnp.concatenate([jnp.concatenate(jnp.split(y, views), 3)] * views) for y in (keys, values))
        return self._from_heads(attend_frames(q, keys, values, mask, key_valid)), (k, v)

    def to_text(self, x: jax.Array, text: jax.Array) -> jax.Array:
        c, rows = self.config, text.shape[1]
        q = self.norm_q(self.q(x))
        k, v = self._split(self.norm_k(self.k(text))), self._split(self.v(text))
        if rows == c.text_len or self.is_initializing():
            q = self._to_heads(q)
            return self._from_heads(attend(jax.lax.collapse(q, 2, 4), k, v).reshape(q.shape))
        # The last row counts for all the padding. With so few keys, the output layer is cheaper on the values.
        repeats = np.log([1] * (rows - 1) + [c.text_len - rows + 1], dtype=np.float32)
        logits = jnp.einsum("bhfsd,bhkd->bfshk", self._split(q), k, preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(logits * k.shape[-1] ** -0.5 + repeats).astype(c.dtype)
        kernel, bias = (self.o.variables["params"][name].astype(c.dtype) for name in ("kernel", "bias"))
        values = jnp.einsum("bhkd,hdo->bhko", v, kernel.reshape(c.heads, -1, c.dim))
        return jnp.einsum("bfshk,bhko->bfso", weights, values) + bias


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


class Layer(nn.Module):
    config: GeneratorConfig
    mask: FrameMask

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        inject: jax.Array,
        stop: jax.Array | None,
        past: KeysValues | None,
        time: jax.Array,
        given: Embedded,
        rotary: Rotary,
        key_valid: jax.Array | None,
        view: jax.Array | None,
    ) -> tuple[jax.Array, KeysValues]:
        """With `stop`, only the keys and values are computed."""
        c = self.config
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = _modulation(self, c, time, given.control, (0, 0, 1) * 2)
        x = constrain(x if view is None else x + view, TOKENS)
        normed = modulate(x, shift, scale, c.eps)

        def keys_only(_: nn.Module) -> tuple[jax.Array, KeysValues]:
            return x, Attention(c, name="self_attn").keys_values(normed, rotary)

        def whole(_: nn.Module) -> tuple[jax.Array, KeysValues]:
            mixed, own = Attention(c, name="self_attn").to_frames(normed, rotary, past, self.mask, key_valid)
            y = x + gate * mixed
            if given.text is not None:
                y = y + Attention(c, name="cross_attn").to_text(nn.LayerNorm(c.eps, name="norm3")(y), given.text)
            ffn = Mlp(c.ffn_dim, c.dim, c.dtype, nn.gelu, XAVIER, XAVIER, name="ffn")
            y = y + ffn_gate * ffn(modulate(y, ffn_shift, ffn_scale, c.eps))
            if (read := given.reader) and (states := given.states) is not None:
                y = jax.lax.cond(inject, lambda y: y + read(y, states), lambda y: y, y)
            return y if given.delta is None else jnp.where(inject, y + given.delta, y), own

        return whole(self) if stop is None else nn.cond(stop, keys_only, whole, self)


class Head(nn.Module):
    config: GeneratorConfig
    features: int

    @nn.compact
    def __call__(self, x: jax.Array, time: jax.Array, control: jax.Array | None) -> jax.Array:
        shift, scale = _modulation(self, self.config, time[:, :, None], control, (0, 0))
        return nn.Dense(self.features, kernel_init=ZEROS, name="head")(modulate(x, shift, scale, self.config.eps))


class Transformer(nn.Module):
    config: GeneratorConfig

    def _places(self, frames: jax.Array, grid: tuple[int, int], batch: int) -> tuple[Rotary, jax.Array | None]:
        """The rotary table. Joint views are told apart by their columns in it, or else by an embedding [B, 1, 1, D]."""
        c, view = self.config, np.arange(batch) * self.config.views // batch
        if c.views > 1 and c.side_by_side:
            wide = rotary_table(frames, (grid[0], c.views * grid[1]), c.dim // c.heads)
            parts = (jnp.moveaxis(x.reshape(len(frames), grid[0], c.views, grid[1], -1), 2, 0) for x in wide)
            cos, sin = (jax.lax.collapse(x, 2, 4)[view, None] for x in parts)
            return (cos, sin), None
        embedding = self.param("view_embedding", ZEROS, (c.views, c.dim))[view, None, None] if c.views > 1 else None
        return rotary_table(frames, grid, c.dim // c.heads), embedding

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
        keys_only: bool = False,
    ) -> tuple[jax.Array, KeysValues]:
        """The flow of `latents` [B, F, H, W, C] at `timestep` [B, F], and every layer's keys and values.

        The frames lie at window positions `start`, `start + 1`, ... `mask` and `key_valid` cover the frames of `past`
        followed by these. With `keys_only` the flow is not to be used, because the last layer stops at its keys.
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

        layer = nn.map_variables(
            Layer, "params", lambda params: from_bits(gathered(params, c.dtype)), init=self.is_initializing()
        )
        stack = nn.scan(
            nn.remat(layer, prevent_cse=c.unroll, policy=_REMAT_POLICIES[c.remat_keeps]) if c.remat else layer,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=(0, 0, 0, *[nn.broadcast] * 5),
            unroll=c.layers if c.unroll else 1,
            check_constancy_invariants=False,  # Nothing is broadcast out, and the check would trace the layer again.
        )(c, mask, name="blocks")
        inject = jnp.arange(c.layers) == c.injector_block
        # Of unrolled layers, the compiler drops the unused part by itself.
        stop = jnp.arange(c.layers) == c.layers - 1 if keys_only and not c.unroll else None
        rotary, view = self._places(start + jnp.arange(frames), (h, w), batch)
        x, own = stack(x, inject, stop, past, rows.reshape(batch, frames, 6, c.dim), given, rotary, key_valid, view)

        flow = Head(c, p * p * channels, name="head")(constrain(x, TOKENS), time, given.control)
        return flow.reshape(batch, frames, h, w, p, p, channels).swapaxes(3, 4).reshape(latents.shape), own
