"""Scores of generated views against the recording, with intervals over stretches of play."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from wc_jax.evaluation.detector import Counts
from wc_jax.game import VIDEO_PER_LATENT

_RESAMPLES = 2000

Terms = Sequence[tuple[Any, Any]]
"""A numerator and a denominator for each stretch."""


class Scored(NamedTuple):
    """One stretch of a round, for each client and generated frame: every array is [N, T]."""

    errors: np.ndarray
    players: Counts
    paint: tuple[int, int] = (0, 0)  # Right first sights of a repainted panel, and all of them.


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


def _interval(statistic: Callable[[np.ndarray], Any], values: np.ndarray) -> dict[str, float]:
    """A statistic of all `values`, with a 95% bootstrap interval over their first axis."""
    picks = np.random.default_rng(0).integers(len(values), size=(_RESAMPLES, len(values)))
    with np.errstate(invalid="ignore"):
        low, high = np.nanquantile([statistic(values[pick]) for pick in picks], [0.025, 0.975])
    return {name: round(float(x), 4) for name, x in {"value": statistic(values), "low": low, "high": high}.items()}


def _rate(terms: np.ndarray) -> np.ndarray:
    return terms[..., 0].sum(0) / terms[..., 1].sum(0)


def ratio(terms: Terms) -> dict[str, float] | None:
    """The ratio of two sums. None if there is nothing to count."""
    return _interval(_rate, np.array(terms, float)) if any(bottom for _, bottom in terms) else None


def difference(terms: Terms, others: Terms) -> dict[str, float] | None:
    """One ratio minus another over the same stretches, which are resampled in pairs."""
    pairs = np.stack([terms, others], 1).astype(float)
    return _interval(lambda x: np.subtract(*_rate(x)), pairs) if pairs[..., 1].sum(0).all() else None


def _psnr_terms(stretches: Sequence[Scored], frames: np.ndarray | slice) -> Terms:
    return [(float(psnr(s.errors[:, frames]).sum()), len(s.errors)) for s in stretches]


def by_stretch(stretches: Sequence[Scored]) -> dict[str, Terms]:
    totals = [Counts(*(column.sum().item() for column in s.players)) for s in stretches]
    return {
        "rendered": [(total.rendered, total.scored) for total in totals],
        "unmatched": [(total.unmatched, total.blobs) for total in totals],
        "psnr": _psnr_terms(stretches, slice(None)),
        "right_paint": [s.paint for s in stretches],
    }


def summarise(stretches: Sequence[Scored], fps: float) -> dict[str, Any]:
    """Views of one stretch show the same scene, so it is stretches that are resampled."""
    terms, frames = by_stretch(stretches), stretches[0].errors.shape[1]
    second = np.arange(frames) // fps  # Generated frame k is the picture at the end of the interval k to k + 1.
    return {name: ratio(rows) for name, rows in terms.items()} | {
        "psnr_by_second": [ratio(_psnr_terms(stretches, second == index)) for index in range(int(frames // fps))],
        "scored_players": sum(count for _, count in terms["rendered"]),
        "first_sights": sum(count for _, count in terms["right_paint"]),
    }


def summarise_tracking(stretches: Sequence[Tracked], fps: float) -> dict[str, dict[str, float]]:
    """Errors are medians, in u. `_at_end` covers the last ten seconds."""
    every = Tracked(*map(np.stack, zip(*stretches, strict=True)))
    end = np.s_[..., -round(10 * fps / VIDEO_PER_LATENT) :]
    return {
        "position_error": _interval(np.median, every.error),
        "position_error_at_end": _interval(np.median, every.error[end]),
        "extrapolation_error_at_end": _interval(np.median, every.extrapolation_error[end]),
        "on_floor": _interval(np.mean, every.on_floor),
        "recorded_video_position_error": _interval(np.median, every.recorded_video_error),
        "recorded_video_depth_accuracy": _interval(np.mean, every.recorded_video_depth),
    }
