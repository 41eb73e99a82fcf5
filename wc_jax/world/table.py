"""The player table: every player's state and input, at the rate of latent frames."""

import functools

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from wc_jax.arrays import Array
from wc_jax.game import TURN_UNIT, Game
from wc_jax.world.geometry import wrap_degrees
from wc_jax.world.players import PlayerState, TickInput

MAX_FRAMES_DEAD = 32
_ABSENT_DEPTH = 100  # How far below the map absent players are, in multiples of `Game.far`.


class History(flax.struct.PyTreeNode):
    """The part of the table that depends on the whole round so far. Its fields start with [F, P].

    It cannot be recovered from a window, whose frames need not be consecutive.
    """

    yaw: Array
    pitch: Array
    corpse: Array  # Whether the player has died in this round and is still dead.
    frames_dead: Array
    last_alive_at: Float[Array, "F P 3"]


class PlayerTable(flax.struct.PyTreeNode):
    """The states and inputs of P players during F latent frames. One player's rows of it have no P axis."""

    states: PlayerState  # [F, P], at the last video frame of each latent frame
    ticks: TickInput  # [F, P, VQ]
    weapons: Int[Array, "F P"]
    history: History | None = None
    path: Float[Array, "F P V 3"] = None  # The position in each video frame. It is None in training.
    path_alive: Bool[Array, "F P V"] = None  # Whether the player is alive in each of them.

    def without_path(self) -> "PlayerTable":
        """Returns the table as training has it."""
        return self.replace(path=None, path_alive=None)

    def with_still_path(self, video_per_latent: int) -> "PlayerTable":
        """Returns the table with a path on which each video frame has the state of its latent frame."""
        states = jax.tree.map(lambda x: x[:, :, None].repeat(video_per_latent, 2), self.states)
        return self.replace(path=states.position, path_alive=states.alive)

    def turns(self, game: Game) -> Array:
        """Returns the degrees of pitch and yaw that each player turns in each video frame, [F, P, V, 2]."""
        turn = self.ticks.turn
        return TURN_UNIT * turn.reshape(*turn.shape[:-2], -1, game.substeps, 2).sum(-2)

    def held(self, game: Game, button: str) -> jax.Array:
        """Returns the fraction [F, P] of the valid ticks in which `button` is down."""
        down = self.ticks.buttons[..., game.buttons.index(button)] > 0.5
        return down.sum(-1) / jnp.maximum(self.ticks.valid.sum(-1), 1)

    def heights(self, game: Game) -> jax.Array:
        """Returns the height [F, P] of each body, which is lower while it crouches."""
        crouched = self.held(game, game.crouch_button) if game.crouch_button else jnp.zeros(self.weapons.shape)
        return game.body_height - (game.body_height - game.crouch_height) * crouched


def by_latent_frame(rows: Array, video_per_latent: int) -> np.ndarray:
    """Groups the rows [T, ...] of video frames as [F, V, ...]. Latent frame 0 repeats its one row."""
    index = np.maximum(np.arange(1 - video_per_latent, len(rows)), 0)
    return np.take(rows, index.reshape(-1, video_per_latent), 0)


def from_video_frames(states: PlayerState, ticks: TickInput, weapons: np.ndarray, video_per_latent: int) -> PlayerTable:
    """Returns the table of `states` [T, P], `ticks` [T, P, Q] and `weapons` [T, P], which start at frame 0."""

    def join_ticks(x: np.ndarray) -> np.ndarray:
        grouped = by_latent_frame(x, video_per_latent).swapaxes(1, 2)
        return grouped.reshape(*grouped.shape[:2], video_per_latent * x.shape[2], *x.shape[3:])

    last = slice(None, None, video_per_latent)
    path, alive = (by_latent_frame(x, video_per_latent).swapaxes(1, 2) for x in (states.position, states.alive))
    table = PlayerTable(states[last], jax.tree.map(join_ticks, ticks), weapons[last].astype(np.int32))
    return table.replace(path=path, path_alive=alive)


def video_states(game: Game, table: PlayerTable) -> PlayerState:
    """Returns the states [FV, P] in every video frame, found by undoing the turns before a latent frame's end."""
    turns = np.asarray(table.turns(game))
    pitch_to_come, yaw_to_come = np.moveaxis(turns.sum(2, keepdims=True) - turns.cumsum(2), -1, 0)
    states = PlayerState(
        position=table.path,
        yaw=wrap_degrees(table.states.yaw[..., None] - yaw_to_come),
        pitch=(table.states.pitch[..., None] - pitch_to_come).clip(-game.pitch_limit, game.pitch_limit),
        alive=table.path_alive,
    )
    return jax.tree.map(lambda x: np.concatenate(x.swapaxes(1, 2)), states)


def video_angles(game: Game, yaw: jax.Array, pitch: jax.Array, turns: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns yaw and pitch [T, ...] after each of `turns` [T, ..., 2]. The pitch is clipped after every turn."""

    def look(pitch: jax.Array, turn: jax.Array) -> tuple[jax.Array, jax.Array]:
        pitch = jnp.clip(pitch + turn, -game.pitch_limit, game.pitch_limit)
        return pitch, pitch

    pitch_turns, yaw_turns = jnp.unstack(turns, axis=-1)
    return wrap_degrees(yaw + jnp.cumsum(yaw_turns, 0)), jax.lax.scan(look, pitch, pitch_turns, unroll=4)[1]


def summed_angles(game: Game, table: PlayerTable) -> tuple[jax.Array, jax.Array]:
    """Returns yaw and pitch [F, P] as frame 0's plus the turns since. Frame 0's own turn precedes the window."""
    pitch_turned, yaw_turned = jnp.unstack(jnp.cumsum(jnp.asarray(table.turns(game)).sum(-2).at[0].set(0), 0), axis=-1)
    return table.states.yaw[0] + yaw_turned, table.states.pitch[0] + pitch_turned


@functools.partial(jax.jit, static_argnums=0)
def with_history(game: Game, table: PlayerTable, before: PlayerTable | None = None) -> PlayerTable:
    """Returns `table` with its `History`, which goes on from the last frame of `before` or else starts a round."""
    turns = table.turns(game)
    if before is None:
        first = table.states[0]
        nobody = jnp.zeros(first.shape, bool)
        pitch = jnp.clip(first.pitch, -game.pitch_limit, game.pitch_limit)
        start = History(first.yaw, pitch, nobody, jnp.zeros_like(first.yaw), first.position), nobody
        turns = turns.at[0].set(0)
    else:
        start = jax.tree.map(lambda x: x[-1], (before.history, before.states.alive))

    def advance(carry: tuple[History, jax.Array], frame: tuple) -> tuple[tuple[History, jax.Array], History]:
        last, was_alive = carry
        turn, state = frame
        yaw, pitch = video_angles(game, last.yaw, last.pitch, turn.swapaxes(0, 1))
        history = History(
            yaw=yaw[-1],
            pitch=pitch[-1],
            corpse=~state.alive & (was_alive | last.corpse),
            frames_dead=jnp.where(state.alive, 0, jnp.minimum(last.frames_dead + 1, MAX_FRAMES_DEAD)),
            last_alive_at=jnp.where(state.alive[:, None], state.position, last.last_alive_at),
        )
        return (history, state.alive), history

    return table.replace(history=jax.lax.scan(advance, start, (turns, table.states))[1])


def absent(game: Game, like: PlayerTable) -> PlayerTable:
    """Returns a table of the shape of `like`, whose players cannot be seen from anywhere.

    They are alive and far below the map, because a dead player would leave a corpse.
    """
    empty = jax.tree.map(np.zeros_like, like)
    position = np.array([0, 0, -_ABSENT_DEPTH * game.far], np.float32)
    states = empty.states.replace(position=empty.states.position + position, alive=~empty.states.alive)
    return empty.replace(states=states, path=empty.path + position, path_alive=~empty.path_alive)


def in_play(game: Game, states: PlayerState, slot: int) -> np.ndarray:
    """Returns which of `states` [..., P] are alive and not `absent`, judged by their height relative to `slot`."""
    height = states.position[..., 2]
    return (np.abs(height - height[..., slot, None]) < game.far) & states.alive
