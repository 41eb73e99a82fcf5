"""Who a client sees, judged from the depth of its own frames."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from wc_jax import geometry
from wc_jax.game import Game
from wc_jax.world import visibility, z_buffers
from wc_jax.world.table import PlayerTable


class ViewGeometry(NamedTuple):
    """Where a client looks, and where the others are, in each video frame of some latent frames."""

    cameras: jax.Array  # [F, 4, 4, 4]
    feet: jax.Array  # [F, 4, P, 3]
    others: jax.Array  # [F, P]: alive, and not the client


def from_table(game: Game, slot: jax.Array, players: PlayerTable, yaw: jax.Array, pitch: jax.Array) -> ViewGeometry:
    """From a table with paths, and the client's angles [F, 4]."""
    feet = players.path.swapaxes(1, 2)
    others = players.states.alive & (jnp.arange(game.players) != slot)
    return ViewGeometry(geometry.camera(feet[:, :, slot], yaw, pitch, game.eye_height), feet, others)


def visible(game: Game, view: ViewGeometry, depth: jax.Array) -> jax.Array:
    """Who is visible [F, P], in any video frame, against `depth` [F, 4, rows, columns]."""
    test = jax.vmap(jax.vmap(functools.partial(visibility.visible_players, game)))
    return test(view.cameras, depth, view.feet).any(1) & view.others


def reproject_depth(game: Game, seen: ViewGeometry, depth: jax.Array, target: ViewGeometry) -> jax.Array:
    """The `depth` of frames already seen, moved into the cameras of a block that is not generated yet."""
    cameras, depth, viewers = (jax.lax.collapse(x, 0, 2) for x in (seen.cameras, depth, target.cameras))
    moved = z_buffers.seen_from(game, cameras, depth, viewers)
    return jnp.where(jnp.isfinite(moved), moved, jnp.nan).reshape(*target.cameras.shape[:2], *depth.shape[1:])
