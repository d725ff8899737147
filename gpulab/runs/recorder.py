"""Inside a run: follows its training and its dispatches, and keeps `run.json` up to date from a thread."""

from __future__ import annotations

import array
import itertools
import math
import os
import random
import sys
import threading
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpulab.errors import type_name
from gpulab.kernels.editing import apply_swaps
from gpulab.ops.random import initial_seed, manual_seed
from gpulab.runs import record as records
from gpulab.runs import timings
from gpulab.runs.curves import GrowingCurve
from gpulab.runs.fingerprints import OwnModules
from gpulab.runs.tracing import TracingSampler
from gpulab.runtime import device as runtime
from gpulab.tensors import transfer
from gpulab.training import callbacks
from gpulab.training.callbacks import Callback, Progress
from gpulab.training.checkpoints import CheckpointError
from gpulab.training.divergence import NonFiniteError
from gpulab.training.history import SERIES, WEIGHTS, History

FOLDER_VARIABLE = "GPULAB_RUN"
_FIRST_PAUSE, _USUAL_PAUSE, _LONGEST_PAUSE = 0.05, 1.0, 30.0  # seconds between two writes
_NEVER_FINISHED = NonFiniteError, KeyboardInterrupt  # a run whose last training they stopped, even if it caught them
_WRITING_SHARE = 0.005  # of the wall time goes to them


class _Fit(Callback):
    """A training: one call of `fit`, with those that it goes on from. After its end the model is not kept."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.entry: dict[str, Any] = {}
        self.curves: dict[str, GrowingCurve] = {}
        self.ended_at: tuple[int, float] | None = None
        self.stopped_by: BaseException | None = None  # a NaN or an interrupt
        self._progress: Progress | None = None

    def on_start(self, progress: Progress) -> None:
        history, fits = progress.history, self.recorder.fits
        with self.recorder.lock:
            if earlier := next((fit for fit in reversed(fits) if fit.ended_at == _place_in(history)), None):
                fits.remove(earlier)
                self.curves = earlier.curves
            for name in (*SERIES, *WEIGHTS):
                self.curves[name] = self.curves.get(name) or self.recorder.curve(())
                self.curves[name].values = getattr(history, name)
            self._progress = progress
            fits.append(self)
            self.recorder.sample_again(awaits_step=True)

    def on_end(self, progress: Progress) -> None:
        with self.recorder.lock:
            if (error := progress.error) is not None:
                self.stopped_by = type(error)(*error.args) if type(error) in _NEVER_FINISHED else None
            self.store()["error"] = error and f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(": ")
            self.ended_at, self._progress = _place_in(progress.history), None
            for curve in self.curves.values():
                curve.values = ()
            self.recorder.sample_again()

    def store(self) -> dict[str, Any]:
        if (progress := self._progress) is not None:
            stored = {name: entry for name, curve in self.curves.items() if (entry := curve.store())}
            self.entry = {name: getattr(progress, name) for name in ("step", "total_steps", "epoch", "epochs")} | {
                "model": type(progress.model).__name__,
                "seconds": round(progress.history.seconds, 3),
                "error": None,
                "metrics": {name: _finite(value) for name, value in progress.history.latest().items()},
                "curves": {name: stored[name] for name in SERIES if name in stored},
                "weights": {
                    name: {key: stored[name][key] for key in ("file", "length")} for name in WEIGHTS if name in stored
                },
            }
        return self.entry


def _place_in(history: History) -> tuple[int, float]:
    """A call that goes on from a history starts with its steps and its seconds, which no other history has."""
    return len(history.loss), history.seconds


class Recorder:
    def __init__(self, folder: Path) -> None:
        self.folder, self.record = folder, records.read(folder)
        self.lock = threading.Lock()
        self.fits: list[_Fit] = []
        self.values: dict[str, array.array[float]] = {}  # from `gl.record`
        self._curves: dict[str, GrowingCurve] = {}
        self._numbers = itertools.count()
        target = Path(self.record["target"])
        self._modules = OwnModules([Path.cwd(), *([target.parent] if target.is_absolute() else [])])
        self._sampler: TracingSampler | None = None
        self._device: runtime.Device | None = None
        self._started = self._trace_due = time.perf_counter()
        self._pause, self._ended = _FIRST_PAUSE, threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, name="run recorder", daemon=True)
        callbacks.factories.append(lambda: _Fit(self))
        runtime.on_open.append(self._meet_device)  # opening one here would take the choice from the script
        self._thread.start()

    def curve(self, values: Sequence[float]) -> GrowingCurve:
        return GrowingCurve(self.folder, next(self._numbers), values)

    def sample_again(self, awaits_step: bool = False) -> None:
        if self._sampler is not None:
            self._sampler.snapshot()
            self._sampler.await_step(awaits_step)

    def _meet_device(self) -> None:
        self._device, self._sampler = runtime.current(), self._sampler or TracingSampler()
        self.sample_again()
        self._pause = _FIRST_PAUSE

    def _keep_writing(self) -> None:
        """Often at first, so that a short run is sampled too."""
        while not self._ended.wait(self._pause):
            used = time.thread_time()
            try:
                self._write(with_trace=time.perf_counter() >= self._trace_due)
            except OSError as error:  # a full disk must not end the training
                warnings.warn(f"run: cannot write to {self.folder}: {error.strerror}", stacklevel=1)
            affordable = (time.thread_time() - used) / _WRITING_SHARE
            self._pause = min(1.5 * self._pause, max(_USUAL_PAUSE, affordable), _LONGEST_PAUSE)

    def _write(self, with_trace: bool) -> None:
        with self.lock:
            fits = [fit.store() for fit in self.fits]
            recorded, metrics = {}, dict(fits[-1]["metrics"]) if fits else {}
            for name, values in list(self.values.items()):
                self._curves[name] = self._curves.get(name) or self.curve(values)
                if stored := self._curves[name].store():
                    recorded[name], metrics[name] = stored, _finite(values[stored["length"] - 1])
        self.record |= {"seed": initial_seed(), "metrics": metrics, "fits": fits, "recorded": recorded}
        self.record["modules"] = self._modules.checksums()
        sampler, snapshot = self._sampler, None
        if sampler is not None and self._device is not None:
            self.record |= timings.store(snapshot := sampler.snapshot(), self._device)
        records.write(self.folder, self.record | timings.with_training_step(self.record))
        if with_trace and sampler and snapshot:  # last, since the record matters more
            sampler.write_trace(self.folder / records.TRACE, snapshot)
            self._trace_due = (now := time.perf_counter()) + min(now - self._started, 600) / 2

    def stop(self, refused: bool) -> None:
        """Raises what the work that is still pending raises, such as for a bad index, or what cut training short."""
        self._ended.set()
        self._thread.join()
        self.record["refused"] = refused
        try:
            if (device := runtime.current_if_open()) is not None and not device.queue.lost:
                transfer.synchronize()
        finally:
            self._write(with_trace=True)
        if self.fits and (error := self.fits[-1].stopped_by):
            raise error


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None  # JSON has no NaN


_recorder: Recorder | None = None


def start(folder: str) -> None:
    """Gives this process the seed and the shaders of a `run.json` that has been begun, and records it there."""
    global _recorder
    begun = records.read(Path(folder))
    apply_swaps(begun["shaders"])
    manual_seed(seed := begun["seed"])
    random.seed(seed)
    np.random.seed(seed % 2**32)
    _recorder = Recorder(Path(folder))


def stop(error: BaseException | None = None) -> None:
    """`error` is what ended the run. Its type is known only in this process, so what follows from it is noted here."""
    global _recorder
    recorder, _recorder = _recorder, None
    if recorder is not None:
        causes = (error, error and error.__cause__)  # `%gpulab train` passes a refusal on as a UsageError
        recorder.stop(refused=any(isinstance(each, CheckpointError) for each in causes))


def stop_after_failed_cell() -> None:
    stop(getattr(sys, "last_value", None))


def record(**metrics: Any) -> None:
    """Adds numbers to the run's record: `gl.record(test_accuracy=0.97)`. A name that is given again makes a curve.

    `fit` records by itself; this is for results, and for loops of your own. A tensor is read, which waits for the
    device. Outside `gpulab run` and sweeps nothing is kept.
    """
    refused = []
    for name, value in metrics.items():
        try:
            number = array.array("d", [value.item() if hasattr(value, "item") else value])
        except (TypeError, ValueError):
            refused.append(f"{name} must be one number, got a {type_name(value)}")
            continue
        if _recorder is not None:
            _recorder.values.setdefault(name, array.array("d")).extend(number)
    if refused:  # only now, so that the results beside a wrong one are kept
        raise TypeError(f"record: {'; '.join(refused)}")


def run_folder() -> Path:
    """The output folder of this run or trial, the place for its checkpoint. Outside one, the current folder."""
    return Path(os.environ.get(FOLDER_VARIABLE) or Path.cwd())
