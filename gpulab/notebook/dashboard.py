"""The training dashboard: loss, accuracy, progress and the time of every dispatch in the step."""

from __future__ import annotations

import dataclasses
import time

from gpulab.inspect.anomaly.report import AnomalyError
from gpulab.inspect.profiler.sampling import Sampler, Snapshot
from gpulab.inspect.profiler.watching import Pace
from gpulab.inspect.progress_bar import figures_of
from gpulab.inspect.text import device_label, format_count
from gpulab.notebook.html import theme
from gpulab.notebook.html.plots import Plot
from gpulab.notebook.views.curves import Curves
from gpulab.notebook.views.dispatch_table import STYLE, plain_table
from gpulab.notebook.views.timing_summary import step_tiles
from gpulab.notebook.views.watch_view import LIVE_ROWS, add_step_bars, leave
from gpulab.notebook.widgets.live import LiveView
from gpulab.training.callbacks import Callback, Progress
from gpulab.training.divergence import NonFiniteError

_COLORS = {"finished": theme.GREEN, "stopped early": theme.GREEN, "interrupted": theme.ORANGE, "failed": theme.RED}


class Dashboard(Callback):
    """Shows training as it goes: `gl.fit(model, x, y, callbacks=[Dashboard()])`.

    When it ends, or is interrupted, a plain figure and table stay in the output, and `timings` has the data.
    """

    def __init__(self, title: str = "Training") -> None:
        self.title = title
        self.timings: Snapshot | None = None

    def on_start(self, progress: Progress) -> None:
        self._view, self._curves, self._pace = LiveView(), Curves(), Pace()
        self._started, self._earlier_steps = time.perf_counter(), progress.step
        self._first = self._started, progress.step
        self._recent: list[tuple[float, int]] = []  # times and steps, from after the first step, which compiles
        self._sampler = Sampler(training=True)
        self._draw(progress, self._sampler.snapshot())

    def on_progress(self, progress: Progress) -> None:
        if self._pace.seconds_left < 0.05:  # these calls have a rhythm of their own, which may be a little early
            with self._pace.update():
                self._note(progress)
                self._draw(progress, self._sampler.snapshot())

    def on_end(self, progress: Progress) -> None:
        try:
            self.timings = timings = self._sampler.stop()
        except BaseException:
            self._view.close()
            raise
        self._recent = [self._first, (time.perf_counter(), progress.step)]
        halted_at = _halted_at(progress)
        has_failed = not isinstance(progress.error, KeyboardInterrupt | None)
        if has_failed and not halted_at and progress.step == self._earlier_steps:  # the error says all there is
            self._view.close()
            return
        self._curves.follow(progress.history).halted_at = halted_at
        figures = ", ".join(f"{name} {value}" for name, value in self._figures(progress).items())
        text, timings = f"{self.title}: {_ending(progress)}. {figures}", _step_only(timings)
        if has_failed or progress.step == self._earlier_steps:  # a table would bury the error, or time no step
            curves = self._curves.plot(progress.total_steps, continued_at=self._earlier_steps)
            self._view.finish(self._headline(progress, dataclasses.replace(timings, step=None), True), curves, "", text)
        else:
            headline, plot = self._headline(progress, timings, ended=True), self._plot(progress, timings)
            leave(self._view, headline, plot, timings, f"{text}\n{timings.table(10)}")

    def _note(self, progress: Progress) -> None:
        mark = time.perf_counter(), progress.step
        if len(self._recent) == 1 and progress.step > self._recent[0][1]:  # there is a rate without the compiling now
            self._first = self._recent[0]
        self._recent = [*self._recent[-12:], mark]

    def _draw(self, progress: Progress, timings: Snapshot) -> None:
        if self._view.is_live:
            timings = _step_only(timings)
            self._curves.follow(progress.history)
            above, below = self._headline(progress, timings, ended=False), plain_table(timings.rows, LIVE_ROWS)
            self._view.update(above, self._plot(progress, timings), below)

    def _plot(self, progress: Progress, timings: Snapshot) -> Plot:
        if "timestamps" not in timings.device.features:
            return self._curves.plot(progress.total_steps, continued_at=self._earlier_steps)
        plot = self._curves.plot(progress.total_steps, height=430, bottom=0.44, continued_at=self._earlier_steps)
        add_step_bars(plot, timings, 3, 0.26)
        return plot

    def _steps_a_second(self) -> float:
        if not self._recent:
            return 0.0
        (then, earlier), (now, later) = self._recent[0], self._recent[-1]
        return max(later - earlier, 0) / max(now - then, 1e-9)

    def _figures(self, progress: Progress) -> dict[str, str]:
        return figures_of(progress) | {"steps a second": format_count(self._steps_a_second())}

    def _headline(self, progress: Progress, timings: Snapshot, ended: bool) -> str:
        total, rate = progress.total_steps, self._steps_a_second()
        clock = _clock(time.perf_counter() - self._started)
        if ended:
            state = f"{_ending(progress)} after {clock}"
        elif not self._recent:
            state = "compiling the step"
        else:
            state = f"{clock}, about {_clock((total - progress.step) / rate)} left" if total and rate else clock
        state += f", continued from step {self._earlier_steps:,}" if self._earlier_steps else ""
        done = progress.step / total if total else progress.epoch / progress.epochs if progress.epochs else float(ended)
        color = theme.BLUE if not ended else _COLORS[_ending(progress)]
        filled = theme.tag("i", style=f"width:{100 * done:.1f}%;background:{color}")
        parts = [
            theme.heading(self.title, f"{state}, on {device_label(timings.device)}"),
            theme.tag("div", filled, class_="gl-track", role="progressbar", aria_valuenow=f"{100 * done:.0f}"),
            theme.tiles(self._figures(progress) | step_tiles(timings.step)),
        ]
        if isinstance(progress.error, AnomalyError):
            parts.append(theme.note(f"Stopped by detect_anomaly in step {_halted_at(progress):,}.", kind="bad"))
        elif isinstance(progress.error, NonFiniteError):
            parts.append(theme.note(f"Stopped: {progress.error}", kind="bad"))
        elif ended and progress.error is None and not progress.stopped and 0 < progress.step == self._earlier_steps:
            parts.append(theme.note("This run had reached its end already, so no step was taken.", kind="warning"))
        elif ended and timings.step and timings.step.serial_us and timings.step.runs < 2:
            parts.append(theme.note("The step was timed in its first run, which may include the driver's compiling."))
        return theme.panel(STYLE, *parts)


def _step_only(timings: Snapshot) -> Snapshot:
    """Without validation, and without what ran once at the start, whose time may be a driver's compiling."""
    return dataclasses.replace(timings, other_rows=[])


def _halted_at(progress: Progress) -> int | None:
    """The step that a NaN or an infinity stopped."""
    if isinstance(progress.error, NonFiniteError):
        return progress.error.step
    return progress.step + 1 if isinstance(progress.error, AnomalyError) else None


def _ending(progress: Progress) -> str:
    if progress.error is None:
        return "stopped early" if progress.stopped else "finished"
    return "interrupted" if isinstance(progress.error, KeyboardInterrupt) else "failed"


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60) if seconds >= 60 else (0, seconds)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds:.1f} s"
