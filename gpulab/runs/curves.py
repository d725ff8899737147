"""A run's series of numbers: downsampled in `run.json`, and whole in a file that only grows."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpulab.inspect.downsampling import Downsampled

FOLDER = "series"
_TYPE = np.dtype("<f8")


class GrowingCurve:
    """Follows a list that another thread extends. `values` may be replaced by a list that begins the same."""

    def __init__(self, run_folder: Path, number: int, values: Sequence[float]) -> None:
        self.file = f"{FOLDER}/{number}.f64"
        self._path, self.values, self._downsampled = run_folder / self.file, values, Downsampled()
        self._written = 0
        self._stored: dict[str, Any] = {}

    def store(self) -> dict[str, Any]:
        """Adds the new values to the file, and returns the entry for `run.json`."""
        if len(self.values) < self._written:  # its end was taken back, as the epochs after a NaN are
            self._downsampled, self._written, self._stored = Downsampled(), 0, {}
        downsampled = self._downsampled.follow(self.values)
        if self._written < downsampled.length:
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("r+b" if self._written else "wb") as file:
                file.seek(self._written * _TYPE.itemsize)
                file.write(np.array(self.values[self._written : downsampled.length], _TYPE).data)
            self._written = downsampled.length
            points = {name: _json_numbers(getattr(downsampled, name)) for name in ("mean", "low", "high")}
            self._stored = {
                "file": self.file,
                "length": downsampled.length,
                "width": downsampled.width,
                "first_not_finite": downsampled.first_not_finite,
                **(points if downsampled.width > 1 else {"mean": points["mean"]}),
            }
        return self._stored


def _json_numbers(values: np.ndarray) -> list[float | None]:
    return [None if value != value else float(f"{value:.9g}") for value in values.tolist()]


class StoredCurve(Downsampled):
    """An entry of `run.json`, to be drawn as the curve of a live run is."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self.length, self.width, self.first_not_finite = stored["length"], stored["width"], stored["first_not_finite"]
        self._sums, self.low, self.high = (
            np.array(stored.get(name, stored["mean"]), float) for name in ("mean", "low", "high")
        )
        self._counts = np.ones_like(self._sums)


def all_values(run_folder: Path, stored: dict[str, Any]) -> np.ndarray:
    return np.fromfile(run_folder / FOLDER / Path(stored["file"]).name, _TYPE, stored["length"])
