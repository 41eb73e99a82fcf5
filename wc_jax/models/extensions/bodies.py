"""Body features for a small model: which part of which player each token shows.

A splat of the field says where a body's centre is. A large model infers the rest, and a small one draws a smudge.
"""

import dataclasses
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.game import Game
from wc_jax.models.extensions.config import GeneratorConfig
from wc_jax.models.extensions.features import FEATURE_LIMIT, early_states, fourier_features
from wc_jax.models.extensions.hook import Hook, WindowView
from wc_jax.models.inputs import Conditions, Embeddings
from wc_jax.models.layers import ZEROS
from wc_jax.world import geometry
from wc_jax.world.field import enemies
from wc_jax.world.frames import concatenate, take

_GROWTH_GAIN = 8.0  # Brings a body's usual change of size within a latent frame to about 1.
_RANKS = (1.0, -1.0)  # The `rank` of the nearest body and of the next.
_FOURIER_FEATURES = 24
_FOURIER_STD = 3.0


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
    chosen = jnp.take_along_axis(stacked, nearest[..., None], -2).clip(-FEATURE_LIMIT, FEATURE_LIMIT)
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

    def embed(self, embeddings: Embeddings, conditions: Conditions, module: Any) -> Embeddings:
        if "bodies" not in conditions.extra:
            return embeddings
        residual = jax.lax.collapse(BodyEmbedding(self.config, name="body_embedding")(conditions.extra["bodies"]), 2, 4)
        if embeddings.field_residual is not None:
            residual = embeddings.field_residual + residual
        return embeddings.replace(field_residual=residual)
