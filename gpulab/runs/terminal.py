"""What `gpulab run`, `report` and `sweep` show in a terminal."""

from __future__ import annotations

import argparse
import contextlib
import functools
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from rich.console import Console

from gpulab.inspect.progress_bar import terminal_bar
from gpulab.runs import record

_BAR_SECONDS, _LOG_SECONDS = 0.5, 10.0
_STOP = getattr(signal, "SIGBREAK", signal.SIGTERM)  # what other programs send to ask for an end


def tell(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def command(run: Callable[[argparse.Namespace], int | None]) -> Callable[[argparse.Namespace], int | None]:
    """Makes SIGTERM (on Windows, Ctrl-Break) act as Ctrl-C, and turns a mistake in the command into a message."""

    @functools.wraps(run)
    def guarded(arguments: argparse.Namespace) -> int | None:
        before = signal.signal(_STOP, signal.default_int_handler)
        try:
            return run(arguments)
        except (OSError, ValueError) as error:
            tell(f"gpulab: {error}")
            return 2
        except KeyboardInterrupt:
            tell("gpulab: interrupted")
            return record.INTERRUPTED
        finally:
            signal.signal(_STOP, before)

    return guarded


class RunDisplay:
    """Passes a run's output on, above a bar. Where there is no terminal, a line now and then stands for the bar."""

    def __init__(self, folder: Path, quiet: bool) -> None:
        self.folder, self.quiet, self.console = folder, quiet, Console(stderr=True, force_jupyter=False)
        self._bar = terminal_bar(self.console)
        self._task, self._fits = self._bar.add_task("starting", total=None), 0
        self._shown_at, self._shown, self._within_line = time.perf_counter(), "", False

    def __enter__(self) -> RunDisplay:
        return self

    def __exit__(self, *exception: object) -> None:
        self._hide_bar()

    def _hide_bar(self) -> None:
        if self._bar.live.is_started:
            self._bar.live.stop()

    def update(self, output: str) -> None:
        if self.quiet:
            return
        if output:
            self._hide_bar()
            with contextlib.suppress(OSError):  # whoever read it has gone; the run goes on, and has its log
                encoding = sys.stdout.encoding or "utf-8"
                print(output.encode(encoding, "replace").decode(encoding), end="", flush=True)
            self._within_line = not output.endswith("\n")
        pause = _BAR_SECONDS if self.console.is_terminal else _LOG_SECONDS
        if not self._within_line and time.perf_counter() >= self._shown_at + pause:
            self._shown_at = time.perf_counter()
            self._show(record.Run(self.folder))

    def _show(self, run: record.Run) -> None:
        if not self.console.is_terminal:
            if run.position not in ("", self._shown):
                tell(f"[{run.record['seconds']:.0f} s] {run.position}")
            self._shown = run.position
            return
        fits = run.record["fits"]
        if len(fits) != self._fits:
            self._bar.remove_task(self._task)
            self._task = self._bar.add_task("", total=fits[-1]["total_steps"], completed=fits[-1]["step"])
            self._fits = len(fits)
        self._bar.update(self._task, description=run.position or "running", completed=fits[-1]["step"] if fits else 0)
        self._bar.live.start()
        self._bar.refresh()
