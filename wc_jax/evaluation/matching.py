"""Agreement between two clients' pictures of one instant, by matching local features as in structure from motion."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from wc_jax.game import Game

MIN_WIDTH = 320  # Smaller frames are enlarged by a whole factor, as SIFT finds little in them.
_RATIO = 0.8  # Lowe's test: the best descriptor must be this much nearer than the next.
_MIN_MATCHES = 8
_CELLS_ACROSS = 20  # A match stands for the pixels of its cell, in a grid of square cells.

Matches = tuple[np.ndarray, np.ndarray]
"""The column and row [n, 2] of each matched point, in a first and a second frame. Pixel centres are at halves."""

Matcher = Callable[[np.ndarray, np.ndarray], Matches]
"""Finds the matches between two grey uint8 frames."""


class PairScore(NamedTuple):
    """How well two frames match."""

    matched_pixels: float  # The share of the first frame that is in a cell with a match.
    inliers: int  # The matches that one essential matrix explains.
    rotation_error: float  # Degrees between that matrix's rotation and the true one, or NaN without a matrix.


@functools.lru_cache(maxsize=32)  # A frame is matched with each other view of its instant.
def _sift_features(pixels: bytes, width: int, zoom: int) -> tuple[Sequence[cv2.KeyPoint], np.ndarray]:
    frame = np.frombuffer(pixels, np.uint8).reshape(-1, width)
    return cv2.SIFT.create().detectAndCompute(cv2.resize(frame, None, fx=zoom, fy=zoom), None)


def sift(first: np.ndarray, second: np.ndarray) -> Matches:
    """Matches SIFT features. It is the `Matcher` that needs no download."""
    zoom = -(-MIN_WIDTH // first.shape[1])
    (ours, our_codes), (theirs, their_codes) = (_sift_features(x.tobytes(), x.shape[1], zoom) for x in (first, second))
    nearest = cv2.BFMatcher().knnMatch(our_codes, their_codes, 2) if ours and len(theirs) > 1 else ()
    pairs = [(ours[a.queryIdx].pt, theirs[a.trainIdx].pt) for a, b in nearest if a.distance < _RATIO * b.distance]
    points = (np.reshape(pairs, (-1, 2, 2)) + 0.5) / zoom
    return points[:, 0], points[:, 1]


def score_pair(game: Game, matcher: Matcher, frames: np.ndarray, cameras: np.ndarray) -> PairScore:
    """Scores two uint8 `frames` [2, height, width, 3], which `cameras` [2, 4, 4] should have taken."""
    height, width = frames.shape[1:3]
    grey = [cv2.cvtColor(np.ascontiguousarray(frame), cv2.COLOR_RGB2GRAY) for frame in frames]
    ours, theirs = matcher(*grey)
    cell = width / _CELLS_ACROSS
    share = min(len(np.unique(ours // cell, axis=0)) * cell**2 / (height * width), 1.0)
    if len(ours) < _MIN_MATCHES:
        return PairScore(share, 0, np.nan)
    intrinsics = np.array([[width / 2 / game.tan_h, 0, width / 2], [0, height / 2 / game.tan_v, height / 2], [0, 0, 1]])
    essential, inliers = cv2.findEssentialMat(ours, theirs, intrinsics, cv2.USAC_MAGSAC, 0.999, 1.0)
    if essential is None or essential.shape != (3, 3):
        return PairScore(share, 0, np.nan)
    _, rotation, _, _ = cv2.recoverPose(essential, ours, theirs, intrinsics, mask=inliers.copy())
    true = cameras[1, :3, :3].T @ cameras[0, :3, :3]
    return PairScore(share, int(inliers.sum()), float(np.degrees(Rotation.from_matrix(rotation.T @ true).magnitude())))
