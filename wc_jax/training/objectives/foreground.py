"""The foreground weight, which makes the few cells that show a player count in the loss."""

import chex
import jax
import jax.numpy as jnp

from wc_jax.game import Game
from wc_jax.world import geometry
from wc_jax.world.table import PlayerTable, summed_angles


def view_angles(game: Game, table: PlayerTable) -> tuple[jax.Array, jax.Array]:
    """Returns every player's yaw and pitch [F, P], from the table's history or else by summing its turns."""
    if table.history is not None:
        return table.history.yaw, table.history.pitch
    yaw, pitch = summed_angles(game, table)
    return geometry.wrap_degrees(yaw), jnp.clip(pitch, -game.pitch_limit, game.pitch_limit)


def foreground_weight(
    game: Game, cameras: jax.Array, positions: jax.Array, visible: jax.Array, *, grid: tuple[int, int], gain: float
) -> jax.Array:
    """Returns loss weights [F, H, W] that are 1 plus a Gaussian bump on the body of each visible player.

    `cameras` is [F, 4, 4], `positions` [F, P, 3] and `visible` [F, P], and `grid` is (H, W). A bump's height is `gain`
    for a near player, and up to three times that for a far one.
    """
    chex.assert_shape(visible, positions.shape[:-1])
    body = geometry.project_bodies(cameras, positions, game.body_height, (game.tan_h, game.field_tan_v), grid)
    peak = jnp.clip(1.5 / body.radius, 1, 3) * (visible & body.in_front)
    column, row, radius, peak = (x[:, None, None] for x in (body.column, body.row, body.radius, peak))
    across = (jnp.arange(grid[1])[:, None] + 0.5 - column) / jnp.maximum(radius / 2, 0.6)
    down = (jnp.arange(grid[0])[:, None, None] + 0.5 - (row - radius)) / jnp.maximum(radius, 0.6)
    return 1 + gain * (peak * jnp.exp(-(jnp.square(across) + jnp.square(down)) / 2)).max(-1)
