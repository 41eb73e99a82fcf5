"""Whom a shot hits, judged from the published states and from what the shooter knows of the walls."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from wc_jax.arrays import Array
from wc_jax.game import Game
from wc_jax.game.combat import NOBODY
from wc_jax.world.floor import Floor
from wc_jax.world.walls import Walls

_PROBES = 256  # The points along a line at which it is tested for a wall.
_GRAZE = 1 / 32  # The room that a line needs, in body widths, because a floor's table rounds the walls' corners.


def is_clear(game: Game, walls: Walls | Floor, start: Float[Array, "2"], end: Float[Array, "2"]) -> jax.Array:
    """Returns whether no wall lies between two points of the floor plan."""
    points = start + jnp.linspace(0, 1, _PROBES)[:, None] * (end - start)
    if isinstance(walls, Floor):  # Its edge is half a body away from the walls.
        return jax.vmap(walls.at)(points).min() > (_GRAZE - 0.5) * game.body_width
    return walls.at(points / game.body_width).min() > 0


def _distances(game: Game, eye: Array, aim: Array, feet: Float[Array, "P 3"]) -> jax.Array:
    """Returns how far along a ray each body begins, or infinity if the ray misses it. Bodies are upright boxes."""
    half = game.body_width / 2
    corners = np.array([[-half, -half, 0], [half, half, game.body_height]], np.float32)
    crossings = (feet[:, None] + corners - eye) / jnp.where(aim == 0, 1e-9, aim)
    enters = crossings.min(1).max(-1)
    leaves = crossings.max(1).min(-1)
    return jnp.where((enters <= leaves) & (enters > 0), enters, jnp.inf)


def _first_in_line(game: Game, walls: Walls | Floor, eye: Array, aim: Array, feet: Array, others: Array) -> jax.Array:
    distances = jnp.where(others, _distances(game, eye, aim, feet), jnp.inf)
    nearest = distances.min()
    impact = eye + jnp.minimum(nearest, game.far) * aim
    return jnp.where((nearest < game.far) & is_clear(game, walls, eye[:2], impact[:2]), distances.argmin(), NOBODY)


def victims(
    game: Game,
    walls: Walls | Floor,
    slot: Array | int,
    cameras: Float[Array, "T 4 4"],
    feet: Float[Array, "1+T P 3"],
    *,
    others: Bool[Array, "T P"],
    targets: Bool[Array, "T P"],
) -> Int[jax.Array, " T"]:
    """Returns whom the shooter in `slot` hurts in each video frame, or `NOBODY`. `feet` begin one frame earlier.

    All `others` stop a shot, and it hurts only `targets`. In a frame without a shot there are none.
    """
    assert game.combat is not None
    steps = jnp.diff(feet, axis=0)
    has_walked = jnp.linalg.norm(steps, axis=-1, keepdims=True) <= game.speed_limit / game.fps  # And not respawned.
    back = game.combat.lag * steps * has_walked
    eyes = cameras[:, :3, 3] - back[:, slot]
    first = jax.vmap(functools.partial(_first_in_line, game, walls))(eyes, cameras[:, :3, 2], feet[1:] - back, others)
    return jnp.where(jnp.take_along_axis(targets, first[:, None], 1)[:, 0], first, NOBODY)
