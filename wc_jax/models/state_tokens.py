"""The baselines' way of giving player states to a generator: a token for each player, which video tokens attend to."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from wc_jax.game import MAX_PLAYERS
from wc_jax.models.config import GeneratorConfig
from wc_jax.models.layers import XAVIER, ZEROS, Mlp, modulate

_EMBEDDING = 8


class Reader(NamedTuple):
    """The query and output matrices. One layer uses them, so they are not among the layers' stacked weights."""

    query: jax.Array  # [D, heads, d]
    out: jax.Array  # [heads, d, D]

    def __call__(self, x: jax.Array, tokens: jax.Array) -> jax.Array:
        """What `x` [B, F, S, D] reads from each frame's keys and values, `tokens` [B, F, P, 2, heads, d]."""
        q = jnp.einsum("bfsD,Dhd->bfshd", modulate(x, 0, 0, 1e-6).astype(tokens.dtype), self.query)
        k, v = jnp.unstack(tokens, axis=3)
        logits = jnp.einsum("bfshd,bfphd->bfshp", q, k, preferred_element_type=jnp.float32) * q.shape[-1] ** -0.5
        return jnp.einsum("bfshp,bfphd,hdD->bfsD", jax.nn.softmax(logits).astype(v.dtype), v, self.out)


class StateTokens(nn.Module):
    config: GeneratorConfig
    weapons: int

    @nn.compact
    def __call__(self, features: jax.Array, weapons: jax.Array) -> tuple[jax.Array, Reader]:
        """From `wc_jax.world.tokens.player_features` [B, F, P, n] and `weapons` [B, F, P]."""
        c, slots = self.config, jnp.broadcast_to(jnp.arange(weapons.shape[-1]), weapons.shape)
        embedded = (
            nn.Embed(self.weapons, _EMBEDDING, name="weapon")(weapons),
            nn.Embed(MAX_PLAYERS, _EMBEDDING, name="slot")(slots),
        )
        tokens = Mlp(c.state_hidden, 2 * c.state_hidden, c.dtype, nn.silu, XAVIER, XAVIER, name="mlp")(
            jnp.concatenate([features, *embedded], -1)
        )
        query = self.param("query", XAVIER, (c.dim, c.state_hidden)).astype(c.dtype)
        out = self.param("out", XAVIER if c.from_scratch else ZEROS, (c.state_hidden, c.dim)).astype(c.dtype)
        heads = -1, c.dim // c.heads
        return tokens.reshape(*weapons.shape, 2, *heads), Reader(
            query.reshape(c.dim, *heads), out.reshape(*heads, c.dim)
        )
