"""Averages a run's metrics between log lines, and detects a run whose updates are not finite."""

import collections
import math
import statistics

_MAX_SKIPPED_IN_A_ROW = 10


class Meter:
    """The running means of a run's metrics, with a count of their non-finite values.

    Each metric is watched separately, so that a healthy critic cannot hide a student that has diverged.
    """

    def __init__(self) -> None:
        self.steps = 0  # The steps since the last log line.
        self._values: dict[str, list[float]] = collections.defaultdict(list)
        self._skipped_in_a_row: dict[str, int] = {}
        self._ever_finite: set[str] = set()

    def add(self, metrics: dict[str, float]) -> None:
        """Records the metrics of one step."""
        self.steps += 1
        for key, value in metrics.items():
            if math.isfinite(value):
                self._values[key].append(value)
                self._ever_finite.add(key)
                self._skipped_in_a_row[key] = 0
            else:
                self._skipped_in_a_row[key] = self._skipped_in_a_row.get(key, 0) + 1
        self._values["skipped"].append(not all(map(math.isfinite, metrics.values())))

    def take_means(self) -> dict[str, float]:
        """Returns the means of the finite values since the last call, and resets them.

        The key `skipped` holds the fraction of steps that had a non-finite value.
        """
        means = {key: statistics.fmean(values) for key, values in self._values.items()}
        self._values.clear()
        self.steps = 0
        return means

    def diverged(self) -> str | None:
        """Returns a metric that has not been finite for many updates in a row, if there is one."""
        return next((key for key, count in self._skipped_in_a_row.items() if count >= _MAX_SKIPPED_IN_A_ROW), None)

    def never_finite(self) -> str | None:
        """Returns a metric that has not been finite even once, if there is one."""
        return next((key for key in self._skipped_in_a_row if key not in self._ever_finite), None)
