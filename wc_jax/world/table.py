"""The player table: every player's state and controls at the rate of latent frames."""

import functools

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.arrays import Array
from wc_jax.game import TURN_UNIT, VIDEO_PER_LATENT, Game
from wc_jax.geometry import wrap_degrees

MAX_FRAMES_DEAD = 32


class History(flax.struct.PyTreeNode):
    """What depends on the whole round so far, and so cannot be recovered from a gathered window. All are [F, P]."""

    yaw: Array
    pitch: Array
    corpse: Array
    frames_dead: Array
    last_alive_at: Array  # [F, P, 3]


class PlayerTable(flax.struct.PyTreeNode):
    states: Array  # [F, P, 6]: x, y, z, yaw, pitch, alive, at the frame's last video frame
    substeps: Array  # [F, P, 4Q, buttons + 3]: buttons, pitch and yaw turns in TURN_UNITs, valid; zero if invalid
    weapons: Array  # [F, P]
    history: History | None = None
    path: Array = None  # [F, P, 4, 3]: the position in each video frame. Training does without.

    @property
    def positions(self) -> jax.Array:
        return self.states[..., :3]

    @property
    def alive(self) -> jax.Array:
        return self.states[..., 5] > 0.5

    @property
    def turns(self) -> jax.Array:
        """Degrees of pitch and yaw in each video frame, [F, P, 4, 2]."""
        turns = self.substeps[..., -3:-1]
        return TURN_UNIT * turns.reshape(*turns.shape[:-2], VIDEO_PER_LATENT, -1, 2).sum(-2)

    def held(self, game: Game, button: str) -> jax.Array:
        """The share [F, P] of valid substeps in which `button` is down."""
        down = self.substeps[..., game.buttons.index(button)] > 0.5
        return down.sum(-1) / jnp.maximum(self.substeps[..., -1].sum(-1), 1)

    def heights(self, game: Game) -> jax.Array:
        crouched = self.held(game, game.crouch_button) if game.crouch_button else jnp.zeros(self.weapons.shape)
        return game.body_height - (game.body_height - game.crouch_height) * crouched


def by_latent_frame(rows: np.ndarray) -> np.ndarray:
    """Rows [T, ...] for video frames, as [F, 4, ...]. Latent frame 0 repeats its one row."""
    index = np.maximum(np.arange(1 - VIDEO_PER_LATENT, len(rows)), 0)
    return rows[index.reshape(-1, VIDEO_PER_LATENT)]


def fold(states: np.ndarray, substeps: np.ndarray, substep_valid: np.ndarray, weapons: np.ndarray) -> PlayerTable:
    """The table of rows given for each video frame: [T, P, 6], [T, P, Q, buttons + 2], [T, P, Q] and [T, P]."""
    valid = substep_valid[..., None] > 0.5
    rows = by_latent_frame(np.concatenate([np.where(valid, substeps, 0), valid], -1, dtype=np.float32)).swapaxes(1, 2)
    rows = rows.reshape(*rows.shape[:2], -1, rows.shape[-1])
    states, last = states.astype(np.float32), slice(None, None, VIDEO_PER_LATENT)
    path = by_latent_frame(states[..., :3]).swapaxes(1, 2)
    return PlayerTable(states[last], rows, weapons[last].astype(np.int32), path=path)


def video_angles(game: Game, yaw: jax.Array, pitch: jax.Array, turns: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Yaw and pitch [T, ...] after each of `turns` [T, ..., 2]. As in the engine, looking past the limit is lost."""

    def look(pitch: jax.Array, turn: jax.Array) -> tuple[jax.Array, jax.Array]:
        pitch = jnp.clip(pitch + turn, -game.pitch_limit, game.pitch_limit)
        return pitch, pitch

    return wrap_degrees(yaw + jnp.cumsum(turns[..., 1], 0)), jax.lax.scan(look, pitch, turns[..., 0], unroll=4)[1]


def summed_angles(table: PlayerTable) -> tuple[jax.Array, jax.Array]:
    """Yaw and pitch [F, P] as frame 0's plus the turns since. Frame 0's own turn precedes the window."""
    turned = jnp.cumsum(jnp.asarray(table.turns).sum(-2).at[0].set(0), 0)
    return table.states[0, :, 3] + turned[..., 1], table.states[0, :, 4] + turned[..., 0]


@functools.partial(jax.jit, static_argnums=0)
def with_history(game: Game, table: PlayerTable, before: PlayerTable | None = None) -> PlayerTable:
    """Integrates angles and deaths over `table`, going on from the last frame of `before` or starting a round."""
    turns = table.turns
    if before is None:
        _, _, _, yaw, pitch, _ = jnp.unstack(table.states[0], axis=-1)
        nobody, pitch = jnp.zeros(yaw.shape, bool), jnp.clip(pitch, -game.pitch_limit, game.pitch_limit)
        start = History(yaw, pitch, nobody, jnp.zeros_like(yaw), table.positions[0]), nobody
        turns = turns.at[0].set(0)
    else:
        start = jax.tree.map(lambda x: x[-1], (before.history, before.alive))

    def advance(carry: tuple[History, jax.Array], frame: tuple) -> tuple[tuple[History, jax.Array], History]:
        (last, was_alive), (turn, alive, position) = carry, frame
        yaw, pitch = video_angles(game, last.yaw, last.pitch, turn.swapaxes(0, 1))
        history = History(
            yaw=yaw[-1],
            pitch=pitch[-1],
            corpse=~alive & (was_alive | last.corpse),
            frames_dead=jnp.where(alive, 0, jnp.minimum(last.frames_dead + 1, MAX_FRAMES_DEAD)),
            last_alive_at=jnp.where(alive[:, None], position, last.last_alive_at),
        )
        return (history, alive), history

    return table.replace(history=jax.lax.scan(advance, start, (turns, table.alive, table.positions))[1])
