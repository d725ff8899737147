"""Runs from `gpulab run` and sweeps, in a notebook."""

from __future__ import annotations

import os
import time
from pathlib import Path

from gpulab.notebook import theme
from gpulab.notebook.live import LiveView
from gpulab.notebook.plots import Plot
from gpulab.notebook.report import report_parts
from gpulab.notebook.run_comparison import comparison_frame
from gpulab.notebook.run_view import run_frame
from gpulab.runs.comparing import Runs, is_sweeping, open_runs

_PAUSE_SECONDS = 0.5
_START_SECONDS = 20.0  # that a run may take to write its first record


def show_runs(*folders: str | os.PathLike[str]) -> Runs:
    """Shows a run as its report does, or compares several."""
    runs = open_runs(*folders)
    theme.show(*report_parts(runs), text=repr(runs))
    return runs


def follow_runs(*folders: str | os.PathLike[str]) -> Runs:
    """Shows runs or a sweep live until they end. It only reads their files: an interrupt leaves them running."""
    paths = [Path(folder).expanduser() for folder in folders]
    runs, view = _open_once_there(paths), LiveView()
    try:
        while True:
            sweeping = any(map(is_sweeping, paths))
            runs = _open_once_there(paths)
            if not sweeping and all(run.status != "running" for run in runs):
                return runs
            if view.is_live:
                view.update(*_frame(runs))
            time.sleep(_PAUSE_SECONDS)
    finally:
        view.finish(*_frame(runs), repr(runs))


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
    return run_frame(runs[0]) if len(runs) == 1 else comparison_frame(runs)
