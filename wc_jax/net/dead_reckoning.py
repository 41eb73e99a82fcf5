"""The states of peers whose message for a block is late or lost, extrapolated from their last one."""

import functools

import jax
import jax.numpy as jnp

from wc_jax.client.closed_loop import extrapolate_block
from wc_jax.game import TURN_UNIT, Game
from wc_jax.geometry import wrap_degrees
from wc_jax.world.extrapolation import Kinematics
from wc_jax.world.players import TickInput
from wc_jax.world.table import History, PlayerTable


@functools.partial(jax.jit, static_argnums=0)
def extrapolate_peer(game: Game, last: PlayerTable, *, holding: bool) -> PlayerTable:
    """Returns the block after a player's `last` one, by the game's movement rule and without turning.

    With `holding`, it keeps the keys that were down for the whole last block, and otherwise none. Holding on to a tap
    would be worse than letting go.
    """
    tick = TickInput(last.ticks.buttons.min((0, 1)) * holding, jnp.zeros(2), jnp.array(True))
    end = last.states[-1]
    still = PlayerTable(end, tick, last.weapons[-1], path=end.position)
    own = jax.tree.map(lambda row, rows: jnp.broadcast_to(row, rows.shape), still, last)
    if game.movement is None:
        return own
    velocity = game.fps * (end.position - jax.lax.collapse(last.path, 0, 2)[-2:][0])  # It is 0 after a single frame.
    body = Kinematics(end.position, velocity, held=jnp.array(int(game.tick_rate)), flight=jnp.array(0))
    return extrapolate_block(game, body, (end.yaw, end.pitch), own)[1]


def with_missed_turns(game: Game, table: PlayerTable, before: History, slot: jax.Array) -> PlayerTable:
    """Adds the turns of lost messages to the other players' first tick, since a client sums turns to get angles."""
    reached = jnp.stack([before.pitch[-1], before.yaw[-1]], -1) + table.turns(game)[0].sum(-2)
    published = jnp.stack([table.states.pitch[0], table.states.yaw[0]], -1)
    missed = wrap_degrees(published - reached).at[slot].set(0)
    return table.replace(ticks=table.ticks.replace(turn=table.ticks.turn.at[0, :, 0].add(missed / TURN_UNIT)))
