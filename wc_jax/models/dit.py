"""The Wan2.2 diffusion transformer (DiT), with a low-rank adapter for the controls in each adaLN modulation."""

import functools
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.models.config import DiTConfig
from wc_jax.models.extensions.hook import NO_HOOK, Hook
from wc_jax.models.gathering import gathered
from wc_jax.models.inputs import Embeddings
from wc_jax.models.layers import (
    XAVIER,
    ZEROS,
    Linear,
    Mlp,
    Params,
    RopeTable,
    apply_rope,
    frequencies,
    modulate,
    rope_table,
)
from wc_jax.parallel.attention import FrameMask, Length, as_attended, attend, attend_frames, save_attention_policy
from wc_jax.parallel.mesh import HEADS, TENSOR, TOKENS, constrain, is_distributed, tensor_ways

KeysValues = tuple[jax.Array, jax.Array]
"""Keys with RoPE applied, and values: [B, heads, F, S, d] in a layer, with a leading layer axis outside."""

_REMAT_POLICIES = {
    "nothing": None,
    "attention": save_attention_policy,
    "products": jax.checkpoint_policies.save_from_both_policies(
        save_attention_policy, jax.checkpoint_policies.dots_with_no_batch_dims_saveable
    ),
}


class Buffers(NamedTuple):
    """References to a layer's KV cache, into which it writes its new keys and values in place."""

    keys: Any
    values: Any


class SharedInputs(NamedTuple):
    """The inputs that are the same for every layer."""

    time: jax.Array  # [B, F, 6, D]: the timestep's part of the modulation
    cond: Embeddings
    rope: RopeTable
    start: jax.Array | int  # The position of the first frame in its window.
    filled: Length  # If the keys are a KV cache, the number of its frames that exist, with the new ones.


class LayerInputs(NamedTuple):
    """The inputs that differ from layer to layer."""

    injects: jax.Array  # Whether the field's residual is added to this layer's output.
    keys_only: jax.Array | None  # Whether it may stop once it has its keys and values.
    past: KeysValues | Buffers | None  # The KV cache.


@jax.custom_batching.custom_vmap
def _written(cache: jax.Array, new: jax.Array, start: jax.Array) -> jax.Array:
    """Returns `cache` [B, heads, F, S, d] with the frames `new` from `start` on."""
    return jax.lax.dynamic_update_slice_in_dim(cache, new, start, 2)


@_written.def_vmap
def _written_by_client(clients: int, is_mapped: list[bool], *arrays: jax.Array) -> tuple[jax.Array, bool]:
    """Writes for one client after another. The usual rule gives a scatter, into which XLA fuses nothing."""
    cache, new, start = (x if y else jax.lax.broadcast(x, [clients]) for x, y in zip(arrays, is_mapped, strict=True))
    for client in range(clients):
        cache = jax.lax.dynamic_update_slice(cache, new[client, None], (client, 0, 0, start[client], 0, 0))
    return cache, True


def _tensor_axis() -> str | None:
    return TENSOR if tensor_ways() > 1 else None


class Attention(nn.Module):
    """Multi-head attention with RMS-normalised queries and keys.

    Under sequence parallelism a device holds some of the tokens outside attention, and some of the attention heads of
    all tokens inside it. Under tensor parallelism it holds some of the heads throughout, and only their weights.
    """

    config: DiTConfig
    hook: Hook = NO_HOOK

    def setup(self) -> None:
        config = self.config
        linear = functools.partial(Linear, dtype=config.dtype, kernel_init=XAVIER)
        self.q, self.k, self.v = (linear(config.dim // tensor_ways()) for _ in range(3))
        self.o = linear(config.dim, split_over=_tensor_axis())
        # Each norm spans all heads.
        norm = functools.partial(nn.RMSNorm, config.eps, config.types.result, axis_name=_tensor_axis())
        self.norm_q, self.norm_k = (norm() for _ in range(2))

    def _split(self, x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x.reshape(*x.shape[:-1], -1, self.config.head_dim), -2, 1)

    def _to_heads(self, x: jax.Array) -> jax.Array:
        """Turns [B, F, S, D] into [B, heads, F, S, d]."""
        return constrain(self._split(constrain(x, TOKENS)), HEADS)

    def _from_heads(self, heads: jax.Array) -> jax.Array:
        tokens = constrain(jnp.moveaxis(constrain(heads, HEADS), 1, -2), TOKENS)
        return self.o(jax.lax.collapse(tokens, -2))

    def keys_values(self, x: jax.Array, rope: RopeTable) -> KeysValues:
        """Returns the keys and values that the tokens `x` [B, F, S, D] add to the KV cache."""
        return apply_rope(self._to_heads(self.norm_k(self.k(x))), rope), self._to_heads(self.v(x))

    def self_attention(
        self, x: jax.Array, shared: SharedInputs, past: KeysValues | Buffers | None, mask: FrameMask
    ) -> tuple[jax.Array, KeysValues]:
        """Attends to the frames of `x` and of `past` that `mask` allows. Also returns the keys and values of `x`."""
        q = apply_rope(self._to_heads(self.norm_q(self.q(x))), shared.rope).astype(self.config.types.operand)
        own = self.keys_values(x, shared.rope)
        both: Any = own
        if isinstance(past, Buffers):
            for buffer, new in zip(past, own, strict=True):
                buffer[...] = _written(buffer[...], as_attended(new.astype(buffer.dtype)), shared.start)
            both = past.keys[...], past.values[...]
        elif past is not None:
            both = jax.tree.map(lambda *parts: jnp.concatenate(parts, 2), own, past)
        k, v = self.hook.keys_values(both)
        return self._from_heads(attend_frames(q, k, v, mask, shared.filled, block=self.config.splash_block)), own

    def read_prompt(self, text: jax.Array) -> Params:
        """Returns the `keys` of a short embedded prompt, and its `values` [B, heads, rows, D] after the output layer.

        With so few rows, it is cheaper to apply that layer to the values than to the tokens.
        """
        config = self.config
        out = jax.tree.map(lambda x: x.astype(config.types.result), self.o.variables["params"])
        v = self._split(self.v(text))

        def by_head(matrix: jax.Array) -> jax.Array:
            return jnp.einsum("bhkd,hdo->bhko", v, matrix.reshape(-1, config.head_dim, matrix.shape[-1]))

        values = by_head(out["kernel"]) + (by_head(out["lora_down"]) @ out["lora_up"] if "lora_up" in out else 0)
        return {"keys": self._split(self.norm_k(self.k(text))), "values": values, "bias": out["bias"]}

    def cross_attention(self, x: jax.Array, text: jax.Array) -> jax.Array:
        """Attends from the tokens `x` [B, F, S, D] to the embedded prompt `text`.

        A client's weights have the result of `read_prompt` as `prompt`, in place of the matrices that it takes.
        """
        config = self.config
        rows = text.shape[1]
        q = self.norm_q(self.q(x))
        if rows == config.text_len or self.is_initializing():
            q = self._to_heads(q).astype(config.types.operand)
            k, v = map(self._split, (self.norm_k(self.k(text)), self.v(text)))
            return self._from_heads(attend(jax.lax.collapse(q, 2, 4), k, v, block=config.splash_block).reshape(q.shape))
        prompt: Params = self.get_variable("params", "prompt") or self.read_prompt(text)
        # The last row stands for all the padding, so its logit gains the log of the number of copies.
        repeats = np.log([1] * (rows - 1) + [config.text_len - rows + 1], dtype=np.float32)
        logits = jnp.einsum("bhfsd,bhkd->bfshk", self._split(q), prompt["keys"], preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(logits * config.head_dim**-0.5 + repeats).astype(q.dtype)
        wide = jnp.float32 if is_distributed() else None  # The values' gradient is summed over the devices.
        read = jnp.einsum("bfshk,bhko->bfso", weights, prompt["values"], preferred_element_type=wide)
        return (jax.lax.psum(read, TENSOR) if _tensor_axis() else read).astype(jnp.float32) + prompt["bias"]


def _adaln(
    module: nn.Module, config: DiTConfig, time: jax.Array, control: jax.Array | None, initial: tuple[int, ...]
) -> tuple[jax.Array, ...]:
    """Returns adaLN's shifts, scales and gates [B, F, 1, D]: the timestep's term, a table and the controls' adapter.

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

    The layer for which `injects` is true also adds the field's residual to its output.
    """

    config: DiTConfig
    mask: FrameMask
    hook: Hook = NO_HOOK

    @nn.compact
    def __call__(self, x: jax.Array, layer: LayerInputs, shared: SharedInputs) -> tuple[jax.Array, KeysValues]:
        config = self.config
        cond = shared.cond
        modulation = _adaln(self, config, shared.time, cond.control, initial=(0, 0, 1, 0, 0, 1))
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = modulation
        x = constrain(self.hook.before_layer(x, cond), TOKENS)
        normed = modulate(x, shift, scale, config.eps)

        def keys_only(_: nn.Module) -> tuple[jax.Array, KeysValues]:
            return x, Attention(config, name="self_attn").keys_values(normed, shared.rope)

        def whole(_: nn.Module) -> tuple[jax.Array, KeysValues]:
            attention = Attention(config, self.hook, name="self_attn")
            attended, own = attention.self_attention(normed, shared, layer.past, self.mask)
            y = (x + gate * attended).astype(x.dtype)
            if cond.text is not None:
                queries = nn.LayerNorm(config.eps, jnp.float32, name="norm3")(y)
                y = (y + Attention(config, name="cross_attn").cross_attention(queries, cond.text)).astype(x.dtype)
            hidden = config.ffn_dim // tensor_ways()
            ffn = Mlp(hidden, config.dim, config.dtype, nn.gelu, XAVIER, XAVIER, split_over=_tensor_axis(), name="ffn")
            y = y + ffn_gate * ffn(modulate(y, ffn_shift, ffn_scale, config.eps))
            y = self.hook.after_layer(y, cond, layer.injects)
            if cond.field_residual is not None:
                y = jnp.where(layer.injects, y + cond.field_residual, y)
            return y.astype(x.dtype), own

        return whole(self) if layer.keys_only is None else nn.cond(layer.keys_only, keys_only, whole, self)


@functools.partial(jax.jit, static_argnames=("block", "filled"), inline=True)
def _apply_layer(
    block: DiTBlock, params: Params, x: jax.Array, layer: LayerInputs, shared: SharedInputs, filled: int | None
) -> Any:
    """Applies a layer that has arrays of its own. It is traced once for all. A static `shared.filled` is `filled`."""
    return block.apply({"params": params}, x, layer, shared._replace(filled=filled or shared.filled))


class OutputHead(nn.Module):
    """The last adaLN, and the projection of each token to a patch of flow."""

    config: DiTConfig
    features: int

    @nn.compact
    def __call__(self, x: jax.Array, time: jax.Array, control: jax.Array | None) -> jax.Array:
        shift, scale = _adaln(self, self.config, time[:, :, None], control, initial=(0, 0))
        return nn.Dense(self.features, kernel_init=ZEROS, name="head")(modulate(x, shift, scale, self.config.eps))


class DiT(nn.Module):
    """The diffusion transformer. It predicts the flow, which is noise minus clean latents.

    Training stacks the layers' weights, as `blocks`. A client has a tuple of them instead, as `layers`.
    """

    config: DiTConfig
    hook: Hook = NO_HOOK

    def _layers(self, mask: FrameMask) -> nn.Module:
        """Returns all layers as one scan over stacked weights. Each layer gathers its own weights from their shards."""
        config = self.config
        layer: Any = DiTBlock
        if not self.is_initializing():  # New weights would be rounded to the type in which they are gathered.
            layer = nn.map_variables(layer, "params", lambda params: gathered(params, config.dtype))
        if config.remat:
            layer = nn.remat(layer, prevent_cse=config.unroll, policy=_REMAT_POLICIES[config.remat_keeps])
        return nn.scan(
            layer,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=(0, nn.broadcast),
            unroll=config.layers if config.unroll else 1,
            check_constancy_invariants=False,  # Nothing is broadcast out, and the check would trace the layer again.
        )(config, mask, self.hook, name="blocks")

    def _unrolled(self, mask: FrameMask, x: jax.Array, inputs: LayerInputs, shared: SharedInputs) -> Any:
        """Returns what `_layers` does, with no scan, whose backward pass would run an unused last layer on zeros."""
        block = DiTBlock(self.config, mask, self.hook, parent=None)
        weights = gathered(self.variables["params"]["blocks"], self.config.dtype)
        stacks, structure = jax.tree.flatten((weights, inputs))
        keys_values = []
        for leaves in zip(*map(jnp.unstack, stacks), strict=True):
            params, layer = jax.tree.unflatten(structure, leaves)
            x, own = _apply_layer(block, params, x, layer, shared, None)
            keys_values.append(own)
        return x, jax.tree.map(lambda *parts: jnp.stack(parts), *keys_values)

    @nn.compact
    def __call__(
        self,
        latents: jax.Array,
        timestep: jax.Array,
        cond: Embeddings,
        mask: FrameMask,
        *,
        start: jax.Array | int = 0,
        past: Any = None,
        filled: Length = None,
        keys_only: bool = False,
    ) -> tuple[jax.Array, Any]:
        """Returns the flow of `latents`, and the keys and values of all layers if they are stacked.

        Args:
            latents: Noisy latents, [B, F, H, W, C].
            timestep: The timestep of each frame, [B, F].
            cond: The embedded conditions of these frames.
            mask: Which frames, of `latents` and then of `past`, or else of its `Buffers`, each frame attends to.
            start: The position of the first frame in its window, for RoPE.
            past: The keys and values of earlier frames, or `Buffers` for each of a client's `layers`.
            filled: If `past` is a KV cache, how many of the mask's first columns exist.
            keys_only: Stops the last layer at its keys and values. The flow is then not to be used.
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
        index = jnp.arange(config.layers)
        keys_values = None
        # Unless the layers are a loop, the compiler drops the unused part of the last one by itself.
        if self.has_variable("params", "layers"):
            block = DiTBlock(config, mask, self.hook, parent=None)
            x = x.astype(config.types.result)  # As in the release. Only training needs the residual in float32.
            for number, params in enumerate(self.variables["params"]["layers"]):
                layer = LayerInputs(jnp.array(number == config.injector_block), None, past and past[number])
                x, _ = _apply_layer(block, params, x, layer, shared, filled if isinstance(filled, int) else None)
        else:
            stops = index == config.layers - 1 if keys_only and not config.unroll else None
            without_scan = config.unroll and config.types.is_mixed and not (config.remat or self.is_initializing())
            layers = functools.partial(self._unrolled, mask) if without_scan else self._layers(mask)
            x, keys_values = layers(x, LayerInputs(index == config.injector_block, stops, past), shared)

        head = OutputHead(config, patch * patch * self.hook.output_channels(channels), name="head")
        flow = head(constrain(x, TOKENS), time, cond.control).reshape(batch, frames, *grid, patch, patch, -1)
        flow = flow.swapaxes(3, 4).reshape(batch, frames, height, width, -1)
        return self.hook.flow(flow, latents, sigma, cond), keys_values
