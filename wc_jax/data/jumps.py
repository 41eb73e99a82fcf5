"""Jump recall. In Counter-Strike, a jump on the mouse wheel is over within a tick and often goes unrecorded.

The constants are those that the released weights were trained with. Everything counts rows, not ticks.
"""

import hashlib

import numpy as np

_FALL_PER_TICK = 800 / 64**2

# How often a recorded press starts so many rows from its takeoff, and how often it lasts so many rows.
_OFFSETS = dict(zip([*range(-6, 7), 8, 9], [32, 33, 30, 35, 47, 65, 1009, 47, 1, 2, 1, 1, 1, 1, 1], strict=True))
_LENGTHS = dict(enumerate([
    19, 13, 8, 38, 69, 143, 166, 168, 162, 130, 97, 74, 59, 28, 25, 33, 15, 5, 14, 9,
    8, 6, 9, 4, 4, 5, 5, 6, 6, 1, 3, 4, 2, 1, 0, 2, 1, 3, 1,
], 1))  # fmt: skip


def _runs(flags: np.ndarray) -> np.ndarray:
    """The start and stop [n, 2] of each run of true values."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def takeoffs(height: np.ndarray) -> list[int]:
    """The rows at which a free fall starts upwards."""
    z = height.astype(np.float64)
    airborne = np.zeros(len(z), bool)
    for start, stop in _runs(np.abs(np.diff(z, 2) + _FALL_PER_TICK) < 0.06):
        airborne[start : stop + 2] |= stop - start >= 5 and len(z) >= 8
    return [int(start) for start, _ in _runs(airborne) if z[start + 1] - z[start] > 3]


def _draw(counts: dict[int, int], entropy: bytes) -> int:
    totals = np.cumsum(list(counts.values()))
    return list(counts)[np.searchsorted(totals, int.from_bytes(entropy) / 2**32 * totals[-1], side="right")]


def recall(height: np.ndarray, recorded: np.ndarray, key: str) -> np.ndarray:
    """The jump button [rows], with a plausible press at each takeoff that has none. `key` seeds the presses."""
    held = recorded.copy()
    for row in takeoffs(height):
        if not recorded[max(row - 6, 0) : row + 12].any():
            digest = hashlib.sha256(f"{key}|{row}".encode()).digest()
            start = np.clip(row + _draw(_OFFSETS, digest[:4]), 0, len(held) - 1)
            held[start : start + _draw(_LENGTHS, digest[4:8])] = True
    return held
