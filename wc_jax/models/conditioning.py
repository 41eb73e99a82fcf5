"""What WorldCast adds to the backbone's input: controls, observer signals, camera rays and the player state field."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.arrays import Params
from wc_jax.models.config import DiTConfig
from wc_jax.models.extensions.hook import NO_HOOK, Hook
from wc_jax.models.inputs import Conditions, Embeddings
from wc_jax.models.layers import FAN_IN, ZEROS, Conv3x3, Linear, Mlp
from wc_jax.world.controls import ObserverSignals
from wc_jax.world.field import WEAPON_CHANNELS

_SIGNAL_WIDTH = 8


class ControlEmbedding(nn.Module):
    """Embeds each frame's buttons, turns and weapon, with those of the frames just before it, as [B, F, D]."""

    config: DiTConfig
    weapons: int

    @nn.compact
    def __call__(self, buttons: jax.Array, turns: jax.Array, weapon: jax.Array) -> jax.Array:
        chex.assert_equal_shape_prefix([buttons, turns, weapon], 3)
        config = self.config
        batch, frames = weapon.shape[:2]
        table = self.param("weapon_embedding", nn.initializers.normal(1.0), (self.weapons, config.weapon_dim))
        rows = jnp.concatenate([buttons, turns, jnp.asarray(table)[weapon]], -1)
        history = np.maximum(np.arange(frames)[:, None] + np.arange(1 - config.control_history, 1), 0)
        x = nn.LayerNorm(1e-5, name="norm")(rows[:, history].reshape(batch, frames, -1))
        return Mlp(config.control_hidden, config.dim, config.dtype, name="net")(x)


class SignalEmbedding(nn.Module):
    """Embeds whether each frame is flashed or scoped, as [B, F, D]."""

    config: DiTConfig

    @nn.compact
    def __call__(self, signals: ObserverSignals) -> jax.Array:
        def look_up(name: str, size: int, value: jax.Array, valid: jax.Array) -> jax.Array:
            known = self.param(f"{name}_known", nn.initializers.normal(1.0), (size, _SIGNAL_WIDTH))
            unknown = self.param(f"{name}_unknown", nn.initializers.normal(0.02), (_SIGNAL_WIDTH,))
            return jnp.where(valid[..., None] != 0, jnp.asarray(known)[jnp.clip(value, 0, size - 1)], unknown)

        config = self.config
        flash = look_up("flash", 2, signals.flash, signals.flash_valid)
        scope = look_up("scope_on", 2, signals.scope, signals.scope_valid)
        level = look_up("level", 3, signals.scope_level, signals.scope_valid)
        x = jnp.concatenate([flash, scope, level], -1)
        x = nn.silu(Mlp(config.signal_hidden, config.signal_hidden, config.dtype, name="mlp")(x))
        return Linear(config.dim, dtype=config.dtype, kernel_init=ZEROS, name="out")(x)


class RayEmbedding(nn.Module):
    """Embeds each token's Plücker ray, as [B, F, h, w, D]."""

    config: DiTConfig
    hook: Hook = NO_HOOK

    @nn.compact
    def __call__(self, conditions: Conditions) -> jax.Array:
        assert conditions.rays is not None
        config = self.config
        out_init = FAN_IN if config.from_scratch else ZEROS
        features = self.hook.ray_features(conditions.rays, conditions, self)
        return Mlp(config.ray_hidden, config.dim, config.dtype, out_init=out_init, name="mlp")(features)


class StateInjector(nn.Module):
    """Turns the player state field into a residual [B, F, h, w, D], which the DiT adds after one of its layers."""

    config: DiTConfig
    weapons: int

    @staticmethod
    def weapon_embedding(params: Params) -> jax.Array:
        """Returns the weapon embedding in a generator's `params`. It is trained through the field drawn with it."""
        return params["state_injector"]["weapon_embedding"]

    @nn.compact
    def __call__(self, field: jax.Array) -> jax.Array:
        chex.assert_rank(field, 5)
        config = self.config
        self.param("weapon_embedding", nn.initializers.normal(1.0), (self.weapons, WEAPON_CHANNELS))
        # A player covers few of the tokens, so a stem that is trained from scratch needs a large initial gain.
        stem_init = nn.initializers.variance_scaling(16.0, "fan_in", "uniform") if config.from_scratch else FAN_IN
        out_init = FAN_IN if config.from_scratch else ZEROS
        stem = Conv3x3(config.injector_hidden, dtype=config.types.operand, kernel_init=stem_init, name="stem")
        return Linear(config.dim, dtype=config.dtype, kernel_init=out_init, name="proj")(nn.silu(stem(field)))


def embed_text(config: DiTConfig, prompt: jax.Array | None, params: Params | None = None) -> jax.Array:
    """Embeds the prompt, as a submodule of the calling module or else with a generator's `params`."""
    if prompt is None:
        raise ValueError("a generator with text_dim needs a prompt")
    # The padding is not masked: the biases make it a token that every query sees. One copy of it is enough.
    rows = prompt.shape[1]
    padding = config.text_len - rows
    if config.heads * (rows + 1) <= config.dim:
        padding = min(padding, 1)
    init = nn.initializers.normal(0.02)
    embed: nn.Module = Mlp(config.dim, config.dim, config.dtype, nn.gelu, init, init, name="text_embedding")
    padded = jnp.pad(prompt, ((0, 0), (0, padding), (0, 0)))
    return (embed.bind({"params": params["text_embedding"]}) if params else embed)(padded)


class Conditioner(nn.Module):
    """Embeds all of a batch's conditions."""

    config: DiTConfig
    weapons: int
    hook: Hook = NO_HOOK

    @nn.compact
    def __call__(self, conditions: Conditions) -> Embeddings:
        config = self.config
        terms: dict = {}
        if config.control_hidden:
            embed_controls = ControlEmbedding(config, self.weapons, name="controls")
            terms["control"] = embed_controls(conditions.buttons, conditions.turns, conditions.weapon)
        if config.signal_hidden:
            terms["signal"] = SignalEmbedding(config, name="observer_signals")(conditions.signals)
        if config.ray_hidden and conditions.rays is not None:
            rays = RayEmbedding(config, self.hook, name="ray_embedding")(conditions)
            terms["ray"] = jax.lax.collapse(rays, 2, 4)
        if config.injector_hidden and conditions.field is not None:
            residual = StateInjector(config, self.weapons, name="state_injector")(self.hook.field(conditions.field))
            terms["field_residual"] = jax.lax.collapse(residual, 2, 4)
        if config.text_dim:
            terms["text"] = embed_text(config, conditions.prompt)
        return self.hook.embed(Embeddings(**terms), conditions, self)
