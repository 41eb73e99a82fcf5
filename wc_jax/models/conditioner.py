"""What WorldCast adds to the backbone's input: controls, observer signals, camera rays and the player state field."""

from collections.abc import Callable

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.arrays import Array
from wc_jax.models.config import GeneratorConfig
from wc_jax.models.layers import FAN_IN, ZEROS, Mlp
from wc_jax.models.state_tokens import Reader, StateTokens

FIELD_CHANNELS = 23
FIELD_WEAPON_CHANNELS = 4
RAY_DETAILS, BODY_DETAILS = 9, 11
_BODY_PLACE = 4  # The first details, which say what part of a body the token shows.
_SIGNAL_WIDTH = 8
_BODY_FEATURES, _BODY_FEATURE_STD = 24, 3.0
_PLAN_REACH, _PLAN_CHANNELS = 3.0, 8  # The plan ends this many ray units from the anchor.
_PLAN_STOPS = np.geomspace(0.15, 4, 16, dtype=np.float32)  # Ray units from the eye.


class Conditions(flax.struct.PyTreeNode):
    """A window's inputs besides latents and timesteps. Frame 0 repeats its one video frame four times."""

    buttons: jax.Array  # [B, F, 4, buttons]
    turns: jax.Array  # [B, F, 4, 2]: pitch and yaw, mu-law encoded
    weapon: jax.Array  # [B, F, 4]
    signals: jax.Array  # [B, F, 5]: flash, flash valid, scope on, scope level, scope valid
    rays: jax.Array | None  # [B, F, h, w, 6], and then any details. None drops the ray term, which zeros would not.
    field: jax.Array | None  # [B, F, h, w, 23]. Likewise.
    prompt: jax.Array | None  # [B or 1, rows, text_dim]. Zeros follow, up to text_len rows.
    players: tuple[jax.Array, jax.Array] | None = None  # Features [B, F, P, n] and weapons, for state tokens.
    bodies: jax.Array | None = None  # [B, F, h, w, 2, 11]

    def cropped(self, crop: Callable[[jax.Array], jax.Array]) -> "Conditions":
        """With `crop` applied to all that lies on the token grid."""
        return self.replace(**jax.tree.map(crop, {"rays": self.rays, "field": self.field, "bodies": self.bodies}))


class Embedded(flax.struct.PyTreeNode):
    """Conditions as the layers take them. They do not depend on the noise, so all steps share them."""

    control: jax.Array | None = None  # [B, F, D]
    signal: jax.Array | None = None  # [B, F, D]
    ray: jax.Array | None = None  # [B, F, S, D]
    delta: jax.Array | None = None  # [B, F, S, D], the injector's output
    states: jax.Array | None = None  # [B, F, P, ...], the state tokens
    reader: Reader | None = None
    text: jax.Array | None = None  # [B or 1, rows, D]. Of fewer than text_len rows, the last stands for the rest.

    def frames(self, start: jax.Array | int, count: int) -> "Embedded":
        by_frame = self.replace(text=None, reader=None)
        part = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, count, 1), by_frame)
        return part.replace(text=self.text, reader=self.reader)


def without_padding(prompt: Array | None) -> Array | None:
    """A stored prompt [1, text_len, text_dim] up to its last row that is not zero."""
    return None if prompt is None else prompt[:, : 1 + np.flatnonzero(prompt.any((0, 2))).max(initial=0)]


class ControlEmbedding(nn.Module):
    config: GeneratorConfig
    weapons: int

    @nn.compact
    def __call__(self, buttons: jax.Array, turns: jax.Array, weapon: jax.Array) -> jax.Array:
        c = self.config
        batch, frames = weapon.shape[:2]
        table = self.param("weapon_embedding", nn.initializers.normal(1.0), (self.weapons, c.weapon_dim))
        rows = jnp.concatenate([buttons, turns, jnp.asarray(table)[weapon]], -1)
        history = np.maximum(np.arange(frames)[:, None] + np.arange(1 - c.control_history, 1), 0)
        x = nn.LayerNorm(1e-5, name="norm")(rows[:, history].reshape(batch, frames, -1))
        return Mlp(c.control_hidden, c.dim, c.dtype, name="net")(x)


class ObserverSignals(nn.Module):
    config: GeneratorConfig

    @nn.compact
    def __call__(self, signals: jax.Array) -> jax.Array:
        def look_up(name: str, size: int, value: jax.Array, valid: jax.Array) -> jax.Array:
            known = self.param(f"{name}_known", nn.initializers.normal(1.0), (size, _SIGNAL_WIDTH))
            unknown = self.param(f"{name}_unknown", nn.initializers.normal(0.02), (_SIGNAL_WIDTH,))
            return jnp.where(valid[..., None] != 0, jnp.asarray(known)[jnp.clip(value, 0, size - 1)], unknown)

        c = self.config
        flash, flash_valid, scope, level, scope_valid = jnp.unstack(signals, axis=-1)
        parts = ("flash", 2, flash, flash_valid), ("scope_on", 2, scope, scope_valid), ("level", 3, level, scope_valid)
        x = jnp.concatenate([look_up(*part) for part in parts], -1)
        x = nn.silu(Mlp(c.signal_hidden, c.signal_hidden, c.dtype, name="mlp")(x))
        return nn.Dense(c.dim, dtype=c.dtype, kernel_init=ZEROS, name="out")(x)


def _fourier(x: jax.Array, count: int, std: float) -> jax.Array:
    # NumPy guarantees this generator's stream, so the matrix need not be stored with the weights.
    matrix = np.random.RandomState(0).normal(0, std, (x.shape[-1], count))
    phase = jnp.matmul(x, matrix.astype(np.float32), precision="highest")
    return jnp.concatenate([jnp.sin(phase), jnp.cos(phase)], -1)


def read_plan(plan: jax.Array, rays: jax.Array) -> jax.Array:
    """Bilinear samples [..., stops * c] of `plan` [n, n, c] under each of `rays` [..., 15]."""
    direction, moment, along = rays[..., :3], rays[..., 3:6], rays[..., 6:7]
    eye = jnp.cross(direction, moment) + along * direction
    points = eye[..., None, :2] + _PLAN_STOPS[:, None] * direction[..., None, :2]
    cells = jnp.clip(points / (2 * _PLAN_REACH) + 0.5, 0, 1 - 1e-6) * (len(plan) - 1)
    (i, j), (a, b) = jnp.unstack(cells.astype(int), axis=-1), jnp.split(cells % 1, 2, -1)
    # All four corners come in one lookup.
    corners = jnp.stack([plan[:-1, :-1], plan[1:, :-1], plan[:-1, 1:], plan[1:, 1:]], 2)[i, j]
    weights = jnp.stack([(1 - a) * (1 - b), a * (1 - b), (1 - a) * b, a * b], -2)
    return jax.lax.collapse((corners * weights).sum(-2), -2)


class RayEmbedding(nn.Module):
    config: GeneratorConfig

    @nn.compact
    def __call__(self, rays: jax.Array) -> jax.Array:
        c, parts = self.config, [rays]
        if c.ray_features:
            parts.append(_fourier(rays[..., :6], c.ray_features, c.ray_feature_std))
        if c.ray_plan:
            plan = self.param("plan", nn.initializers.normal(0.01), (c.ray_plan, c.ray_plan, _PLAN_CHANNELS))
            parts.append(read_plan(10 * jnp.asarray(plan), rays))  # Few rays cross a cell, so it must learn faster.
        embed = Mlp(c.ray_hidden, c.dim, c.dtype, out_init=FAN_IN if c.from_scratch else ZEROS, name="mlp")
        return embed(jnp.concatenate(parts, -1))


class BodyEmbedding(nn.Module):
    config: GeneratorConfig

    @nn.compact
    def __call__(self, bodies: jax.Array) -> jax.Array:
        c = self.config
        x = jnp.concatenate([bodies, _fourier(bodies[..., :_BODY_PLACE], _BODY_FEATURES, _BODY_FEATURE_STD)], -1)
        x = nn.silu(nn.Dense(c.body_hidden, dtype=c.dtype, name="hidden")(x)) * (bodies[..., -1:] != 0)
        init = nn.initializers.lecun_normal() if c.from_scratch else ZEROS
        return nn.Dense(c.dim, use_bias=False, dtype=c.dtype, kernel_init=init, name="out")(x.sum(-2))


def coarsen(field: jax.Array, size: int) -> jax.Array:
    """The coarse-field ablation: max-pools [..., h, w, 23] in cells from the top left, and copies each cell back."""
    rows, columns = field.shape[-3:-1]
    padding = (0, -rows % size), (0, -columns % size)
    pooled = nn.max_pool(jax.lax.collapse(field, 0, -3), (size, size), (size, size), padding)
    pooled = pooled[..., np.arange(rows) * pooled.shape[-3] // rows, :, :]
    return pooled[..., np.arange(columns) * pooled.shape[-2] // columns, :].reshape(field.shape)


class StateInjector(nn.Module):
    config: GeneratorConfig
    weapons: int

    @nn.compact
    def __call__(self, field: jax.Array) -> jax.Array:
        c = self.config
        # The field is built from this table, and trains it.
        self.param("weapon_embedding", nn.initializers.normal(1.0), (self.weapons, FIELD_WEAPON_CHANNELS))
        if c.field_downsample > 1:
            field = coarsen(field, c.field_downsample)
        # A player lights up one token in many, so a stem that starts from scratch needs a large gain to notice.
        stem_init = nn.initializers.variance_scaling(16.0, "fan_in", "uniform") if c.from_scratch else FAN_IN
        x = nn.silu(nn.Conv(c.injector_hidden, (3, 3), dtype=c.dtype, kernel_init=stem_init, name="stem")(field))
        return nn.Dense(c.dim, dtype=c.dtype, kernel_init=FAN_IN if c.from_scratch else ZEROS, name="proj")(x)


class Conditioner(nn.Module):
    config: GeneratorConfig
    weapons: int

    @nn.compact
    def __call__(self, given: Conditions) -> Embedded:
        c = self.config
        terms: dict = {}
        if c.control_hidden:
            embed_controls = ControlEmbedding(c, self.weapons, name="controls")
            terms["control"] = embed_controls(given.buttons, given.turns, given.weapon)
        if c.signal_hidden:
            terms["signal"] = ObserverSignals(c, name="observer_signals")(given.signals)
        if c.ray_hidden and given.rays is not None:
            terms["ray"] = jax.lax.collapse(RayEmbedding(c, name="ray_embedding")(given.rays), 2, 4)
        if c.injector_hidden and given.field is not None:
            terms["delta"] = jax.lax.collapse(StateInjector(c, self.weapons, name="state_injector")(given.field), 2, 4)
        if c.body_hidden and given.bodies is not None:
            bodies = jax.lax.collapse(BodyEmbedding(c, name="body_embedding")(given.bodies), 2, 4)
            terms["delta"] = terms.get("delta", 0) + bodies
        if c.state_hidden and given.players is not None:
            terms["states"], terms["reader"] = StateTokens(c, self.weapons, name="state_tokens")(*given.players)
        if c.text_dim:
            if given.prompt is None:
                raise ValueError("a generator with text_dim needs a prompt")
            # The padding is not masked: the biases make it a token that every query sees. One copy of it is enough.
            rows = given.prompt.shape[1]
            padding = min(1, c.text_len - rows) if c.heads * (rows + 1) <= c.dim else c.text_len - rows
            prompt = jnp.pad(given.prompt, ((0, 0), (0, padding), (0, 0)))
            init = nn.initializers.normal(0.02)
            terms["text"] = Mlp(c.dim, c.dim, c.dtype, nn.gelu, init, init, name="text_embedding")(prompt)
        return Embedded(**terms)
