"""A run's series of numbers: thinned in `run.json`, and whole in a file that only grows."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpulab.inspect.downsampling import Thinned

FOLDER = "series"
_TYPE = np.dtype("<f8")


class GrowingCurve:
    """Follows a list that another thread extends. `values` may be replaced by a list that begins the same."""

    def __init__(self, run_folder: Path, number: int, values: Sequence[float]) -> None:
        self.file = f"{FOLDER}/{number}.f64"
        self._path, self.values, self._thinned = run_folder / self.file, values, Thinned()
        self._written = 0
        self._stored: dict[str, Any] = {}

    def store(self) -> dict[str, Any]:
        """Adds the new values to the file, and returns the entry for `run.json`."""
        if len(self.values) < self._written:  # its end was taken back, as the epochs after a NaN are
            self._thinned, self._written, self._stored = Thinned(), 0, {}
        thinned = self._thinned.follow(self.values)
        if self._written < thinned.length:
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("r+b" if self._written else "wb") as file:
                file.seek(self._written * _TYPE.itemsize)
                file.write(np.array(self.values[self._written : thinned.length], _TYPE).data)
            self._written = thinned.length
            points = {name: _json_numbers(getattr(thinned, name)) for name in ("mean", "low", "high")}
            self._stored = {
                "file": self.file,
                "length": thinned.length,
                "width": thinned.width,
                "first_not_finite": thinned.first_not_finite,
                **(points if thinned.width > 1 else {"mean": points["mean"]}),
            }
        return self._stored


def _json_numbers(values: np.ndarray) -> list[float | None]:
    return [None if value != value else float(f"{value:.9g}") for value in values.tolist()]


class StoredCurve(Thinned):
    """An entry of `run.json`, to be drawn as the curve of a live run is."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self.length, self.width, self.first_not_finite = stored["length"], stored["width"], stored["first_not_finite"]
        self._sums, self.low, self.high = (
            np.array(stored.get(name, stored["mean"]), float) for name in ("mean", "low", "high")
        )
        self._counts = np.ones_like(self._sums)


def all_values(run_folder: Path, stored: dict[str, Any]) -> np.ndarray:
    return np.fromfile(run_folder / FOLDER / Path(stored["file"]).name, _TYPE, stored["length"])
