"""Training's progress in a terminal."""

from __future__ import annotations

import time

from rich import progress as bars
from rich.console import Console
from rich.table import Column

from gpulab.training.callbacks import Callback, Progress

_LOG_SECONDS = 10.0


def figures_of(progress: Progress) -> dict[str, str]:
    """The step, the epoch and the latest metrics, as text."""

    def out_of(count: int, total: int | None) -> str:
        return f"{count:,}" if total is None else f"{count:,} / {total:,}"

    figures = {"step": out_of(progress.step, progress.total_steps)}
    figures |= {"epoch": out_of(progress.epoch, progress.epochs)} if progress.epochs or progress.epoch else {}
    for name, value in progress.history.latest().items():
        figures[name.replace("_", " ")] = f"{value:.1%}" if name.endswith("accuracy") else f"{value:.4g}"
    return figures


def terminal_bar(console: Console) -> bars.Progress:
    """A bar of one line that is drawn only when told to, and leaves nothing behind."""
    text = bars.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
    columns = bars.BarColumn(20), bars.TaskProgressColumn(), bars.TimeRemainingColumn(compact=True), text
    return bars.Progress(
        *columns,
        console=console,
        expand=True,
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )


class ProgressBar(Callback):
    """A bar on standard error: `gl.fit(model, x, y, callbacks=[ProgressBar()])`. A log gets a line now and then."""

    def __init__(self, console: Console | None = None) -> None:
        self.console = console or Console(stderr=True, force_jupyter=False)

    def on_start(self, progress: Progress) -> None:
        self._bar = terminal_bar(self.console)
        self._task = self._bar.add_task("compiling", total=progress.total_steps, completed=progress.step)
        self._logged_at = time.perf_counter()
        if self.console.is_terminal:
            self._bar.start()

    def on_progress(self, progress: Progress) -> None:
        if self.console.is_terminal:
            self._bar.update(self._task, completed=progress.step, description=_line(progress), refresh=True)
        elif time.perf_counter() - self._logged_at >= _LOG_SECONDS:
            self._log(progress)

    def on_end(self, progress: Progress) -> None:
        if self.console.is_terminal:
            self._bar.stop()
        self._log(progress)

    def _log(self, progress: Progress) -> None:
        self._logged_at = time.perf_counter()
        self.console.out(_line(progress), highlight=False)


def _line(progress: Progress) -> str:
    return ", ".join(f"{name} {value}" for name, value in figures_of(progress).items())
