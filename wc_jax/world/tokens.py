"""The players' states in world coordinates, for the baselines. Nothing here is projected into a camera."""

import jax
import jax.numpy as jnp

from wc_jax.game import Game
from wc_jax.world.field import FieldConfig, enemies
from wc_jax.world.frames import Frames, Seat

FEATURES = 10  # Besides the buttons.


def player_features(game: Game, config: FieldConfig, unit: float, frames: Frames, seat: Seat) -> jax.Array:
    """[F, P, n]: place in `unit`s, facing (2), pitch, team, alive, visible, being the client, and the buttons."""
    table = frames.players
    place = (table.positions - jnp.array([m.centre for m in game.maps])[seat.map_id]) / unit
    yaw, pitch = jnp.radians(table.states[..., 3]), jnp.radians(table.states[..., 4])
    flags = (
        enemies(game, config, seat.teams, seat.slot),
        table.alive,
        frames.visible,
        jnp.arange(game.players) == seat.slot,
    )
    columns = jnp.sin(yaw), jnp.cos(yaw), pitch, *flags, *(table.held(game, button) for button in game.field_buttons)
    return jnp.concatenate([place, jnp.stack(jnp.broadcast_arrays(*columns), -1, dtype=jnp.float32)], -1)
