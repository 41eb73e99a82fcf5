"""Extensions that no preset has, and that stored bundles have weights for. Nothing here may change its results.

Bundles of format 1 have body features, details of their rays and a plan. Some of format 2 have grain.
"""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates

from wc_jax.game import Game
from wc_jax.models.extensions.config import GeneratorConfig
from wc_jax.models.extensions.fourier_rays import fourier_features
from wc_jax.models.extensions.hook import Hook, WindowView
from wc_jax.models.inputs import Conditions, Embeddings
from wc_jax.models.layers import ZEROS
from wc_jax.world import geometry
from wc_jax.world.field import enemies
from wc_jax.world.frames import concatenate, take
from wc_jax.world.players import PlayerState

_LIMIT = 3.0  # The largest size of a feature that measures change. A respawn is not a movement.
_GROWTH_GAIN = 8.0  # Brings a body's usual change of size within a latent frame to about 1.
_RANKS = (1.0, -1.0)  # The `rank` of the nearest body and of the next.
_FOURIER_FEATURES = 24
_FOURIER_STD = 3.0
_SWEEP_GAIN = 4.0  # Brings a ray's usual change within a latent frame to about 1.
_PLAN_GAIN = 10.0  # Few rays cross a cell, so it must learn faster than other weights.
_PLAN_CHANNELS = 8
_PLAN_REACH = 3.0  # The plan ends this many ray units from the anchor.
_PLAN_STOPS = np.geomspace(0.15, 4, 16, dtype=np.float32)  # Where a ray samples the plan, in ray units from the eye.
_GRAIN_GAIN = 50.0


def early_states(view: WindowView) -> PlayerState:
    """Estimates the players' states [F, P] in the first video frame of each latent frame."""
    states = view.players.states
    turns = jnp.asarray(view.players.turns(view.game))
    pitch_turned, yaw_turned = jnp.unstack(turns[:, :, 1:].sum(2).at[0].set(0), axis=-1)
    position = states.position - view.moves * (1 - 1 / view.clock.video_per_latent)
    return PlayerState(position, states.yaw - yaw_turned, states.pitch - pitch_turned, states.alive)


class BodyDetails(NamedTuple):
    """The two nearest visible players whose bounding boxes touch each token.

    All fields are [F, h, w, 2], and are 0 where there are fewer players.
    """

    across: jax.Array  # The token's place in the box, from -1 to 1.
    down: jax.Array
    size: jax.Array  # The logarithm of half the box's height, in tokens.
    early_across: jax.Array  # `across` in the latent frame's first video frame.
    growth: jax.Array  # The change of `size` since then.
    offset_x: jax.Array  # From the box's centre, in tokens.
    offset_y: jax.Array
    facing_sin: jax.Array  # Which side of the body faces the viewer.
    facing_cos: jax.Array
    team: jax.Array
    rank: jax.Array  # 1 for the nearest body, and -1 for the next.


def body_details(view: WindowView) -> BodyDetails:
    """Returns the details of the bodies that each token of a window shows."""
    game = view.game
    slot = view.info.slot
    table = view.frames.players
    players = len(view.info.teams)
    # A leading axis of 2 holds the last and then the first video frame of each latent frame.
    states = concatenate(take(table.states, None), take(early_states(view), None))
    height = table.heights(game)
    tan_half_fov = view.tan_half_fov[:, None]
    nearest_depth = game.body_width / 2
    cameras = states[:, :, slot].camera(game)[:, :, None]
    centre = geometry.project(cameras, states.position.at[..., 2].add(height / 2), tan_half_fov, near=nearest_depth)
    depth = jnp.maximum(centre.depth, nearest_depth)  # [2, F, P]

    half_grid = np.array(view.grid[::-1]) / 2
    extent = jnp.stack([jnp.full_like(height, game.body_width), height], -1)
    half_box = half_grid / tan_half_fov / depth[..., None] * extent / 2
    tokens = jnp.stack(jnp.meshgrid(*(jnp.arange(n) + (1 - n) / 2 for n in view.grid[::-1])), -1)
    offset = tokens[:, :, None] - (half_grid * jnp.stack([centre.x, centre.y], -1))[:, :, None, None]
    place = offset / (half_box[:, :, None, None] + 0.5)  # [2, F, h, w, P, 2]

    size = jnp.log(half_box[..., 1])[:, :, None, None]
    away = table.states.position - table.states.position[:, slot, None]
    facing = (jnp.radians(table.states.yaw) - jnp.arctan2(away[..., 1], away[..., 0]))[:, None, None]
    of_everyone = {
        "across": place[0, ..., 0],
        "down": place[0, ..., 1],
        "size": size[0],
        "early_across": place[1, ..., 0],
        "growth": _GROWTH_GAIN * (size[0] - size[1]),
        "offset_x": offset[0, ..., 0],
        "offset_y": offset[0, ..., 1],
        "facing_sin": jnp.sin(facing),
        "facing_cos": jnp.cos(facing),
        "team": jnp.where(enemies(game, view.config.field, view.info), 1.0, -1.0),
    }

    visible = view.frames.visible if view.config.field.visibility_gate else jnp.ones_like(view.frames.visible)
    shown = visible & table.states.alive & (jnp.arange(players) != slot) & centre.in_front.any(0)
    touches = (place.min(0) < 1).all(-1) & (place.max(0) > -1).all(-1) & shown[:, None, None]
    ranks = jnp.array(_RANKS[:players])
    nearness, nearest = jax.lax.top_k(jnp.where(touches, 1 / depth[0, :, None, None], 0), len(ranks))
    present = nearness > 0
    stacked = jnp.stack(jnp.broadcast_arrays(*of_everyone.values()), -1)
    chosen = jnp.take_along_axis(stacked, nearest[..., None], -2).clip(-_LIMIT, _LIMIT)
    values = jnp.unstack(chosen * present[..., None], axis=-1)
    return BodyDetails(**dict(zip(of_everyone, values, strict=True)), rank=ranks * present)


class BodyEmbedding(nn.Module):
    """Embeds the bodies in each token and sums them, as [B, F, h, w, D]."""

    config: GeneratorConfig

    @nn.compact
    def __call__(self, bodies: BodyDetails) -> jax.Array:
        config = self.config
        part = jnp.stack([bodies.across, bodies.down, bodies.size, bodies.early_across], -1)
        x = jnp.concatenate([jnp.stack(bodies, -1), fourier_features(part, _FOURIER_FEATURES, _FOURIER_STD)], -1)
        x = nn.silu(nn.Dense(config.body_hidden, dtype=config.dtype, name="hidden")(x)) * (bodies.rank != 0)[..., None]
        init = nn.initializers.lecun_normal() if config.from_scratch else ZEROS
        return nn.Dense(config.dim, use_bias=False, dtype=config.dtype, kernel_init=init, name="out")(x.sum(-2))


@dataclasses.dataclass(frozen=True)
class BodyFeatures(Hook):
    """Adds the embedded bodies to the field's residual."""

    config: GeneratorConfig

    def inputs(self, conditions: Conditions, view: WindowView) -> Conditions:
        if not view.shows_players:
            return conditions
        return conditions.replace(extra=conditions.extra | {"bodies": body_details(view)})

    def blank_inputs(self, conditions: Conditions, game: Game, latent_channels: int) -> Conditions:
        assert conditions.rays is not None
        bodies = BodyDetails._make([conditions.rays[..., :1]] * len(BodyDetails._fields))
        return conditions.replace(extra=conditions.extra | {"bodies": bodies})

    def embed(self, embeddings: Embeddings, conditions: Conditions, module: nn.Module) -> Embeddings:
        if "bodies" not in conditions.extra:
            return embeddings
        residual = jax.lax.collapse(BodyEmbedding(self.config, name="body_embedding")(conditions.extra["bodies"]), 2, 4)
        if embeddings.field_residual is not None:
            residual = embeddings.field_residual + residual
        return embeddings.replace(field_residual=residual)


class RayDetails(NamedTuple):
    """What a token's Plücker coordinates do not say. All are [F, h, w, n]."""

    eye: jax.Array  # 1: how far along the ray the eye is, from the point that is nearest to the anchor
    pixel: jax.Array  # 2: the token's place in the image
    sweep: jax.Array  # 6: the change of the ray since the latent frame's first video frame


def ray_details(view: WindowView) -> RayDetails:
    """Returns the details of the rays of a window that has an anchor."""
    players = view.frames.players
    tan_half_fov = view.frames.controls.tan_half_fov
    unit = view.ray_unit
    cameras = [states[:, view.info.slot].camera(view.game) for states in (players.states, early_states(view))]
    late, early = (geometry.plucker_rays(x, tan_half_fov, view.anchor, view.grid, unit) for x in cameras)
    direction, _ = jnp.split(late, 2, -1)
    eye = geometry.to_camera(view.anchor, cameras[0][:, None, None, :3, 3])
    return RayDetails(
        eye=(direction * eye).sum(-1, keepdims=True) / unit,
        pixel=2 * geometry.cell_rays(view.grid, tan_half_fov)[..., :2],
        sweep=jnp.clip(_SWEEP_GAIN * (late - early), -_LIMIT, _LIMIT),
    )


def read_plan(plan: jax.Array, rays: jax.Array, details: RayDetails) -> jax.Array:
    """Returns bilinear samples [..., stops * c] of the floor `plan` [n, n, c] along each of `rays` [..., 6]."""
    direction, moment = jnp.split(rays, 2, -1)
    eye = jnp.cross(direction, moment) + details.eye * direction
    points = eye[..., None, :2] + _PLAN_STOPS[:, None] * direction[..., None, :2]
    cells = jnp.unstack((points / (2 * _PLAN_REACH) + 0.5) * (len(plan) - 1), axis=-1)
    samples = jax.vmap(lambda channel: map_coordinates(channel, cells, order=1, mode="nearest"), -1, -1)(plan)
    return jax.lax.collapse(samples, -2)


@dataclasses.dataclass(frozen=True)
class DetailedRays(Hook):
    """Appends its details to each ray."""

    def inputs(self, conditions: Conditions, view: WindowView) -> Conditions:
        if view.anchor is None:
            return conditions
        return conditions.replace(extra=conditions.extra | {"ray_details": ray_details(view)})

    def blank_inputs(self, conditions: Conditions, game: Game, latent_channels: int) -> Conditions:
        assert conditions.rays is not None
        details = RayDetails(*(conditions.rays[..., :width] for width in (1, 2, 6)))
        return conditions.replace(extra=conditions.extra | {"ray_details": details})

    def ray_features(self, features: jax.Array, conditions: Conditions, module: nn.Module) -> jax.Array:
        return jnp.concatenate([features, *conditions.extra["ray_details"]], -1)


@dataclasses.dataclass(frozen=True)
class RayPlan(Hook):
    """Appends to each ray what it crosses of a learnt plan, which has `cells` cells along a side."""

    cells: int

    def ray_features(self, features: jax.Array, conditions: Conditions, module: nn.Module) -> jax.Array:
        plan = jnp.asarray(module.param("plan", nn.initializers.normal(0.01), (self.cells, self.cells, _PLAN_CHANNELS)))
        samples = read_plan(_PLAN_GAIN * plan, features[..., :6], conditions.extra["ray_details"])
        return jnp.concatenate([features, samples], -1)


@dataclasses.dataclass(frozen=True)
class Grain(Hook):
    """Adds some of the input's noise to the first step's output, before the priors scale that."""

    def embed(self, embeddings: Embeddings, conditions: Conditions, module: nn.Module) -> Embeddings:
        grain = _GRAIN_GAIN * module.param("prior_grain", ZEROS, (conditions.extra["priors"].latent_channels,))
        return embeddings.replace(extra=embeddings.extra | {"grain": grain})

    def flow(self, flow: jax.Array, latents: jax.Array, sigma: jax.Array, cond: Embeddings) -> jax.Array:
        return flow + (sigma == 1) * cond.extra["grain"] * latents
