"""The baselines' way of giving player states to a generator: a token for each player, which video tokens attend to.

The tokens give in world coordinates what the player state field gives in the camera's.
"""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Float

from wc_jax.game import MAX_PLAYERS, Game
from wc_jax.models.extensions.config import GeneratorConfig
from wc_jax.models.extensions.hook import Hook, WindowView
from wc_jax.models.inputs import Conditions, Embeddings
from wc_jax.models.layers import XAVIER, ZEROS, Mlp, modulate
from wc_jax.world.field import enemies

_FEATURES = 10  # The number of a player's features, besides its buttons.
_EMBEDDING = 8


def player_features(view: WindowView) -> jax.Array:
    """Returns each player's features, [F, P, n].

    They are its position, yaw and pitch; whether it is an enemy, alive, visible and the viewer; and its buttons.
    """
    game = view.game
    table = view.frames.players
    yaw = jnp.radians(table.states.yaw)
    scalars = jnp.broadcast_arrays(
        jnp.sin(yaw),
        jnp.cos(yaw),
        jnp.radians(table.states.pitch),
        enemies(game, view.config.field, view.info),
        table.states.alive,
        view.frames.visible,
        jnp.arange(game.players) == view.info.slot,
        *(table.held(game, button) for button in game.field_buttons),
    )
    position = (table.states.position - view.centre) / view.ray_unit
    return jnp.concatenate([position, jnp.stack(scalars, -1, dtype=jnp.float32)], -1)


class StateCrossAttention(NamedTuple):
    """Cross-attention from video tokens to the players' tokens.

    Only one layer uses its query and output matrices, so they are not among the layers' stacked weights.
    """

    query: Float[jax.Array, "D heads d"]
    out: Float[jax.Array, "heads d D"]

    def __call__(self, x: jax.Array, tokens: jax.Array) -> jax.Array:
        """Returns what `x` [B, F, S, D] reads from each frame's keys and values, `tokens` [B, F, P, 2, heads, d]."""
        q = jnp.einsum("bfsD,Dhd->bfshd", modulate(x, 0, 0, 1e-6).astype(tokens.dtype), self.query)
        k, v = jnp.unstack(tokens, axis=3)
        logits = jnp.einsum("bfshd,bfphd->bfshp", q, k, preferred_element_type=jnp.float32) * q.shape[-1] ** -0.5
        return jnp.einsum("bfshp,bfphd,hdD->bfsD", jax.nn.softmax(logits).astype(v.dtype), v, self.out)


class StateEmbedding(nn.Module):
    """Makes the players' keys and values from `player_features` and their weapons [B, F, P]."""

    config: GeneratorConfig
    weapons: int

    @nn.compact
    def __call__(self, features: jax.Array, weapons: jax.Array) -> tuple[jax.Array, StateCrossAttention]:
        config = self.config
        width = config.state_hidden
        slots = jnp.broadcast_to(jnp.arange(weapons.shape[-1]), weapons.shape)
        weapon = nn.Embed(self.weapons, _EMBEDDING, name="weapon")(weapons)
        slot = nn.Embed(MAX_PLAYERS, _EMBEDDING, name="slot")(slots)
        mlp = Mlp(width, 2 * width, config.dtype, nn.silu, XAVIER, XAVIER, name="mlp")
        tokens = mlp(jnp.concatenate([features, weapon, slot], -1))
        query = self.param("query", XAVIER, (config.dim, width)).astype(config.dtype)
        out = self.param("out", XAVIER if config.from_scratch else ZEROS, (width, config.dim)).astype(config.dtype)
        heads = -1, config.head_dim
        attention = StateCrossAttention(query.reshape(config.dim, *heads), out.reshape(*heads, config.dim))
        return tokens.reshape(*weapons.shape, 2, *heads), attention


@dataclasses.dataclass(frozen=True)
class StateTokens(Hook):
    """Adds cross-attention to the players' tokens, in the layer after which the field would be added."""

    config: GeneratorConfig

    def inputs(self, conditions: Conditions, view: WindowView) -> Conditions:
        players = player_features(view), view.frames.players.weapons
        return conditions.replace(extra=conditions.extra | {"players": players})

    def blank_inputs(self, conditions: Conditions, game: Game, latent_channels: int) -> Conditions:
        weapons = conditions.weapon[..., :1]
        features = jnp.zeros((*weapons.shape, _FEATURES + len(game.field_buttons)))
        return conditions.replace(extra=conditions.extra | {"players": (features, weapons)})

    def embed(self, embeddings: Embeddings, conditions: Conditions, module: nn.Module) -> Embeddings:
        embed = StateEmbedding(self.config, module.weapons, name="state_tokens")
        tokens, attention = embed(*conditions.extra["players"])
        return embeddings.replace(
            extra_by_frame=embeddings.extra_by_frame | {"state_tokens": tokens},
            extra=embeddings.extra | {"state_attention": attention},
        )

    def after_layer(self, x: jax.Array, cond: Embeddings, injects: jax.Array) -> jax.Array:
        def attend(x: jax.Array) -> jax.Array:
            return x + cond.extra["state_attention"](x, cond.extra_by_frame["state_tokens"])

        return jax.lax.cond(injects, attend, lambda x: x, x)
