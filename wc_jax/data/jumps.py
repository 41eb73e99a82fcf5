"""Jump recall: restoring the presses of the jump button that a recording has missed, from the player's height.

In Counter-Strike, a jump on the mouse wheel is over within a tick and often goes unrecorded. The constants are those
that the released weights were trained with. All times count rows of the tick table, not ticks.
"""

import hashlib

import numpy as np

from wc_jax.arrays import Array

_FALL_PER_TICK = 800 / 64**2  # Gravity in u per tick squared: 800 u/s^2 at 64 ticks a second.

# Histograms of recorded presses: the rows from the takeoff to the start of the press, and the rows that it lasts.
_OFFSETS = dict(zip([*range(-6, 7), 8, 9], [32, 33, 30, 35, 47, 65, 1009, 47, 1, 2, 1, 1, 1, 1, 1], strict=True))
_LENGTHS = dict(enumerate([
    19, 13, 8, 38, 69, 143, 166, 168, 162, 130, 97, 74, 59, 28, 25, 33, 15, 5, 14, 9,
    8, 6, 9, 4, 4, 5, 5, 6, 6, 1, 3, 4, 2, 1, 0, 2, 1, 3, 1,
], 1))  # fmt: skip


def _runs(flags: np.ndarray) -> np.ndarray:
    """Returns the start and the stop [n, 2] of each run of true values."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def takeoffs(height: Array) -> list[int]:
    """Returns the rows at which a player leaves the ground upwards in free fall, given its `height` [rows]."""
    z = height.astype(np.float64)
    airborne = np.zeros(len(z), bool)
    for start, stop in _runs(np.abs(np.diff(z, 2) + _FALL_PER_TICK) < 0.06):
        if stop - start >= 5 and len(z) >= 8:
            airborne[start : stop + 2] = True
    return [int(start) for start, _ in _runs(airborne) if z[start + 1] - z[start] > 3]


def _draw(counts: dict[int, int], entropy: bytes) -> int:
    """Draws a key of the histogram `counts`, with four bytes of `entropy` as the random number."""
    totals = np.cumsum(list(counts.values()))
    return list(counts)[np.searchsorted(totals, int.from_bytes(entropy) / 2**32 * totals[-1], side="right")]


def recall(height: Array, recorded: np.ndarray, key: str) -> np.ndarray:
    """Returns the `recorded` jump button [rows] with a plausible press added at each takeoff that has none.

    `key` seeds the presses, so the result is repeatable.
    """
    held = recorded.copy()
    for row in takeoffs(height):
        if not recorded[max(row - 6, 0) : row + 12].any():
            digest = hashlib.sha256(f"{key}|{row}".encode()).digest()
            start = np.clip(row + _draw(_OFFSETS, digest[:4]), 0, len(held) - 1)
            held[start : start + _draw(_LENGTHS, digest[4:8])] = True
    return held
