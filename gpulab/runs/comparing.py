"""Several runs side by side."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gpulab.inspect.text import ABSENT, format_time, shorten, text_table
from gpulab.runs import record
from gpulab.runs.record import Run
from gpulab.runtime.memory import format_bytes

SWEEP = "sweep.json"


class Runs(list[Run]):
    """A list of runs that prints as a table."""

    @property
    def unfinished(self) -> Runs:
        return Runs(run for run in self if run.status != "finished")

    def best(self, metric: str = "validation_loss", *, highest: bool | None = None) -> Run:
        """The finished run with the lowest value of a metric, or the highest if its name ends in "accuracy"."""
        runs = [run for run in self if run.status == "finished" and not math.isnan(run.metrics.get(metric, math.nan))]
        if not runs:
            raise ValueError(f"best: no finished run has a value of {metric!r}; the metrics are {self.metric_names}")
        choose = max if (metric.endswith("accuracy") if highest is None else highest) else min
        return choose(runs, key=lambda run: run.metrics[metric])

    def records(self) -> list[dict[str, Any]]:
        """A flat dict for each run, as `pandas.DataFrame` takes them."""
        return [{"run": run.name, "status": run.status} | run.parameters | run.metrics for run in self]

    @property
    def metric_names(self) -> list[str]:
        return list({name: None for run in self for name in run.metrics})

    @property
    def labels(self) -> list[str]:
        """The folders' names, with as much of their paths as tells them apart."""
        if len({run.name for run in self}) == len(self):
            return [run.name for run in self]
        common = os.path.commonpath([run.folder.parent for run in self])
        return [str(run.folder.relative_to(common)) for run in self]

    def columns(self) -> dict[str, list[str]]:
        """The table as text. Parameters, seeds and devices appear where they differ and no label says so."""
        labels = self.labels
        settings = {
            name: [str(run.parameters.get(name, ABSENT)) for run in self] for run in self for name in run.parameters
        }
        settings.setdefault("seed", [str(run.record["seed"]) for run in self])
        settings.setdefault("device", [run.record["device"] and run.record["device"]["name"] for run in self])
        columns = {"run": labels, "status": [run.status for run in self]}
        for name, cells in settings.items():
            told = all(f"{name}={cell}" in label.split(",") for cell, label in zip(cells, labels, strict=True))
            if len(set(cells) - {None}) > 1 and not told:
                columns.setdefault(name, [cell or ABSENT for cell in cells])
        for name in self.metric_names:
            cells = [record.format_metric(name, run.metrics[name]) if name in run.metrics else ABSENT for run in self]
            columns[f"{name} " if name in columns else name] = cells
        records = [run.record for run in self]
        return columns | {
            "step time": [format_time(each["step"] and each["step"]["true_us"]) for each in records],
            "peak memory": [format_bytes(each["memory"]["peak"]) if each["memory"] else ABSENT for each in records],
            "wall time": [format_time(1e6 * each["seconds"]) for each in records],
        }

    def __repr__(self) -> str:
        columns = self.columns()
        rows = ([shorten(cell, 60) for cell in row] for row in zip(*columns.values(), strict=True))
        errors = [f"{label}: {headline(run.error)}" for label, run in zip(self.labels, self, strict=True) if run.error]
        return "\n".join([text_table(list(columns), rows, list(columns)[2:]), *errors])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))


def headline(error: str) -> str:
    """An error's first line says what happened. The traceback follows."""
    return shorten(error.partition("\n")[0], 300)


def open_runs(*folders: str | os.PathLike[str]) -> Runs:
    """Reads runs. Each folder is that of a run, of a sweep, or any that has runs directly inside."""
    found = [record.open_run(path) for folder in folders for path in _run_folders(Path(folder).expanduser())]
    return Runs({run.folder: run for run in found}.values())


def _run_folders(folder: Path) -> Iterable[Path]:
    inside = [] if (folder / record.FILE).is_file() else sorted(path.parent for path in folder.glob(f"*/{record.FILE}"))
    if (folder / SWEEP).is_file():
        order = {name: i for i, name in enumerate(record.read_json(folder / SWEEP, "sweep")["trials"])}
        inside.sort(key=lambda path: order.get(path.name, len(order)))
    return inside or [folder]


def is_sweeping(folder: Path) -> bool:
    """Whether a sweep is at work there. One that was killed gives itself away by its silence."""
    if not (folder / SWEEP).is_file():
        return False
    sweep = record.read_json(folder / SWEEP, "sweep")
    return sweep["running"] and record.seconds_since(sweep["updated"]) < record.SILENT_SECONDS
