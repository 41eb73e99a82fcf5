"""The paper's entity criterion: whether a person detector finds players where their states put them, and only there."""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from wc_jax.evaluation.detector import Counts
from wc_jax.game import Game
from wc_jax.world import geometry
from wc_jax.world.players import PlayerState

_ASPECT = 0.45  # A box's width over its height.
_MARGIN = 0.15  # How far outside the frame a box may lie, as a fraction of the frame's side.
_FORBIDDEN = 1e6  # The cost of a pair that may not be matched.

Detections = list[np.ndarray]
"""For each frame, [n, 5]: left, top, right, bottom and confidence."""


@dataclasses.dataclass(frozen=True)
class Criterion:
    """The thresholds at which a detection counts and matches a player."""

    size: tuple[int, int]  # A frame's height and width.
    confidence: float = 0.05
    radius: float = 1.0  # How far a detection may be from its player, in box widths.
    min_side: float = 24.0  # In pixels. Smaller boxes are not scored.


class EntityResult(NamedTuple):
    """The counts of one view, and the intermediate results behind them."""

    counts: Counts
    boxes: np.ndarray  # [T, P, 4], from the given states; NaN where there is none
    confirmed: np.ndarray  # [T, P]: something is detected at the recorded box
    recording_hits: np.ndarray  # [T, P]: a detection in the recording is assigned to the player
    crowding: np.ndarray  # [T]: how many visible players are large enough to score


def player_boxes(game: Game, states: PlayerState, slot: int, size: tuple[int, int]) -> np.ndarray:
    """Returns each player's unclipped box [T, P, 4] in the view of `slot`, or NaN where it has none."""
    cameras = np.asarray(states[:, slot].camera(game), float)[:, None]
    feet_and_heads = np.stack([states.position, states.position + np.array([0, 0, game.body_height])])
    ends = geometry.project(cameras, feet_and_heads, (game.tan_h, game.field_tan_v))
    (_, column), rows = np.where(ends.in_front, ends.pixel(size), np.nan)
    half = _ASPECT * np.ptp(rows, axis=0) / 2
    boxes = np.stack([column - half, rows.min(0), column + half, rows.max(0)], -1)
    sides = np.array(size[::-1])
    near = (boxes[..., 2:] >= -_MARGIN * sides).all(-1) & (boxes[..., :2] <= (1 + _MARGIN) * sides).all(-1)
    alive = states.alive
    return np.where(
        (near & alive & alive[:, slot, None] & (np.arange(alive.shape[1]) != slot))[..., None], boxes, np.nan
    )


def _extent(boxes: np.ndarray) -> np.ndarray:
    """Returns the width and the height [..., 2] of boxes."""
    return np.maximum(boxes[..., 2:4] - boxes[..., :2], 0)


def _distances(boxes: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Returns the distances [m, n] between the centres of m `boxes` and n detections."""
    return np.linalg.norm((boxes[:, None, :2] + boxes[:, None, 2:4] - found[:, :2] - found[:, 2:4]) / 2, axis=-1)


def _confirmed(boxes: np.ndarray, found: Detections) -> np.ndarray:
    """Returns which `boxes` [T, P, 4] a detection overlaps enough, as a mask [T, P]."""
    rows = []
    for own, others in zip(boxes, found, strict=True):
        corners = np.maximum(own[:, None, :2], others[:, :2]), np.minimum(own[:, None, 2:], others[:, 2:4])
        shared = _extent(np.concatenate(corners, -1)).prod(-1)
        a = _extent(own).prod(-1)[:, None]
        b = _extent(others).prod(-1)
        rows.append(((shared > 0) & ((shared >= 0.3 * (a + b - shared)) | (shared >= 0.55 * np.minimum(a, b)))).any(1))
    seen = np.array(rows)
    frames = np.arange(len(rows))[:, None]
    last = np.maximum.accumulate(np.where(seen, frames, -np.inf))
    following = np.minimum.accumulate(np.where(seen, frames, np.inf)[::-1])[::-1]
    return (following - last <= 3) & ~np.isnan(boxes[..., 0])  # Gaps of one or two frames are filled.


def _matched(boxes: np.ndarray, chosen: np.ndarray, found: Detections, radius: float) -> np.ndarray:
    """Returns which of the `chosen` players [T, P] get a detection in a one-to-one assignment."""
    hits = np.zeros_like(chosen)
    extent = _extent(boxes)
    for frame, others in enumerate(found):
        players = np.flatnonzero(chosen[frame] & (extent[frame].prod(-1) > 0))
        cost = _distances(boxes[frame, players], others) / extent[frame, players, :1]
        rows, columns = linear_sum_assignment(np.where(cost <= radius, cost, _FORBIDDEN))
        hits[frame, players[rows]] = cost[rows, columns] <= radius
    return hits


def judge(
    game: Game,
    rule: Criterion,
    slot: int,
    *,
    gate: np.ndarray,
    recorded: tuple[PlayerState, Detections],
    generated: tuple[PlayerState, Detections],
) -> EntityResult:
    """Counts the scored, rendered and unmatched players in the view of `slot`.

    `recorded` and `generated` each hold a video's states [T, P] and its detections. `gate` [T, P] says who was labelled
    visible. A player is scored only if the detector also finds it in the recording.
    """
    true_boxes, boxes = (player_boxes(game, states, slot, rule.size) for states, _ in (recorded, generated))
    in_recording, in_video = (
        [
            rows[(rows[:, 4] >= rule.confidence) & alive]
            for rows, alive in zip(found, recorded[0].alive[:, slot], strict=True)
        ]
        for _, found in (recorded, generated)
    )
    true_clipped, clipped = (x.clip(0, rule.size[::-1] * 2) for x in (true_boxes, boxes))
    confirmed = _confirmed(true_clipped, in_recording)
    recording_hits = _matched(true_clipped, confirmed, in_recording, rule.radius)
    large = gate & (np.sqrt(_extent(clipped).prod(-1)) >= rule.min_side)
    scored = large & recording_hits
    tallies = []
    for given, gated, real, drawn in zip(boxes, gate, in_recording, in_video, strict=True):
        expected, drawn = (
            x[_extent(x).min(-1) >= rule.min_side] for x in (np.concatenate([real[:, :4], given[gated]]), drawn)
        )
        near = _distances(expected, drawn) <= rule.radius * np.maximum(_extent(expected)[:, :1], _extent(drawn)[:, 0])
        tallies.append((len(drawn), np.sum(~near.any(0))))
    rendered = scored & _matched(clipped, gate & confirmed, in_video, rule.radius)
    return EntityResult(Counts(scored, rendered, *np.array(tallies).T), boxes, confirmed, recording_hits, large.sum(1))
