"""Keeps an idle view out of its own context, where each block would copy the errors of the one before and add more."""

import jax
import jax.numpy as jnp

from wc_jax.client.block import Context
from wc_jax.models.spec import ModelSpec
from wc_jax.world.frames import concatenate, take
from wc_jax.world.geometry import wrap_degrees

_STILL = 0.5  # In u, and in degrees.


def is_idle(spec: ModelSpec, before: Context, after: Context) -> jax.Array:
    """Returns whether neither the player nor anyone in its view has done anything in a block or its recent frames."""
    recent = spec.sampling.recent
    frames = concatenate(take(before.recent, slice(-recent, None)), after.latest)
    players = frames.players
    states = players.states
    turned = jnp.stack([wrap_degrees(states.yaw - states.yaw[-1]), states.pitch - states.pitch[-1]], -1)
    moved = (jnp.abs(jnp.concatenate([states.position - states.position[-1], turned], -1)) > _STILL).any(-1)
    changed = (players.weapons != players.weapons[-1]) | (states.alive != states.alive[-1])
    acted = (moved | changed | players.ticks.buttons.any((2, 3))).any(0)
    matters = frames.visible.any(0).at[before.info.slot].set(True)
    return (before.kept * spec.block >= recent) & ~(acted & matters).any()


def with_context_of(before: Context, after: Context, idle: jax.Array) -> Context:
    """Returns `after`, but if its block is `idle`, with the recent frames of `before`. The block is still shown."""
    kept, recent = jax.tree.map(
        lambda old, new: jax.lax.select(idle, old, new), (before.kept, before.recent), (after.kept, after.recent)
    )
    return after.replace(kept=kept, recent=recent)
