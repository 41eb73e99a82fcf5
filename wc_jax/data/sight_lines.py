"""Making visibility labels, by casting rays from an observer's eye at eleven probe points on each other player.

V is the number of source frames, which are the frames of the recorded video.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from wc_jax.data.raycast import Mesh
from wc_jax.data.ticks import Ticks
from wc_jax.game import Game
from wc_jax.world import geometry
from wc_jax.world.frames import stack
from wc_jax.world.players import PlayerState

# The probes on the head, shoulders, waist and legs, as fractions of the body's height and of half its width.
_UP = np.repeat([0.92, 0.72, 0.48, 0.24], [3, 3, 3, 2])
_ACROSS = np.array([-0.35, 0, 0.35, -0.8, 0, 0.8, -0.6, 0, 0.6, -0.45, 0.45])
_HEAD = slice(3)


class Tracks(NamedTuple):
    """Every player's state at each source frame, [V, P]."""

    states: PlayerState  # Nobody is alive once the round has ended.
    known: np.ndarray  # Whether the player is recorded at that frame, or is known to be dead.
    crouched: np.ndarray


class Probes(NamedTuple):
    """The results [V, P, 11] of an observer's rays at every player's probes. They are false unless `tested`."""

    tested: np.ndarray  # [V, P]: both players are alive, and the observer is not scoped
    projected: np.ndarray  # The probe is in the field of view.
    map_clear: np.ndarray  # It is in view, and the map does not hide it.
    clear: np.ndarray  # It is in view, and neither the map nor another player hides it.


def round_events(game: Game, ticks: Mapping[int, Ticks]) -> tuple[int, dict[int, int]]:
    """Returns the tick offset at which the round ends and, by slot, those at which players die.

    A player whose table stops before the round's end counts as dying there. A death that a respawn may undo is none.
    """
    end = max(table.offsets[-1] for table in ticks.values()) - game.ticks_after_round
    deaths = {}
    for slot, table in ticks.items():
        if not game.respawns and (dead := ~table.states.alive).any():
            deaths[slot] = table.offsets[dead.argmax()]
        elif table.offsets[-1] < end:
            deaths[slot] = table.offsets[-1] + 1
    return end, deaths


def tracks(game: Game, ticks: Mapping[int, Ticks], source_frames: int) -> Tracks:
    """Returns where every player is in each of the first `source_frames`."""
    now = game.ticks_per_source_frame * np.arange(source_frames)
    end, deaths = round_events(game, ticks)

    def track(slot: int) -> Tracks:
        if slot not in ticks:
            return Tracks(PlayerState.from_columns(np.zeros((source_frames, 6))), *np.zeros((2, source_frames), bool))
        table = ticks[slot]
        rows = table.last_row(now)
        dead = now >= deaths.get(slot, np.inf)
        present = (rows >= 0) & (now - table.offsets[rows] <= 1)
        states = table.states[rows]
        states = states.replace(alive=present & states.alive & ~dead & (now <= end))
        return Tracks(states, present | dead, present & (table.buttons((game.crouch_button or "",))[rows, 0] > 0))

    return stack(map(track, range(game.players)), 1)


def _distance_to_axis(start: np.ndarray, line: np.ndarray, bottom: np.ndarray, length: np.ndarray) -> np.ndarray:
    """Returns the distances between the line segments (`start`, `line`) and the vertical ones (`bottom`, `length`)."""
    offset = start - bottom
    along = -(offset * line)[..., :2].sum(-1) / np.maximum(np.square(line[..., :2]).sum(-1), 1e-12)
    height = (offset[..., 2] + along.clip(0, 1) * line[..., 2]).clip(0, length)
    offset = offset - height[..., None] * (0, 0, 1)
    nearest = offset + (-(offset * line).sum(-1) / np.square(line).sum(-1)).clip(0, 1)[..., None] * line
    nearest[..., 2] += height - (nearest[..., 2] + height).clip(0, length)
    return np.linalg.norm(nearest, axis=-1)


def cast_probes(game: Game, mesh: Mesh | None, players: Tracks, slot: int, scoped: np.ndarray) -> Probes:
    """Casts rays from the eye of the player in `slot` at the probes of every other living player.

    Players hide each other as upright capsules, and without a mesh nothing else hides them. Nothing is tested in the
    frames that are `scoped` [V].
    """
    radius = game.body_width / 2
    feet = players.states.position.astype(float)
    slots = np.arange(game.players)
    height = np.where(players.crouched, game.crouch_height, game.body_height)
    eyes = feet[:, slot] + (game.eye_height - game.body_height + height[:, slot, None]) * (0, 0, 1)
    towards = (feet - feet[:, slot, None])[..., :2]
    apart = np.linalg.norm(towards, axis=-1, keepdims=True)
    across = np.where(apart < 1e-6, (0, 1), towards[..., ::-1] * (-1, 1) / np.maximum(apart, 1e-6))
    offsets = np.concatenate([radius * _ACROSS[:, None] * across[:, :, None], (height[..., None] * _UP)[..., None]], -1)
    lines = feet[:, :, None] + offsets - eyes[:, None, None]

    viewer = players.states[:, slot]
    at_origin = np.asarray(geometry.camera(np.zeros_like(eyes), viewer.yaw, viewer.pitch, eye_height=0))
    in_view = geometry.project(at_origin[:, None, None], lines, (game.tan_h, game.field_tan_v)).in_view
    tested = players.states.alive & (viewer.alive & ~scoped)[:, None] & (slots != slot)
    projected = tested[..., None] & in_view

    def segments(chosen: np.ndarray, margin: float) -> tuple[np.ndarray, np.ndarray]:
        line = lines[chosen]
        trim = margin * line / np.linalg.norm(line, axis=-1, keepdims=True)
        return eyes[np.nonzero(chosen)[0]] + trim, line - 2 * trim

    map_clear = projected.copy()
    if mesh is not None:
        map_clear[projected] = mesh.cast(*segments(projected, 0.05))[0] > 1
    frame, target, _ = np.nonzero(map_clear)
    start, line = segments(map_clear, 0.5)
    gaps = _distance_to_axis(
        start[:, None], line[:, None], np.add(feet[frame], (0, 0, radius)), height[frame] - 2 * radius
    )
    clear = map_clear.copy()
    clear[map_clear] = ~(
        (gaps <= radius) & players.states.alive[frame] & (slots != slot) & (slots != target[:, None])
    ).any(1)
    return Probes(tested, projected, map_clear, clear)


def shows(probes: np.ndarray) -> np.ndarray:
    """Returns whether a player counts as visible, given its clear `probes` [..., 11]: one on the head, or any two."""
    return probes[..., _HEAD].any(-1) | (probes.sum(-1) >= 2)


def labels(probes: Probes, known: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the arrays [P, V] of a `visibility.npz`.

    A frame has no valid label unless every player's position in it is `known` [V, players]. Nor has a player who is out
    of view, or of whom only a single probe below the head is clear.
    """
    in_frustum = probes.projected.any(-1)
    valid = in_frustum & known.all(1, keepdims=True) & (shows(probes.clear) | ~probes.clear.any(-1))
    return {
        "_binary_visible": (valid & shows(probes.clear)).T,
        "_binary_eval_valid": valid.T,
        "_in_frustum": in_frustum.T,
        "_binary_offscreen": (probes.tested & ~in_frustum).T,
    }
