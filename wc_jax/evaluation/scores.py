"""Scores of generated views against the recording, with intervals over stretches of play."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from wc_jax.evaluation.detector import Counts
from wc_jax.game import VIDEO_PER_LATENT

_RESAMPLES = 2000


class Scored(NamedTuple):
    """One stretch of a round, for each client and generated frame: every array is [N, T]."""

    errors: np.ndarray
    players: Counts


class Tracked(NamedTuple):
    """One stretch of a closed loop, for each client. Errors are distances [N, F - 1] from the recorded position."""

    error: np.ndarray
    extrapolation_error: np.ndarray  # With controls alone.
    recorded_video_error: np.ndarray  # Of the state model and filter, when they read the recording.
    on_floor: np.ndarray  # [N, T - 1]
    recorded_video_depth: np.ndarray  # [N, T - 1]: `depth_accuracy`, when the depth head reads the recording.


def depth_accuracy(depth: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The share of each picture's cells that are within a factor of 1.25."""
    return (np.abs(np.log(depth / truth)) < np.log(1.25)).mean((-2, -1))


def frame_error(video: np.ndarray, recorded: np.ndarray) -> np.ndarray:
    """The mean squared error of each uint8 frame [..., height, width, 3], on a scale of 0 to 1."""
    return np.square((video.astype(np.float32) - recorded) / 255).mean((-3, -2, -1))


def psnr(errors: np.ndarray) -> np.ndarray:
    """Of clips with frame errors [..., T]. As in the paper, the errors are pooled before the logarithm."""
    return -10 * np.log10(np.maximum(errors.mean(-1), 1e-12))


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> dict[str, float] | None:
    """The ratio of two sums, with a 95% bootstrap interval over their terms. None if there is nothing to count."""
    top, bottom = np.array(numerators, float), np.array(denominators, float)
    if not bottom.sum():
        return None
    picks = np.random.default_rng(0).integers(len(top), size=(_RESAMPLES, len(top)))
    tops, bottoms = top[picks].sum(1), bottom[picks].sum(1)
    low, high = np.quantile(tops[bottoms > 0] / bottoms[bottoms > 0], [0.025, 0.975])
    return {"value": round(top.sum() / bottom.sum(), 4), "low": round(low, 4), "high": round(high, 4)}


def summarise(stretches: Sequence[Scored], fps: float) -> dict[str, Any]:
    """Views of one stretch show the same scene, so it is stretches that are resampled."""

    def mean_psnr(frames: np.ndarray) -> dict[str, float] | None:
        return ratio([psnr(s.errors[:, frames]).sum() for s in stretches], [len(s.errors) for s in stretches])

    totals = Counts(*np.array([[column.sum() for column in s.players] for s in stretches]).T)
    frames = stretches[0].errors.shape[1]
    second = np.arange(frames) // fps  # Generated frame k is the picture at the end of the interval k to k + 1.
    return {
        "rendered": ratio(list(totals.rendered), list(totals.scored)),
        "unmatched": ratio(list(totals.unmatched), list(totals.blobs)),
        "psnr": mean_psnr(second >= 0),
        "psnr_by_second": [mean_psnr(second == index) for index in range(int(frames // fps))],
        "scored_players": int(totals.scored.sum()),
    }


def _pooled(statistic: Callable[[np.ndarray], Any], values: np.ndarray) -> dict[str, float]:
    """A statistic of all `values`, with a 95% bootstrap interval over their first axis."""
    picks = np.random.default_rng(0).integers(len(values), size=(_RESAMPLES, len(values)))
    low, high = np.quantile([statistic(values[pick]) for pick in picks], [0.025, 0.975])
    return {name: round(float(x), 4) for name, x in {"value": statistic(values), "low": low, "high": high}.items()}


def summarise_tracking(stretches: Sequence[Tracked], fps: float) -> dict[str, dict[str, float]]:
    """Errors are medians, in u. `_at_end` covers the last ten seconds."""
    every = Tracked(*map(np.stack, zip(*stretches, strict=True)))
    end = np.s_[..., -round(10 * fps / VIDEO_PER_LATENT) :]
    return {
        "position_error": _pooled(np.median, every.error),
        "position_error_at_end": _pooled(np.median, every.error[end]),
        "extrapolation_error_at_end": _pooled(np.median, every.extrapolation_error[end]),
        "on_floor": _pooled(np.mean, every.on_floor),
        "recorded_video_position_error": _pooled(np.median, every.recorded_video_error),
        "recorded_video_depth_accuracy": _pooled(np.mean, every.recorded_video_depth),
    }
