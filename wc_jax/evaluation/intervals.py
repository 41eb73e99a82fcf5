"""95% bootstrap intervals, resampled as in the paper."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

_DRAWS = 10_000
_SEED = 20260922

MIN_MATCHES = 4
"""The fewest matches from which an interval is given."""

Interval = dict[str, float] | None
"""An estimate's `value`, `low` and `high`, or None if there is nothing to count."""

Terms = Sequence[tuple] | np.ndarray
"""A numerator and a denominator for each unit, such as a segment."""


@functools.cache
def _picks(units: int, draws: int, seed: int) -> np.ndarray:
    """Returns the indices [draws, units] of each bootstrap sample."""
    rng = np.random.default_rng(seed)
    return np.stack([rng.integers(0, units, units) for _ in range(draws)])


def _interval(value: float, resampled: Sequence | np.ndarray) -> Interval:
    low, high = np.nanpercentile(resampled, [2.5, 97.5])
    return {"value": float(value), "low": float(low), "high": float(high)}


def _of_rates(terms: np.ndarray, signs: list[int], draws: int, seed: int) -> Interval:
    """Returns the interval of a signed sum of the ratios of `terms` [units, ratios, 2]."""
    if not terms[..., 1].sum(0).all():
        return None
    sums = np.concatenate([terms.sum(0)[None], terms[_picks(len(terms), draws, seed)].sum(1)])
    with np.errstate(invalid="ignore"):
        values = (sums[..., 0] / sums[..., 1]) @ signs
    return _interval(values[0], values[1:])


def ratio(terms: Terms, draws: int = _DRAWS, seed: int = _SEED) -> Interval:
    """Returns the interval of the numerators' sum divided by the denominators' sum."""
    return _of_rates(np.array(terms, float).reshape(-1, 1, 2), [1], draws, seed)


def difference(terms: Terms, others: Terms) -> Interval:
    """Returns the interval of one ratio minus another over the same units, which are resampled in pairs."""
    return _of_rates(np.stack([terms, others], 1).astype(float), [1, -1], _DRAWS, _SEED)


def mean_terms(values: ArrayLike) -> tuple[float, int]:
    """Returns the numerator and the denominator of a mean that skips NaN."""
    return float(np.nansum(values)), int(np.sum(~np.isnan(values)))


def pooled(clusters: Sequence, statistic: Callable = np.median, draws: int = _DRAWS, seed: int = _SEED) -> Interval:
    """Returns the interval of a `statistic` of the values in all `clusters`, such as the views of each window.

    Whole clusters are resampled, and NaN is left out.
    """
    kept = [values[~np.isnan(values)] for values in map(np.asarray, clusters) if not np.isnan(values).all()]
    if not kept:
        return None
    picks, inverse = np.unique(np.sort(_picks(len(kept), draws, seed)), axis=0, return_inverse=True)
    resampled = np.array([statistic(np.concatenate([kept[n] for n in pick])) for pick in picks])
    return _interval(statistic(np.concatenate(kept)), resampled[inverse.ravel()])


@dataclasses.dataclass(frozen=True)
class ByMatch:
    """Intervals for segments, of which those of one match are related and so are resampled together.

    Each has the `count` of the matches that it rests on, and lacks `low` and `high` if those are too few.
    """

    matches: Sequence[int]  # The match of each segment.

    def _grouped(self, rows: Sequence) -> list[list]:
        pairs = list(zip(self.matches, rows, strict=True))
        return [[row for own, row in pairs if own == match] for match in dict.fromkeys(self.matches)]

    def _summed(self, terms: Terms) -> np.ndarray:
        return np.array([np.sum(group, 0) for group in self._grouped(list(terms))], float)

    @staticmethod
    def _counted(interval: Interval, count: int) -> Interval:
        if interval is None:
            return None
        return (interval if count >= MIN_MATCHES else {"value": interval["value"]}) | {"count": int(count)}

    def ratio(self, terms: Terms) -> Interval:
        """Returns `ratio` of the segments' terms."""
        sums = self._summed(terms)
        return self._counted(ratio(sums), sum(sums[:, 1] > 0))

    def difference(self, terms: Terms, others: Terms) -> Interval:
        """Returns `difference` of the segments' terms."""
        ours = self._summed(terms)
        theirs = self._summed(others)
        return self._counted(difference(ours, theirs), sum(ours[:, 1] * theirs[:, 1] > 0))

    def median(self, values: Sequence[np.ndarray]) -> Interval:
        """Returns the median of all the segments' `values` that are not NaN."""
        clusters = [np.concatenate(group, None) for group in self._grouped(values)]
        return self._counted(pooled(clusters), sum(not np.isnan(cluster).all() for cluster in clusters))
