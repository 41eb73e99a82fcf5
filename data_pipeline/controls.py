"""From ticks to one player's states and controls for each video frame.

A frame owns the ticks that lead up to it: those after the frame before, up to and including its own.
"""

from typing import NamedTuple

import numpy as np

from data_pipeline.ticks import LOOSE, STRICT, Ticks
from wc_jax.errors import InputError
from wc_jax.game import TURN_UNIT, VIDEO_PER_LATENT, Game


class MisalignedError(InputError):
    """Too many ticks are missing in a stretch of a recording. The rest of it may be fine."""


class PlayerFrames(NamedTuple):
    """After the table's end, the pose stays, the player is dead and all controls are zero."""

    states: np.ndarray  # [T, 6]
    buttons: np.ndarray  # [T, buttons]: down in any owned tick
    turns: np.ndarray  # [T, 2]: pitch and yaw, encoded
    weapons: np.ndarray  # [T]
    substeps: np.ndarray  # [T, Q, buttons + 2]
    substep_valid: np.ndarray  # [T, Q]


def encode_turn(degrees: np.ndarray) -> np.ndarray:
    """A mu-law code in steps of 1/40 that reaches 1 at 20 degrees. Clipping it to 1 is the `clip` encoding."""
    level = np.log1p(2.7 * np.abs(degrees.astype(np.float64)) / 20) / np.log(3.7)
    return (np.round(40 * np.sign(degrees) * level) / 40).astype(np.float32)


def frame_ends(game: Game, start: int, frames: int, span: int) -> np.ndarray:
    """The tick offsets at which frames of `span` ticks end, from source frame `start` on."""
    return start * game.ticks_per_source_frame + span * np.arange(frames)


def owned_rows(
    ticks: Ticks, game: Game, ends: np.ndarray, span: int, gap: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each frame's row for each of its ticks [frames, span], and whether that row exists."""
    if gap and len(ends) and not ticks.aligned(ends, span, gap):
        raise MisalignedError(f"{ticks.path}: ticks are missing between {ends[0]} and {ends[-1]}; use another stretch")
    wanted = ends[:, None] + np.arange(1 - span, 1)
    rows = np.maximum(ticks.last_row(wanted), 0)
    exists = ticks.offsets[rows] == wanted
    for name in ticks.unknown_buttons(game):
        if ticks.held[name][rows[exists]].any():
            raise InputError(f"{ticks.path}: active holds the unknown button {name!r}; list it in the game's buttons")
    return rows, exists


def absent_player(game: Game, frames: int) -> PlayerFrames:
    buttons, q = len(game.buttons), game.substeps
    states, held, turns, substeps = (
        np.zeros((frames, *s), np.float32) for s in ([6], [buttons], [2], [q, buttons + 2])
    )
    return PlayerFrames(states, held, turns, np.zeros(frames, np.int32), substeps, np.zeros((frames, q), bool))


def player_frames(ticks: Ticks, game: Game, start: int, frames: int, gap: float | None = LOOSE) -> PlayerFrames:
    """`frames` video frames from source frame `start` on."""
    ends = frame_ends(game, start, frames, game.substeps)
    covered = ticks.covered(ends, game.substeps, gap or LOOSE)
    rows, exists = owned_rows(ticks, game, ends[:covered], game.substeps, gap)
    buttons, turns = (x[rows] * exists[..., None] for x in (ticks.buttons(game.buttons), ticks.turns))

    out = absent_player(game, frames)
    out.states[:] = ticks.states[ticks.last_row(ends)]
    out.states[covered:, 5] = 0
    out.buttons[:covered] = buttons.max(1)
    out.turns[:covered] = encode_turn(turns.sum(1))
    out.weapons[:covered] = ticks.weapons[rows[:, -1]]
    out.substeps[:covered] = np.concatenate([buttons, turns / TURN_UNIT], -1)
    out.substep_valid[:covered] = exists
    return out


def state_controls(ticks: Ticks, game: Game, start: int, latent_frames: int, gap: float | None = STRICT) -> np.ndarray:
    """The state model's controls [F, 4Q, all buttons + 3]: buttons in alphabetical order, turns, and a valid flag.

    A missing tick is a row of zeros, and an error if `gap` forbids it.
    """
    span = VIDEO_PER_LATENT * game.substeps
    rows, exists = owned_rows(ticks, game, frame_ends(game, start, latent_frames, span), span, gap)
    buttons = ticks.buttons(tuple(sorted(game.buttons + game.other_buttons)))
    columns = np.concatenate([buttons, ticks.turns / TURN_UNIT, np.ones_like(buttons[:, :1])], -1)
    return columns[rows] * exists[..., None]
