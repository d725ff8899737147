"""Several runs side by side."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from gpulab.inspect.text import ABSENT, format_time, shorten, text_table
from gpulab.runs import record
from gpulab.runs.fingerprints import digest
from gpulab.runs.record import SWEEP, Run
from gpulab.runs.values import UNKNOWN, as_code, as_text, from_code
from gpulab.runtime.memory.pool import format_bytes

_HIGHER_IS_BETTER = {"accuracy", "acc", "f1", "auc", "precision", "recall", "iou", "r2", "bleu", "reward", "score"}
_LOWER_IS_BETTER = {"loss", "error", "err"}
_UNRECORDED = "default"
_WIDEST_CELL = 60


def higher_is_better(metric: str) -> bool | None:
    """What the words of a metric's name say, if they say anything."""
    words = set(re.findall(r"[a-z]+\d*", metric.lower()))
    if words & _LOWER_IS_BETTER or metric.endswith("loss"):
        return False
    return True if words & _HIGHER_IS_BETTER or metric.endswith("accuracy") else None


class Runs(list[Run]):
    """A list of runs that prints as a table. `waiting` names the trials of a sweep that have not been started."""

    waiting: Sequence[str] = ()

    @property
    def unfinished(self) -> Runs:
        return Runs(run for run in self if run.status != "finished")

    def best(self, metric: str = "validation_loss", *, highest: bool | None = None) -> Run:
        """The finished run with the lowest value of a metric, or the highest if it is an accuracy or a score."""
        runs = [run for run in self if run.status == "finished" and not math.isnan(run.metrics.get(metric, math.nan))]
        if not runs:
            raise ValueError(f"best: no finished run has a value of {metric!r}; the metrics are {self.metric_names}")
        choose = max if (higher_is_better(metric) if highest is None else highest) else min
        return choose(runs, key=lambda run: run.metrics[metric])

    def records(self) -> list[dict[str, Any]]:
        """A flat dict for each run, as `pandas.DataFrame` takes them. It has the parameters that any run was given."""
        given, taken = {name: None for run in self for name in run.parameters}, {"run", "status", *self.metric_names}
        rows = []
        for run, codes in zip(self, self._parameter_codes(), strict=True):
            values = {name: from_code(codes[name]) for name in given if name in codes}
            named = {_apart(name, taken): value for name, value in values.items() if value is not UNKNOWN}
            rows.append({"run": run.name, "status": run.status} | named | run.metrics)
        return rows

    def _parameter_codes(self) -> list[dict[str, str]]:
        """Each run's parameters, given or not. A record without defaults has those of a run of the same code."""
        known = {run.record["checksum"]: run.record["defaults"] for run in self if "defaults" in run.record}
        known.pop(None, None)
        return [
            run.record.get("defaults", known.get(run.record["checksum"], {}))
            | {name: as_code(value) for name, value in run.parameters.items()}
            for run in self
        ]

    def settings(self) -> dict[str, list[str]]:
        """As text, for each run: every parameter, and what else decides a result. ABSENT is what is not known."""
        codes, records = self._parameter_codes(), [run.record for run in self]
        given = {name for run in self for name in run.parameters}

        def cell(name: str, run: Run, own: dict[str, str]) -> str:
            if name in own:
                return own[name] if (value := from_code(own[name])) is UNKNOWN else as_text(value)
            is_its_own = any(name in other.parameters and _program(other) == _program(run) for other in self)
            return _UNRECORDED if name in given and is_its_own else ABSENT

        facts = {
            "seed": [str(each["seed"]) for each in records],
            "device": [each["device"]["name"] if each["device"] else ABSENT for each in records],
            "arguments": [" ".join(each["arguments"]) or "none" for each in records],
            "swapped shaders": [_swaps_label(each.get("shaders", {})) for each in records],
            "code": self._code_labels(),
        }
        taken = {"run", "status", "step time", "peak memory", "wall time", *self.metric_names}
        parameters = {
            _apart(name, taken): [cell(name, run, own) for run, own in zip(self, codes, strict=True)]
            for name in {name: None for own in codes for name in own}
        }
        return parameters | {
            f"{name} used" if name in parameters else name: cells
            for name, cells in facts.items()
            if cells != parameters.get(name) and set(cells) - {"none", ABSENT}
        }

    def _code_labels(self) -> list[str]:
        """The program's name, numbered where the runs had several versions of it."""
        is_fingerprinted = all("fingerprint" in run.record for run in self)
        versions: dict[str, dict[str, int]] = {}
        numbers = []
        for run in self:
            known = versions.setdefault(_program(run), {})
            version = run.record["fingerprint" if is_fingerprinted else "checksum"]
            numbers.append(known.setdefault(version, len(known) + 1))
        return [
            _program(run) + f" #{number}" * (len(versions[_program(run)]) > 1)
            for run, number in zip(self, numbers, strict=True)
        ]

    @property
    def shared_settings(self) -> dict[str, str]:
        """Those that are the same in every run."""
        return {name: cells[0] for name, cells in self.settings().items() if len(set(cells)) == 1}

    @property
    def metric_names(self) -> list[str]:
        return list({name: None for run in self for name in run.metrics})

    @property
    def labels(self) -> list[str]:
        """The folders' names, with as much of their paths as tells them apart."""
        if len({run.name for run in self}) == len(self):
            return [run.name for run in self]
        if len({run.folder.drive for run in self}) > 1:
            return [run.folder.as_posix() for run in self]
        common = os.path.commonpath([run.folder.parent for run in self])
        return [run.folder.relative_to(common).as_posix() for run in self]

    def columns(self, labels: list[str] | None = None) -> dict[str, list[str]]:
        """The table as text. A setting appears where it differs and the labels do not say so."""
        labels = labels or [shorten(label, _WIDEST_CELL) for label in self.labels]
        columns = {"run": labels, "status": [run.status for run in self]}
        for name, cells in self.settings().items():
            told = all(f"{name}={cell}" in label.split(",") for cell, label in zip(cells, labels, strict=True))
            if len(set(cells) - ({ABSENT} if name == "device" else set())) > 1 and not told:
                columns[name] = cells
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
        rows = ([shorten(cell, _WIDEST_CELL) for cell in row] for row in zip(*columns.values(), strict=True))
        errors = [f"{label}: {headline(run.error)}" for label, run in zip(self.labels, self, strict=True) if run.error]
        return "\n".join([text_table(list(columns), rows, list(columns)[2:]), *errors, self.waiting_text]).rstrip()

    @property
    def waiting_text(self) -> str:
        return f"Not started: {shorten('; '.join(self.waiting), 300)}" if self.waiting else ""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))


def _apart(parameter: str, taken: set[str]) -> str:
    """A name for a parameter such as `loss`, which a metric has too."""
    return f"parameter_{parameter}" if parameter in taken else parameter


def _program(run: Run) -> str:
    return record.file_name(run.record["target"])


def _swaps_label(shaders: dict[str, str]) -> str:
    return ", ".join(f"{file} ({digest([text])[:4]})" for file, text in sorted(shaders.items())) or "none"


def headline(error: str) -> str:
    """An error's first line says what happened. The traceback follows."""
    return shorten(error.partition("\n")[0], 300)


def open_runs(*folders: str | os.PathLike[str]) -> Runs:
    """Reads runs. Each folder is that of a run, of a sweep, or any that has runs directly inside."""
    paths = [Path(folder).expanduser() for folder in folders]
    found = [record.open_run(inside) for path in paths for inside in _run_folders(path)]
    runs = Runs({run.folder: run for run in found}.values())
    runs.waiting = [name for path in paths for name in _trials(path) if not (path / name / record.FILE).is_file()]
    return runs


def _trials(folder: Path) -> list[str]:
    return list(record.read_json(folder / SWEEP, "sweep")["trials"]) if (folder / SWEEP).is_file() else []


def _run_folders(folder: Path) -> Iterable[Path]:
    order = {name: i for i, name in enumerate(_trials(folder))}
    if (folder / record.FILE).is_file() and not order:
        return [folder]
    inside = (path.parent for path in folder.glob(f"*/{record.FILE}") if not path.parent.name.endswith(".partial"))
    return sorted(inside, key=lambda path: (order.get(path.name, len(order)), path)) or [folder]


def is_sweeping(folder: Path) -> bool:
    """Whether a sweep is at work there. One that was killed gives itself away by its silence."""
    if not (folder / SWEEP).is_file():
        return False
    sweep = record.read_json(folder / SWEEP, "sweep")
    return sweep["running"] and record.seconds_since(sweep["updated"]) < record.SILENT_SECONDS
