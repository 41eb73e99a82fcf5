"""Columns of the player table for peers whose message for a block is late, lost or never coming."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.client.closed_loop import plan
from wc_jax.game import TURN_UNIT, Game
from wc_jax.geometry import wrap_degrees
from wc_jax.world.extrapolation import Body
from wc_jax.world.table import History, PlayerTable

_BELOW = 100  # In the game's far distances.


@functools.partial(jax.jit, static_argnums=0)
def carried_on(game: Game, last: PlayerTable, holding: bool) -> PlayerTable:
    """The block after a player's `last`, by the movement rule: without turning, and `holding` its keys or none.

    Only keys that were down for the whole block count. Holding on to a tap would be worse than letting go.
    """
    keys = last.substeps.min((0, 1)).at[:-3].multiply(holding).at[-3:].set(jnp.array([0, 0, 1]))
    still = PlayerTable(last.states[-1], keys, last.weapons[-1], path=last.path[-1, -1])
    own = jax.tree.map(lambda row, rows: jnp.broadcast_to(row, rows.shape), still, last)
    if game.movement is None:
        return own
    velocity = game.fps * (last.path[-1, -1] - last.path[-1, -2])
    body = Body(last.path[-1, -1], velocity, jnp.array(int(game.tick_rate)), jnp.array(0))
    return plan(game, body, History(last.states[-1, 3], last.states[-1, 4], None, None, None), own)[1]


def absent(game: Game, like: PlayerTable) -> PlayerTable:
    """A player who is nowhere to be seen. It is alive and far below the map, because a dead one leaves a corpse."""
    row = np.array([0, 0, -_BELOW * game.far, 0, 0, 1], np.float32)
    states, path = np.broadcast_to(row, like.states.shape), np.broadcast_to(row[:3], like.path.shape)
    return PlayerTable(states, np.zeros_like(like.substeps), np.zeros_like(like.weapons), path=path)


def in_play(game: Game, states: np.ndarray, slot: int) -> np.ndarray:
    """Which of `states` [..., P, 6] are alive and not `absent`, as seen from `slot`."""
    return (np.abs(states[..., 2] - states[..., slot, None, 2]) < game.far) & (states[..., 5] > 0.5)


def realigned(table: PlayerTable, before: History, slot: jax.Array) -> PlayerTable:
    """A client sums the others' turns to know where they look. This adds what it has missed to their first tick."""
    reached = jnp.stack([before.pitch[-1], before.yaw[-1]], -1) + table.turns[0].sum(-2)
    missed = wrap_degrees(table.states[0, :, 4:2:-1] - reached).at[slot].set(0)
    return table.replace(substeps=table.substeps.at[0, :, 0, -3:-1].add(missed / TURN_UNIT))
