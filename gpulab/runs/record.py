"""`run.json`: writing it whole, and reading a run that has finished or is still going."""

from __future__ import annotations

import datetime
import json
import math
import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from gpulab.filesystem import once_free, replacing
from gpulab.inspect.profiler.sampling import Snapshot
from gpulab.runs import curves, timings
from gpulab.runs.values import UNKNOWN, from_code
from gpulab.training.files import FormatError
from gpulab.training.history import SERIES, History

VERSION = 1
FILE, TRACE, REPORT, LOG, NOTEBOOK = "run.json", "trace.json", "report.html", "output.log", "executed.ipynb"
SWEEP = "sweep.json"
INTERRUPTED = 130  # the exit status, as a shell gives it after Ctrl-C
SILENT_SECONDS = 120  # a live run writes every few seconds


def lock_name(holder: str) -> str:
    return f".{holder}.lock"


def file_name(target: str) -> str:
    """The last part of a recorded path, whichever system recorded it."""
    return PureWindowsPath(target).name


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")


def seconds_since(moment: str) -> float:
    return (datetime.datetime.now(datetime.UTC) - datetime.datetime.fromisoformat(moment)).total_seconds()


def write_json(path: Path, content: dict[str, Any]) -> None:
    """One line for each key. Readers see the old file or the new one, never a part."""
    lines = (f" {json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in content.items())
    with replacing(path) as partial:
        partial.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def read_json(path: Path, kind: str) -> dict[str, Any]:
    """A file whose `format` is "gpulab <kind>"."""
    try:
        content = json.loads(once_free(lambda: path.read_text(encoding="utf-8-sig")))
    except ValueError as error:
        raise FormatError(f"{path} is damaged: {error}") from None
    if not isinstance(content, dict) or content.get("format") != f"gpulab {kind}":
        raise FormatError(f"{path} is not the record of a gpulab {kind}")
    if content.get("version") != VERSION:
        raise FormatError(f"{path} has format {content.get('version')}, and this gpulab reads {VERSION}")
    return content


def write(folder: Path, record: dict[str, Any]) -> None:
    write_json(folder / FILE, record | {"updated": now(), "seconds": round(seconds_since(record["started"]), 3)})


def read(folder: Path) -> dict[str, Any]:
    return read_json(folder / FILE, "run")


def conclude(folder: Path, exit_code: int, error: str | None) -> None:
    """Marks a run as ended, once nothing records into it any more. An error that it has already is kept."""
    record = read(folder)
    status = {0: "finished", INTERRUPTED: "interrupted"}.get(exit_code, "failed")
    write(folder, record | {"status": status, "exit_code": exit_code, "error": record["error"] or error})


class Run:
    """What a run had recorded when it was opened. `record` is the whole of its `run.json`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.record = folder, read(folder)
        self.record |= timings.with_training_step(self.record)
        exact = {name: from_code(code) for name, code in self.record.get("parameter_code", {}).items()}
        self.parameters: dict[str, Any] = self.record["parameters"] | exact  # those that were given
        self.error: str | None = self.record["error"]
        self.status: str = self.record["status"]  # running, finished, failed, interrupted or lost
        if self.status == "running" and seconds_since(self.record["updated"]) > SILENT_SECONDS:
            self.status = "lost"
        self.metrics: dict[str, float] = {
            name: math.nan if value is None else value for name, value in self.record["metrics"].items()
        }

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def defaults(self) -> dict[str, Any]:
        """The values that the program itself gives its parameters, where they are literals."""
        values = {name: from_code(code) for name, code in self.record.get("defaults", {}).items()}
        return {name: value for name, value in values.items() if value is not UNKNOWN}

    @property
    def histories(self) -> list[History]:
        """The History of each training, with every step. Calls of `fit` that go on from one another are one."""
        found = []
        for fit in self.record["fits"]:
            found.append(history := History(seconds=fit["seconds"]))
            for name in SERIES:
                if name in fit["curves"]:
                    values = curves.all_values(self.folder, fit["curves"][name])
                    setattr(history, name, values.astype(float if name in SERIES[:4] else int).tolist())
            for name, stored in fit.get("weights", {}).items():
                setattr(history, name, curves.all_values(self.folder, stored).tolist())
        return found

    def recorded(self, name: str) -> np.ndarray:
        """Every value that `gl.record` was given under this name."""
        if name not in self.record["recorded"]:
            raise KeyError(f"{self.name} recorded {list(self.record['recorded'])}, and no {name!r}")
        return curves.all_values(self.folder, self.record["recorded"][name])

    @property
    def timings(self) -> Snapshot | None:
        """The sampled time of each dispatch, as `gl.watch` gives it; None if the run opened no device."""
        return timings.restore(self.record) if self.record["device"] else None

    @property
    def position(self) -> str:
        """How far the latest `fit` has come, and the metrics."""
        parts = [f"{name} {format_metric(name, value)}" for name, value in self.metrics.items()]
        for fit in self.record["fits"][-1:]:
            parts.insert(0, f"step {fit['step']:,}" + (f" / {fit['total_steps']:,}" if fit["total_steps"] else ""))
            if step := broken_step(fit):
                parts.append(f"loss first not finite at step {step:,}")
        return ", ".join(parts)

    def __repr__(self) -> str:
        state = f"{self.status} {'for' if self.status == 'running' else 'after'} {self.record['seconds']:.1f} s"
        return f"Run({', '.join(filter(None, [self.name, state, self.position]))})"


def broken_step(fit: dict[str, Any]) -> int | None:
    """The first step of a recorded `fit` whose loss was not finite, counted from 1."""
    position = fit["curves"].get("loss", {}).get("first_not_finite")
    return None if position is None else position + 1


def without_colours(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", text)


def format_metric(name: str, value: float) -> str:
    return f"{value:.1%}" if name.endswith("accuracy") and 0 <= value <= 1 else f"{value:.4g}"


def open_run(folder: str | os.PathLike[str]) -> Run:
    """Reads the output folder of `gpulab run`. For a run that is still going, call it again to see more."""
    path = Path(folder).expanduser().resolve()
    path = path.parent if path.name == FILE else path
    if not (path / FILE).is_file():
        raise FileNotFoundError(f"there is no run in {path}: it has no {FILE}")
    try:
        return Run(path)
    except KeyError as missing:
        raise FormatError(f"{path / FILE} is damaged: it lacks {missing}") from None
