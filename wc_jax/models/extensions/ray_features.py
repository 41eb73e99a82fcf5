"""Richer rays for a small model: Fourier features, each ray's motion, and a learnt floor plan of the map.

A latent frame spans four video frames, and the paper's rays describe only the last. A large model infers the rest, and
knows the map from its images. A small one blurs both.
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
from wc_jax.models.extensions.features import FEATURE_LIMIT, early_states, fourier_features
from wc_jax.models.extensions.hook import Hook, WindowView
from wc_jax.models.inputs import Conditions
from wc_jax.world import geometry

_SWEEP_GAIN = 4.0  # Brings a ray's usual change within a latent frame to about 1.
_PLAN_GAIN = 10.0  # Few rays cross a cell, so it must learn faster than other weights.
_PLAN_CHANNELS = 8
_PLAN_REACH = 3.0  # The plan ends this many ray units from the anchor.
_PLAN_STOPS = np.geomspace(0.15, 4, 16, dtype=np.float32)  # Where a ray samples the plan, in ray units from the eye.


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
        sweep=jnp.clip(_SWEEP_GAIN * (late - early), -FEATURE_LIMIT, FEATURE_LIMIT),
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
class RayFeatures(Hook):
    """Appends to each ray whichever of its details, its Fourier features and its samples of the plan are turned on."""

    config: GeneratorConfig

    def inputs(self, conditions: Conditions, view: WindowView) -> Conditions:
        if view.anchor is None or not self.config.ray_details:
            return conditions
        return conditions.replace(extra=conditions.extra | {"ray_details": ray_details(view)})

    def blank_inputs(self, conditions: Conditions, game: Game, latent_channels: int) -> Conditions:
        assert conditions.rays is not None
        details = RayDetails(*(conditions.rays[..., :width] for width in (1, 2, 6)))
        return conditions.replace(extra=conditions.extra | {"ray_details": details})

    def ray_features(self, features: jax.Array, conditions: Conditions, module: nn.Module) -> jax.Array:
        config = self.config
        rays = conditions.rays
        assert rays is not None
        parts = [features]
        if config.ray_details:
            parts += conditions.extra["ray_details"]
        if config.ray_features:
            parts.append(fourier_features(rays, config.ray_features, config.ray_feature_std))
        if config.ray_plan:
            shape = config.ray_plan, config.ray_plan, _PLAN_CHANNELS
            plan = jnp.asarray(module.param("plan", nn.initializers.normal(0.01), shape))
            parts.append(read_plan(_PLAN_GAIN * plan, rays, conditions.extra["ray_details"]))
        return jnp.concatenate(parts, -1)
