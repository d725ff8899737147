"""Runs from `gpulab run` and sweeps, in a notebook."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from gpulab.notebook.html import theme
from gpulab.notebook.html.plots import Plot
from gpulab.notebook.report import is_one_run, report_parts
from gpulab.notebook.views.run_comparison import comparison_frame
from gpulab.notebook.views.run_view import run_frame
from gpulab.notebook.widgets.live import LiveView
from gpulab.runs.comparing import Runs, is_sweeping, open_runs

_PAUSE_SECONDS = 0.5
_START_SECONDS = 20.0  # that a run may take to write its first record
_RESUME_SECONDS = 10.0  # that a run which had ended is watched for a new start


def show_runs(*folders: str | os.PathLike[str]) -> Runs:
    """Shows a run as its report does, or compares several."""
    runs = open_runs(*folders)
    theme.show(*report_parts(runs), text=repr(runs))
    return runs


def follow_runs(*folders: str | os.PathLike[str]) -> Runs:
    """Shows runs or a sweep live until they end. It only reads their files: an interrupt leaves them running.

    A command that was just given may not have touched the folder yet, so what has ended is watched a little longer.
    """
    paths = [Path(folder).expanduser() for folder in folders]
    ended_before = {path: _ending(path) for path in paths}
    deadline = time.monotonic() + _RESUME_SECONDS
    runs, view = _open_once_there(paths), LiveView()
    try:
        while True:
            endings = {path: _ending(path) for path in paths}
            runs = _open_once_there(paths)
            ended_before = {path: ending for path, ending in ended_before.items() if ending and ending == endings[path]}
            has_ended = all(endings.values())
            if has_ended and (not ended_before or time.monotonic() > deadline):
                return runs
            if view.is_live:
                above, plot, below = _frame(runs)
                waiting = theme.panel(theme.note("It has ended. Waiting a moment, in case it is being resumed."))
                view.update(waiting + above if has_ended else above, plot, below)
            time.sleep(_PAUSE_SECONDS)
    finally:
        view.finish(*_frame(runs), repr(runs))


def _ending(path: Path) -> list[str] | None:
    """When each run in the folder was started, if all have ended."""
    with contextlib.suppress(FileNotFoundError):
        sweeping, runs = is_sweeping(path), open_runs(path)
        if not sweeping and all(run.status != "running" for run in runs):
            return [run.record["started"] for run in runs]
    return None


def _open_once_there(paths: list[Path]) -> Runs:
    deadline = time.monotonic() + _START_SECONDS
    while True:
        try:
            return open_runs(*paths)
        except FileNotFoundError:
            if time.monotonic() > deadline and not any(map(is_sweeping, paths)):
                raise
            time.sleep(_PAUSE_SECONDS)


def _frame(runs: Runs) -> tuple[str, Plot, str]:
    return run_frame(runs[0]) if is_one_run(runs) else comparison_frame(runs)
