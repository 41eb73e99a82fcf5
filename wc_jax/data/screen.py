"""Making labels from a recording's video: when a flashbang blinds the player, and when it looks through a scope."""

import av
import numpy as np

from wc_jax.data import controls
from wc_jax.data.labels import Labels
from wc_jax.data.ticks import Ticks
from wc_jax.game import Game
from wc_jax.system import video

# Thresholds on the mean brightness, from 0 to 1, of a whole frame, of its corners and of its centre.
_FLASH = 0.85
_DARK_CORNERS = 0.04
_LIT_CENTRE = 0.08


def _corners(gray: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Returns the mean [4, ...] of each corner, `rows` by `columns` in size, of the images [..., height, width]."""
    sides = [(slice(size), slice(-size, None)) for size in (rows, columns)]
    return np.stack([gray[..., row, column].mean((-2, -1)) for row in sides[0] for column in sides[1]])


def scan(reader: video.Reader) -> tuple[np.ndarray, np.ndarray]:
    """Decodes a video of V source frames, and returns small gray frames [V, 36, 64] and a mask [V].

    The mask marks the frames that look scoped and their neighbours, in which visibility is not labelled.
    """
    small = []
    dark = []
    for frame in video.decode(*reader):
        luma = video.upright(frame, "gray")
        shown = av.VideoFrame.from_ndarray(np.ascontiguousarray(luma), "gray") if frame.rotation else frame
        small.append(shown.reformat(64, 36, "gray", interpolation="BICUBIC").to_ndarray())
        dark.append(_corners(luma, shown.height // 6, shown.width // 8).mean() < 0.25 * luma.mean())
    return np.reshape(small, (-1, 36, 64)), np.convolve([0, *dark, 0], np.ones(3), "valid") > 0


def flash_labels(gray: np.ndarray) -> Labels:
    """Returns the arrays of a `flash.npz`, chiefly each frame's brightness, given the gray frames from `scan`."""
    brightness = gray.mean((1, 2)) / 255
    constants = {"stride": np.array(1), "hot_threshold": np.array(_FLASH), "n_hot": np.sum(brightness > _FLASH)}
    return {"lum": brightness.astype(np.float16), **constants}


def _zoom_levels(game: Game, scoped: np.ndarray, held: np.ndarray, weapons: np.ndarray) -> np.ndarray:
    """Returns each frame's zoom level, by counting the presses of the zoom button. It is 0 unless the frame is
    `scoped`.
    """
    steps = {game.weapons.index(weapon): len(set(zooms)) for weapon, *zooms in game.zooms}
    level = 0
    levels = np.zeros(len(scoped), np.int8)
    for n, weapon in enumerate(weapons):
        if weapon not in steps:
            level = 0
        elif n and held[n] and not held[n - 1]:
            level = level + 1 if level < steps[weapon] else 0
        if n < len(scoped) - 1 and not scoped[max(n - 1, 0) : n + 2].any():
            level = 0
        levels[n] = level if scoped[n] else 0
    return levels


def scope_labels(game: Game, gray: np.ndarray, ticks: Ticks) -> Labels:
    """Returns the arrays of a `scope.npz`, given the gray frames from `scan`.

    A frame is scoped if its corners are dark and its centre is lit. The zoom level comes from the tick table.
    """
    corners = _corners(gray, 8, 8).max(0) / 255
    centre = gray[:, 14:22, 28:36].mean((1, 2)) / 255
    scoped = (corners < _DARK_CORNERS) & (centre > _LIT_CENTRE)
    span = game.ticks_per_source_frame
    covered = int(np.clip(ticks.offsets[-1] // span - 2, 0, len(gray)))
    held = np.zeros(len(gray), np.uint8)
    weapons = np.full(len(gray), -1, np.int16)
    if covered > 8:
        rows, exists = controls.owned_rows(ticks, game, controls.frame_ends(game, 0, covered, span), span, gap=None)
        held[:covered] = (ticks.buttons((game.zoom_button or "",))[rows, 0] * exists).max(1)
        weapons[:covered] = (ticks.weapons * ticks.weapon_named)[rows[:, -1]]
    return {
        "stride": np.array(1),
        "scoped_vis": scoped.astype(np.uint8),
        "level": _zoom_levels(game, scoped, held, weapons),
        "corner_max": corners.astype(np.float16),
        "center": centre.astype(np.float16),
        "attack2": held,
        "weapon_id": weapons,
        "ncov": np.array(covered),
    }
