"""Turning one player's tick table into its states and controls for each video frame.

A frame owns the ticks that lead up to it: those after the frame before, up to and including its own.
"""

from typing import NamedTuple

import jax
import numpy as np

from wc_jax.data.ticks import MAX_GAP_LOOSE, MAX_GAP_STRICT, Ticks
from wc_jax.errors import InputError
from wc_jax.game import TURN_UNIT, Game
from wc_jax.world.controls import encode_turn
from wc_jax.world.players import PlayerState, TickInput


class MisalignedError(InputError):
    """Too many ticks are missing in a segment of a recording. The rest of the recording may be fine."""


class PlayerFrames(NamedTuple):
    """One player's states and controls during T video frames.

    After the end of its tick table, the player is dead, keeps its last pose and has controls of zero.
    """

    states: PlayerState  # [T]
    buttons: np.ndarray  # [T, buttons]: held in any of the frame's ticks
    turns: np.ndarray  # [T, 2]: pitch and yaw, from `encode_turn`
    weapons: np.ndarray  # [T]
    ticks: TickInput  # [T, Q]


def frame_ends(game: Game, start: int, frames: int, span: int) -> np.ndarray:
    """Returns the tick offsets at which `frames` frames of `span` ticks end. The first is at source frame `start`."""
    return start * game.ticks_per_source_frame + span * np.arange(frames)


def owned_rows(
    ticks: Ticks, game: Game, ends: np.ndarray, span: int, gap: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the table's row for each tick of the frames that end at `ends`, [frames, span], and whether it exists.

    A missing tick has the row before it. It raises an error if these rows are more than `gap` ticks apart, unless `gap`
    is None.
    """
    if gap and len(ends) and not ticks.aligned(ends, span, gap):
        raise MisalignedError(f"{ticks.path}: ticks are missing between {ends[0]} and {ends[-1]}; use another segment")
    wanted = ends[:, None] + np.arange(1 - span, 1)
    rows = np.maximum(ticks.last_row(wanted), 0)
    exists = ticks.offsets[rows] == wanted
    return rows, exists


def _tick_input(ticks: Ticks, buttons: tuple[str, ...], rows: np.ndarray, exists: np.ndarray) -> TickInput:
    """Returns the input in these `rows` of the table, with zeros for a tick that does not exist."""
    held = ticks.buttons(buttons)[rows] * exists[..., None]
    return TickInput(held, ticks.turns[rows] * exists[..., None] / TURN_UNIT, exists)


def absent_player(game: Game, frames: int) -> PlayerFrames:
    """Returns the frames of a slot that nobody plays."""

    def zeros(*shape: int) -> np.ndarray:
        return np.zeros((frames, *shape), np.float32)

    buttons = len(game.buttons)
    ticks = TickInput(zeros(game.substeps, buttons), zeros(game.substeps, 2), zeros(game.substeps).astype(bool))
    return PlayerFrames(PlayerState.from_columns(zeros(6)), zeros(buttons), zeros(2), zeros().astype(np.int32), ticks)


def player_frames(
    ticks: Ticks, game: Game, start: int, frames: int, *, gap: float | None = MAX_GAP_LOOSE
) -> PlayerFrames:
    """Returns `frames` video frames from source frame `start` on. No break between ticks may be longer than `gap`."""
    ends = frame_ends(game, start, frames, game.substeps)
    covered = ticks.covered(ends, game.substeps, gap or MAX_GAP_LOOSE)
    rows, exists = owned_rows(ticks, game, ends[:covered], game.substeps, gap)
    inputs = _tick_input(ticks, game.buttons, rows, exists)
    turns = encode_turn((ticks.turns[rows] * exists[..., None]).sum(1))
    states = ticks.states[ticks.last_row(ends)]
    controls = inputs.buttons.max(1), turns, ticks.weapons[rows[:, -1]], inputs
    padded = jax.tree.map(lambda x: np.pad(x, [(0, frames - covered)] + [(0, 0)] * (x.ndim - 1)), controls)
    return PlayerFrames(states.replace(alive=states.alive & (np.arange(frames) < covered)), *padded)


def state_model_input(
    ticks: Ticks,
    game: Game,
    start: int,
    latent_frames: int,
    *,
    video_per_latent: int,
    gap: float | None = MAX_GAP_STRICT,
) -> np.ndarray:
    """Returns `Controls.state_input`. A missing tick is a row of zeros, and an error if `gap` forbids it."""
    span = video_per_latent * game.substeps
    rows, exists = owned_rows(ticks, game, frame_ends(game, start, latent_frames, span), span, gap)
    return np.asarray(_tick_input(ticks, game.state_model_buttons, rows, exists).columns())
