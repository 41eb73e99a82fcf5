"""Finds players by the colour of their suits, and matches them to where their states put them.

A match says "the right colour in the right place". It is not comparable with the paper's person detector. Its sizes are
stated for 64 x 48 frames, and grow with the frame, so the same players are scored at any size.
"""

import functools
from typing import NamedTuple

import cv2
import jax
import numpy as np

from wc_jax.game import Game
from wc_jax.world import geometry
from wc_jax.world.players import PlayerState

SUITS = {
    "green": lambda r, g, b: g - np.maximum(r, b) > 0.035,
    "red": lambda r, g, b: r - g - 2 * np.abs(g - b) > 0.06,
}
"""Whether pixels, with values from 0 to 1, have each suit's colour."""

MIN_HEIGHT = 1 / 6
"""The height of the smallest player that is scored, as a fraction of the picture's."""

_SIZE = (48, 64)  # The frame size for which the sizes in pixels below are stated.
_SMOOTHING = (3, 2)  # The box filter's height and width.
_MIN_BLOB = 2  # The area of the smallest blob.
_MIN_FILL = 0.3  # The fraction of its box that a scored player must fill.


class Counts(NamedTuple):
    """The players and the detections (blobs) in each frame of a view."""

    scored: np.ndarray  # [T, P]
    rendered: np.ndarray  # [T, P]: scored players that a blob matches
    blobs: np.ndarray  # [T]
    unmatched: np.ndarray  # [T]: blobs that match no visible player


@functools.partial(jax.jit, static_argnums=(0, 3))
def _boxes(game: Game, states: PlayerState, slot: int, size: tuple[int, int]) -> jax.Array:
    cameras = states[:, slot].camera(game)
    tan_half_fov = game.tan_half_fov
    bodies = geometry.project_bodies(cameras, states.position, game.body_height, tan_half_fov, size)
    return bodies.boxes(game.body_width / game.body_height * (size[1] / game.tan_h) / (size[0] / game.tan_v))


def body_boxes(game: Game, states: PlayerState, slot: int, size: tuple[int, int]) -> np.ndarray:
    """Returns left, top, right and bottom [T, P, 4] of each player in the view of `slot`, given `states` [T, P]."""
    return np.asarray(_boxes(game, states, slot, size))


def _blob_centres(mask: np.ndarray) -> np.ndarray:
    """Returns the column and the row [n, 2] of the centre of each large enough blob in `mask`."""
    _, _, statistics, centres = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=4)
    return (centres[1:] + 0.5)[statistics[1:, cv2.CC_STAT_AREA] >= _MIN_BLOB * mask.size / np.prod(_SIZE)]


def count_players(
    game: Game, video: np.ndarray, states: PlayerState, *, teams: np.ndarray, slot: int, share: np.ndarray
) -> Counts:
    """Counts the players in uint8 `video` [T, height, width, 3], the view of `slot`.

    `share` [T, P] is the fraction of the real frame that each player fills. The dead are not scored, and a blob that
    matches only one of them is not counted.
    """
    size = video.shape[1], video.shape[2]
    boxes = body_boxes(game, states, slot, size)
    centres = (boxes[..., :2] + boxes[..., 2:]) / 2
    extent = boxes[..., 2:] - boxes[..., :2]
    scored = (extent[..., 1] >= MIN_HEIGHT * size[0]) & (share * np.prod(size) >= _MIN_FILL * extent.prod(-1))
    rows, columns = np.maximum(np.multiply(_SMOOTHING, size) // _SIZE, 1).tolist()

    counts = Counts(*np.zeros((2, *scored.shape), bool), *np.zeros((2, len(video)), int))
    for t, frame in enumerate(video):
        colours = cv2.split(cv2.blur(frame / np.float32(255), (columns, rows), borderType=cv2.BORDER_REFLECT))
        for team in game.teams:
            if team.suit is None:
                continue
            members = (teams == team.id) & states.alive[t] & (share[t] > 0)
            fallen = (teams == team.id) & ~states.alive[t]
            gaps = np.abs(_blob_centres(SUITS[team.suit](*colours))[:, None] - centres[t])
            near = (gaps <= extent[t] * (1, 0.5)).all(-1)  # A body's width across, half its height up.
            matches = near[near[:, members].any(1) | ~near[:, fallen].any(1)][:, members]
            counts.scored[t, members] = scored[t, members]
            counts.rendered[t, members] = matches.any(0) & scored[t, members]
            counts.blobs[t] += len(matches)
            counts.unmatched[t] += (~matches.any(1)).sum()
    return counts
