"""The states of peers whose message for a block is late or lost, extrapolated and later corrected."""

import functools

import jax
import jax.numpy as jnp

from wc_jax.client.closed_loop import extrapolate_block
from wc_jax.game import TURN_UNIT, Game
from wc_jax.world.extrapolation import MAX_HASTE, Kinematics
from wc_jax.world.floor import Floor
from wc_jax.world.geometry import wrap_degrees
from wc_jax.world.players import TickInput
from wc_jax.world.table import History, PlayerTable

_FARTHEST_GLIDE = 8.0  # In body widths. A player who is drawn farther from where it is jumps there.
_SLIDES = 3  # Parts of a step, so that none reaches deep into a wall.


@functools.partial(jax.jit, static_argnums=0)
def extrapolate_peer(game: Game, last: PlayerTable, floor: Floor | None = None, *, holding: bool) -> PlayerTable:
    """Returns the block after a player's `last` one, by the game's movement rule and without turning.

    With `holding`, it keeps the keys that were down for the whole last block, and otherwise none. Holding on to a tap
    would be worse than letting go.
    """
    tick = TickInput(last.ticks.buttons.min((0, 1)) * holding, jnp.zeros(2), jnp.array(True))
    end = last.states[-1]
    still = PlayerTable(end, tick, last.weapons[-1], path=end.position, path_alive=end.alive)
    own = jax.tree.map(lambda row, rows: jnp.broadcast_to(row, rows.shape), still, last)
    if game.movement is None:
        return own
    velocity = game.fps * (end.position - jax.lax.collapse(last.path, 0, 2)[-2:][0])  # It is 0 after a single frame.
    body = Kinematics(end.position, velocity, held=jnp.array(int(game.tick_rate)), flight=jnp.array(0))
    return extrapolate_block(game, body, (end.yaw, end.pitch), own, walls=floor)[1]


def with_missed_turns(game: Game, table: PlayerTable, before: History, slot: jax.Array) -> PlayerTable:
    """Adds the turns of lost messages to the other players' first tick, since a client sums turns to get angles."""
    reached = jnp.stack([before.pitch[-1], before.yaw[-1]], -1) + table.turns(game)[0].sum(-2)
    published = jnp.stack([table.states.pitch[0], table.states.yaw[0]], -1)
    missed = wrap_degrees(published - reached).at[slot].set(0)
    return table.replace(ticks=table.ticks.replace(turn=table.ticks.turn.at[0, :, 0].add(missed / TURN_UNIT)))


def _glide(game: Game, floor: Floor | None, drawn: jax.Array, path: jax.Array) -> jax.Array:
    """Returns the path [T, 3] of a player who was last `drawn` somewhere, and hurries from there to join `path`."""
    assert game.movement is not None
    longest = (1 + MAX_HASTE) * game.movement.top_speed(game.tick_rate) / game.fps

    def follow(position: jax.Array, goal: jax.Array) -> tuple[jax.Array, jax.Array]:
        gap = jnp.linalg.norm(goal - position)
        step = (goal - position)[:2] * longest / jnp.maximum(gap, longest)
        near = position[:2] + step
        if floor:
            near = jax.lax.fori_loop(0, _SLIDES, lambda _, x: x + floor.slide(x, step / _SLIDES), position[:2])
        position = jnp.where((gap <= longest) | (gap > _FARTHEST_GLIDE * game.body_width), goal, goal.at[:2].set(near))
        return position, position

    return jax.lax.scan(follow, drawn, path)[1]


@functools.partial(jax.jit, static_argnums=0)
def joined_up(
    game: Game, table: PlayerTable, before: PlayerTable, slot: int, floor: Floor | None, *, glides: bool
) -> PlayerTable:
    """Returns `table` so that the other players go on from where the client drew them in the block `before`.

    What it drew may have been a guess, or a plan that has since changed. Only if the blocks follow each other in time
    is it true that a player `glides`, and one who respawns never does.
    """
    assert before.history is not None
    table = with_missed_turns(game, table, before.history, jnp.asarray(slot))
    if game.movement is None:
        return table
    by_frame = table.path.swapaxes(1, 2)
    paths = jax.vmap(functools.partial(_glide, game, floor), (0, 1), 1)(
        before.states.position[-1], jax.lax.collapse(by_frame, 0, 2)
    )
    is_other = glides & (jnp.arange(game.players) != slot) & before.states.alive[-1]
    path = jnp.where(is_other[:, None, None], paths.reshape(by_frame.shape).swapaxes(1, 2), table.path)
    return table.replace(states=table.states.replace(position=path[:, :, -1]), path=path)
