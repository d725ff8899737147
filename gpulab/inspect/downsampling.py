"""A series of any length, kept as a few hundred points."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

MOST_POINTS = 400


class Downsampled:
    """Follows a list that grows. Each point has the mean, least and greatest of `width` values, so no spike is lost.

    Values that are not finite are left out of the points, and `first_not_finite` is the position of the first.
    """

    def __init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        self.length, self.width = 0, 1
        self.first_not_finite: int | None = None
        self._sums, self._counts, self.low, self.high = (np.zeros(0) for _ in range(4))

    def follow(self, series: Sequence[float]) -> Downsampled:
        """Takes in what the series has gained, and reads nothing else of it."""
        if len(series) < self.length:  # a run went back to an earlier step
            self._clear()
        new = np.array(series[self.length :], float)
        if not new.size:
            return self
        finite = np.isfinite(new)
        if self.first_not_finite is None and not finite.all():
            self.first_not_finite = self.length + int(finite.argmin())
        new[~finite] = np.nan
        positions = np.concatenate([np.arange(len(self._sums)) * self.width, self.length + np.arange(new.size)])
        self.length += new.size
        while self.length > MOST_POINTS * self.width:
            self.width *= 2
        starts = np.searchsorted(positions, np.arange(0, self.length, self.width))

        def merged(combine: np.ufunc, old: np.ndarray, added: np.ndarray) -> np.ndarray:
            return combine.reduceat(np.concatenate([old, added]), starts)

        self._sums = merged(np.add, self._sums, np.where(finite, new, 0))
        self._counts = merged(np.add, self._counts, finite)
        self.low, self.high = merged(np.fmin, self.low, new), merged(np.fmax, self.high, new)
        return self

    @property
    def mean(self) -> np.ndarray:
        return self._sums / np.where(self._counts, self._counts, np.nan)

    @property
    def steps(self) -> np.ndarray:
        """The middle of each point, counting the values from 1."""
        starts = np.arange(0, self.length, self.width)
        return (starts + 1 + np.minimum(starts + self.width, self.length)) / 2
