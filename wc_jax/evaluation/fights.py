"""Scores whether a view of a Doom deathmatch shows the flashes, the falls and the corpses that its recording shows.

Each is found by colour, in a part of the box where the player's state puts it.
"""

from typing import NamedTuple

import numpy as np

from wc_jax.data import raycast
from wc_jax.data.raycast import Mesh
from wc_jax.evaluation.detector import MIN_HEIGHT, SUITS, body_boxes
from wc_jax.game import Game
from wc_jax.world.players import PlayerState

MEASURES = "own_flashes", "flashes", "falls", "corpses"

_FALL_FRAMES = 4  # The video frames after a death within which it must show.
_BRIGHT = 0.9  # A flash has more red and green than this, and a white or yellow wall less.
_DARK = 0.3  # A corpse is darker than this, and the floor lighter.
_WEAPON_TOP = 0.72  # The viewer's own flash lies below this fraction of the picture.

# Left, top, right and bottom, as fractions of the picture or of a body's box.
_OWN_MUZZLE = 0.46, 0.76, 0.54, 0.86
_MUZZLE = -0.5, 0.1, 1.5, 0.55
_TRUNK = 0.1, 0.1, 0.9, 0.55
_GROUND = 0.2, 0.8, 0.8, 1.0


class _Shown(NamedTuple):
    """What each of T frames shows of the viewer's weapon [T], and of each player [T, P]."""

    own_flash: np.ndarray
    flash: np.ndarray
    standing: np.ndarray
    corpse: np.ndarray


def _filled(mask: np.ndarray, boxes: np.ndarray, part: tuple[float, ...]) -> np.ndarray:
    """Returns the fraction [T, P] of that `part` of each of the `boxes` [T, P, 4] which `mask` [T, H, W] fills."""
    frames, height, width = mask.shape
    corners = np.tile(boxes[..., :2], 2) + np.tile(boxes[..., 2:] - boxes[..., :2], 2) * part
    left, top, right, bottom = np.moveaxis(corners.round().clip(0, [width, height] * 2).astype(int), -1, 0)
    sums = np.pad(mask, ((0, 0), (1, 0), (1, 0))).cumsum(1, np.int32).cumsum(2, np.int32)
    t = np.arange(frames)[:, None]
    inside = sums[t, bottom, right] - sums[t, top, right] - sums[t, bottom, left] + sums[t, top, left]
    return inside / np.maximum((right - left) * (bottom - top), 1)


def _shown(game: Game, video: np.ndarray, boxes: np.ndarray) -> _Shown:
    red, green, blue = np.moveaxis(video, -1, 0) / np.float32(255)
    frames, height, width = red.shape
    bright = np.minimum(red, green) > _BRIGHT
    own_flash = _filled(bright, np.broadcast_to([0, 0, width, height], (frames, 1, 4)), _OWN_MUZZLE)[:, 0] > 0.2
    bright[:, round(_WEAPON_TOP * height) :] = False
    suits = np.any([SUITS[team.suit](red, green, blue) for team in game.teams if team.suit], 0)
    standing = _filled(suits, boxes, _TRUNK) > 0.1
    corpse = ~standing & (_filled(np.maximum(red, green) < _DARK, boxes, _GROUND) > 0.3)
    return _Shown(own_flash, _filled(bright, boxes, _MUZZLE) > 0.005, standing, corpse)


def _in_plain_sight(boxes: np.ndarray, visible: np.ndarray, height: int) -> np.ndarray:
    """Returns which players [T, P] are large enough to score, and have no other visible player beside them."""
    left, top, right, bottom = np.moveaxis(boxes, -1, 0)
    overlap = (left[..., None] < right[:, None]) & (right[..., None] > left[:, None]) & visible[:, None]
    return visible & (bottom - top >= MIN_HEIGHT * height) & (overlap.sum(-1) == 1)


def _f1(drawn: np.ndarray, true: np.ndarray) -> tuple[int, int]:
    return 2 * np.sum(drawn & true), drawn.sum() + true.sum()


def _falls(shown: _Shown, scored: np.ndarray, frames: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """Returns for each death whether the player is seen to stand shortly before it, and to lie shortly after."""
    around = (frames[:, None] + np.arange(-_FALL_FRAMES, _FALL_FRAMES + 1)).clip(0, len(scored) - 1), slots[:, None]
    stands = (shown.standing & scored)[around][:, :_FALL_FRAMES]
    return stands.any(1) & (shown.corpse & scored)[around][:, _FALL_FRAMES:].any(1)


def terms(
    game: Game, mesh: Mesh | None, video: np.ndarray, recorded: np.ndarray, states: PlayerState, slot: int
) -> np.ndarray:
    """Returns the numerator and the denominator [4, 2] of each of `MEASURES`, for the view of `slot`.

    Both videos are uint8 [T, height, width, 3], and the `states` [T, P] are the recorded ones.
    """
    alive = np.asarray(states.alive)
    share = raycast.screen_share(game, mesh, states.replace(alive=np.ones_like(alive)), slot)  # Of corpses too.
    boxes = body_boxes(game, states, slot, video.shape[1:3])
    drawn, true = (_shown(game, frames, boxes) for frames in (video, recorded))
    scored = _in_plain_sight(boxes, (share > 0) & alive[:, slot, None], video.shape[1])
    last_alive, victims = np.nonzero(alive[:-1] & ~alive[1:])
    falls, true_falls = (_falls(shown, scored, last_alive + 1, victims) for shown in (drawn, true))
    corpses = true.corpse & scored & ~alive
    return np.array(
        [
            _f1(drawn.own_flash, true.own_flash),
            _f1(drawn.flash[scored & alive], true.flash[scored & alive]),
            (falls[true_falls].sum(), true_falls.sum()),
            (drawn.corpse[corpses].sum(), corpses.sum()),
        ]
    )
