"""Which players a client sees in its latent frames, judged from their depth."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from wc_jax.game import Game
from wc_jax.world import geometry, visibility, z_buffers
from wc_jax.world.table import PlayerTable


class ViewGeometry(NamedTuple):
    """Where a client looks, and where the others are, in each video frame of some latent frames."""

    cameras: Float[jax.Array, "F V 4 4"]
    feet: Float[jax.Array, "F V P 3"]
    others: Bool[jax.Array, "F V P"]  # Alive, and not the client.


def from_table(game: Game, slot: jax.Array, players: PlayerTable, yaw: jax.Array, pitch: jax.Array) -> ViewGeometry:
    """Returns the geometry of the client in `slot`, from a table with paths and its `yaw` and `pitch` [F, V]."""
    feet = players.path.swapaxes(1, 2)
    others = players.path_alive.swapaxes(1, 2) & (jnp.arange(game.players) != slot)
    return ViewGeometry(geometry.camera(feet[:, :, slot], yaw, pitch, game.eye_height), feet, others)


def visible(game: Game, view: ViewGeometry, depth: jax.Array) -> jax.Array:
    """Returns which players [F, P] are visible in any video frame, given `depth` [F, V, rows, columns]."""
    test = jax.vmap(jax.vmap(functools.partial(visibility.visible_players, game)))
    return (test(view.cameras, depth, view.feet) & view.others).any(1)


def reproject_depth(game: Game, seen: ViewGeometry, depth: jax.Array, target: ViewGeometry) -> jax.Array:
    """Reprojects the `depth` of the frames `seen` into the cameras of `target`, a block that is not generated yet.

    The result is [F, V, rows, columns], with NaN where no point lands.
    """
    cameras, depth, viewers = (jax.lax.collapse(x, 0, 2) for x in (seen.cameras, depth, target.cameras))
    moved = z_buffers.reproject(game, cameras, depth, viewers)
    return jnp.where(jnp.isfinite(moved), moved, jnp.nan).reshape(*target.cameras.shape[:2], *depth.shape[1:])
