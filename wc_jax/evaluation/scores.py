"""Turns the measurements of each segment into scores with bootstrap intervals, for which matches are resampled."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wc_jax.evaluation import agreement, fights, intervals, paint, pictures
from wc_jax.evaluation.detector import Counts
from wc_jax.evaluation.intervals import ByMatch, Terms, mean_terms
from wc_jax.system.files import Record

SPLIT_SECONDS = 30
_MIN_COUNT = 8  # The scored players or detections that a view needs to have a rate.


class SegmentMeasures(NamedTuple):
    """The measurements of one video of a segment, for N views and the T frames after frame 0. NaN is not measured."""

    errors: np.ndarray  # [N, T]: mean squared errors
    ssim: np.ndarray
    perceptual: np.ndarray
    players: Counts  # With a leading axis N.
    depth: np.ndarray  # [kinds, latent frames, 2], from `agreement.by_frame`
    position_errors: np.ndarray  # [N, latent frames]
    sights: paint.Sights = paint.Sights()
    features: np.ndarray | None = None  # [clips, width]
    f1_by_chance: tuple[int, int] = (0, 0)  # `f1_terms` of frames that are scored against the states of another time.
    pairs: np.ndarray = np.zeros((0, 3))  # The `matching.PairScore` of each pair of views that was matched.
    fights: np.ndarray = np.zeros((len(fights.MEASURES), 2), int)  # `fights.terms`, summed over the views.

    def at_latent_frames(self, frames: np.ndarray) -> np.ndarray:
        """Returns the values of `frames` [T] at which latent frames end."""
        return frames.reshape(self.position_errors.shape[1], -1)[:, -1]


class TrackingMeasures(NamedTuple):
    """How each client of a closed loop fares in one segment. Errors [N, F - 1] are distances from the recording."""

    error: np.ndarray
    extrapolation_error: np.ndarray  # Of dead reckoning from the controls alone.
    on_floor: np.ndarray  # [N, T - 1]
    recorded_video_depth: np.ndarray  # [N, T - 1]: `depth_accuracy`, when the depth head reads the recording.


def depth_accuracy(depth: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Returns the fraction of each depth map's cells that are within a factor of 1.25 of the `truth`."""
    return (np.abs(np.log(depth / truth)) < np.log(1.25)).mean((-2, -1))


def _pairs(counts: np.ndarray) -> int:
    return int((counts * (counts - 1) // 2).sum())


def f1_terms(counts: Counts) -> tuple[int, int]:
    """Returns the numerator and the denominator of F1, which both missing and false players lower."""
    rendered = int(counts.rendered.sum())
    return 2 * rendered, rendered + int(counts.scored.sum() + counts.unmatched.sum())


def _terms(s: SegmentMeasures, frames: np.ndarray) -> dict[str, tuple]:
    """Returns each measure's numerator and denominator over a mask of the segment's `frames` [T]."""
    scored, rendered, blobs, unmatched = (x[:, frames] for x in s.players)
    depth = s.depth[:, s.at_latent_frames(frames)].sum(1)
    between, chance = (mean_terms(a / b if b else np.nan) for a, b in depth[[agreement.BETWEEN, agreement.CHANCE]])
    return {
        "f1": f1_terms(Counts(scored, rendered, blobs, unmatched)),
        "rendered": (int(rendered.sum()), int(scored.sum())),
        "unmatched": (int(unmatched.sum()), int(blobs.sum())),
        "both_draw": (_pairs(rendered.sum(0)), _pairs(scored.sum(0))),
        "psnr": mean_terms(pictures.psnr(s.errors[:, frames])),
        "ssim": mean_terms(s.ssim[:, frames]),
        "perceptual": mean_terms(s.perceptual[:, frames]),
        "depth_agreement": between,
        "depth_agreement_by_chance": chance,
    }


def by_segment(segments: Sequence[SegmentMeasures], frames: np.ndarray | None = None) -> dict[str, Terms]:
    """Returns each measure's numerator and denominator for each segment, over all frames or a mask of them."""
    rows = [_terms(s, np.ones(s.errors.shape[1], bool) if frames is None else frames) for s in segments]
    whole: dict = {"f1_by_chance": [s.f1_by_chance for s in segments]}
    paints = [paint.terms(s.sights) for s in segments]
    whole |= {key: [row[key] for row in paints] for key in paints[0]}
    whole |= {key: [mean_terms(s.pairs[:, n]) for s in segments] for n, key in enumerate(("matched_pixels", "inliers"))}
    whole |= {key: [s.fights[n].tolist() for s in segments] for n, key in enumerate(fights.MEASURES)}
    return {name: [row[name] for row in rows] for name in rows[0]} | (whole if frames is None else {})


def view_rates(counts: Counts) -> tuple[np.ndarray, np.ndarray]:
    """Returns the Rendered and Unmatched rates [N] of each view, or NaN where it has too little to count."""
    scored, rendered, blobs, unmatched = (x.reshape(len(x), -1).sum(1) for x in counts)
    top = np.array([rendered, unmatched])
    bottom = np.array([scored, blobs])
    return tuple(top / np.where(bottom >= _MIN_COUNT, bottom, np.nan))


def _over(segments: Sequence[SegmentMeasures], by_match: ByMatch, frames: np.ndarray) -> Record:
    return {name: by_match.ratio(terms) for name, terms in by_segment(segments, frames).items()}


def summarise(segments: Sequence[SegmentMeasures], by_match: ByMatch, fps: float) -> Record:
    """Returns every score with its interval: over all frames, before and after 30 s, and for each second."""
    terms = by_segment(segments)
    count = segments[0].errors.shape[1]
    times = np.arange(count) / fps  # When each frame's interval starts, in seconds.
    scores: Record = {name: by_match.ratio(rows) for name, rows in terms.items()}
    for name, rates in zip(
        ("rendered", "unmatched"), zip(*(view_rates(s.players) for s in segments), strict=True), strict=True
    ):
        scores[f"{name}_median"] = by_match.median(rates)
    for name, frames in ("before_30_s", times < SPLIT_SECONDS), ("after_30_s", times >= SPLIT_SECONDS):
        errors = [s.position_errors[:, s.at_latent_frames(frames)] for s in segments]
        scores[name] = (
            _over(segments, by_match, frames) | {"position_error": by_match.median(errors)} if frames.any() else None
        )
    return scores | {
        "position_error": by_match.median([s.position_errors for s in segments]),
        "rotation_error": by_match.median([s.pairs[:, 2] for s in segments]),
        "by_second": [
            _over(segments, by_match, np.arange(count) // fps == second) for second in range(int(count // fps))
        ],
        "scored_players": sum(bottom for _, bottom in terms["rendered"]),
        "first_sights": sum(bottom for _, bottom in terms["right_paint"]),
    }


def summarise_tracking(
    segments: Sequence[TrackingMeasures], by_match: ByMatch, fps: float
) -> dict[str, intervals.Interval]:
    """Returns the closed loop's scores. Errors are medians in u, and `_at_end` means the last ten seconds."""
    video_per_latent = segments[0].on_floor.shape[1] // segments[0].error.shape[1]
    end = np.s_[:, -round(10 * fps / video_per_latent) :]
    return {
        "position_error_at_end": by_match.median([s.error[end] for s in segments]),
        "extrapolation_error_at_end": by_match.median([s.extrapolation_error[end] for s in segments]),
        "on_floor": by_match.ratio([mean_terms(s.on_floor) for s in segments]),
        "recorded_video_depth_accuracy": by_match.ratio([mean_terms(s.recorded_video_depth) for s in segments]),
    }
