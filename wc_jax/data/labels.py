"""Reading a recording's labels: who is visible, and whether the view is flashed or scoped."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from wc_jax.errors import InputError
from wc_jax.game import Game
from wc_jax.system.files import require_content
from wc_jax.world.controls import ObserverSignals
from wc_jax.world.table import by_latent_frame

Labels = Mapping[str, np.ndarray]
"""The arrays of a label file, by name."""

_SCOPE_SERIES = ("scoped_vis", "level", "corner_max", "center", "attack2", "weapon_id")


@contextlib.contextmanager
def open_archive(path: Path) -> Iterator[Labels]:
    """Opens an .npz file, whose arrays are read on demand. An error in reading it becomes an `InputError`."""
    require_content(path)
    try:
        with np.load(path, allow_pickle=False) as file:
            yield file
    except InputError:
        raise
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", None) or "it is no .npz archive of plain arrays"
        raise InputError(f"{path}: cannot be read ({cause}); record or copy it again") from None


def read_labels(path: Path, *required: str) -> Labels:
    """Reads all arrays of an .npz file, and raises an error if one of those `required` is missing."""
    with open_archive(path) as file:
        labels = dict(file)
    if missing := [name for name in required if name not in labels]:
        raise InputError(f"{path}: has no array {', '.join(missing)}; add it")
    return labels


def visibility(labels: Labels, source_frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns who is visible in `source_frames`, and whose label is known, both [T, P]. Unknown counts as hidden."""
    inside = source_frames < labels["_binary_visible"].shape[1]
    columns = np.where(inside, source_frames, 0)
    valid = (labels["_binary_eval_valid"][:, columns].astype(bool) & inside).T
    return labels["_binary_visible"][:, columns].T.astype(bool) & valid, valid


def _sample(curve: Labels, name: str, source_frames: np.ndarray, stride: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns the series `name` at `source_frames`, with 0 where it has no sample, and a mask of where it has one.

    `stride` is the number of source frames between samples, for labels that do not store their own.
    """
    stride = int(curve["stride"]) if "stride" in curve else stride
    if not stride or name not in curve:
        return np.zeros(len(source_frames)), np.zeros(len(source_frames), bool)
    index, rest = np.divmod(source_frames - int(curve.get("first_frame", 0)), stride)
    valid = (rest == 0) & (index >= 0) & (index < len(curve[name]))
    return np.where(valid, curve[name][np.where(valid, index, 0)], 0), valid


def observer_signals(
    flash: Labels, scope: Labels, source_frames: np.ndarray, length: int, *, video_per_latent: int
) -> ObserverSignals:
    """Returns the flash and scope signals [F] of the video frames at `source_frames` [T].

    `length` is that of the whole recording, in source frames. Empty labels make their signals unknown throughout.
    """
    brightness, known = _sample(flash, "lum", source_frames, None)
    hot = by_latent_frame(
        brightness.astype(np.float32) > np.float32(flash.get("hot_threshold", 1)), video_per_latent
    ).any(1)
    flash_valid = by_latent_frame(known, video_per_latent).all(1)
    # The published scope files have no stride; a complete one has a sample for every frame.
    dense = {"ncov", "thresholds"} <= scope.keys() and all(len(scope.get(s, ())) == length for s in _SCOPE_SERIES)
    ends = source_frames[::video_per_latent]
    scoped, scope_valid = _sample(scope, "scoped_vis", ends, 1 if dense else None)
    level, _ = _sample(scope, "level", ends, 1 if dense else None)
    signals = hot & flash_valid, flash_valid, scoped > 0, np.clip(level, 0, 2), scope_valid
    return ObserverSignals(*(x.astype(np.int32) for x in signals))


def tan_half_fov(game: Game, signals: ObserverSignals, weapons: np.ndarray) -> np.ndarray:
    """Returns the tangents [F, 2] of half the field of view, given each latent frame's signals and weapon."""
    tan_h = np.full(len(weapons), game.tan_h)
    scoped = (signals.scope & signals.scope_valid) > 0
    for weapon, *zooms in game.zooms:
        for level, zoom in enumerate(zooms, 1):
            zoomed = scoped & (signals.scope_level == level) & (weapons == game.weapons.index(weapon))
            tan_h[zoomed] = 4 / 3 * np.tan(np.radians(zoom) / 2)  # A zoom is the angle of a 4:3 screen.
    return np.stack([tan_h, tan_h * game.tan_v / game.tan_h], -1).astype(np.float32)
