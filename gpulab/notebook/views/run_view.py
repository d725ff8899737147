"""A recorded run, drawn by the code that draws a live one."""

from __future__ import annotations

import dataclasses
import math
from types import SimpleNamespace
from typing import Any

import plotly.graph_objects as go

from gpulab.inspect.profiler.sampling import Snapshot
from gpulab.inspect.text import device_label, format_count, format_time, shorten
from gpulab.notebook.html import theme
from gpulab.notebook.html.plots import Plot, as_figure, title
from gpulab.notebook.html.theme import Markup, tag
from gpulab.notebook.views.curves import Curves
from gpulab.notebook.views.dispatch_table import MOST_ROWS, STYLE, plain_table
from gpulab.notebook.views.timing_summary import summary
from gpulab.notebook.views.watch_view import LIVE_ROWS, add_step_bars, watch_plot
from gpulab.runs.comparing import headline
from gpulab.runs.curves import StoredCurve
from gpulab.runs.record import Run, broken_step, format_metric
from gpulab.runtime.memory.pool import format_bytes

STATUS_COLORS = {"running": theme.BLUE, "finished": theme.GREEN, "interrupted": theme.ORANGE}
_MOST_FITS = 8
_ACROSS = 2
_GAP_ACROSS, _ROW_HEIGHT, _GAP_HEIGHT = 0.14, 174, 66  # a share of the width; pixels
_LETTER_WIDTH = 7.5  # pixels, in a title
RUNS_STYLE = theme.style_sheet("runs.css")


def status_color(run: Run) -> str:
    return STATUS_COLORS.get(run.status, theme.RED)


def run_parts(run: Run) -> list[go.Figure | str]:
    """The outputs that show a run: its numbers, the curves of each `fit`, and its dispatches."""
    parts: list[go.Figure | str] = [overview(run)]
    fits = list(enumerate(run.record["fits"], 1))
    if len(fits) > _MOST_FITS:
        left_out = f"The curves of the first {len(fits) - _MOST_FITS} trainings are in the run's `histories`."
        parts.append(theme.panel(theme.note(left_out)))
    for number, fit in fits[-_MOST_FITS:]:
        name = "Training" if len(fits) == 1 else f"Training {number} of {len(fits)}"
        remark = f"{fit['model']}, {fit['step']:,} steps in {format_time(1e6 * fit['seconds'])}"
        parts += [theme.panel(theme.heading(name, remark)), as_figure(fit_curves(fit).plot(fit["total_steps"]))]
    if (plot := _recorded_plot(run))["data"]:
        parts += [theme.panel(theme.heading("Recorded values")), as_figure(plot)]
    if (timings := run.timings) is not None:
        remark = theme.note("Times are medians of a sample of the steps, and calls are estimated from it.")
        if fits and timings.step is None:
            remark = theme.note("No training step was timed in this run, so these dispatches are its other work.")
        parts += [summary("Dispatches", timings, timings.step, remark), as_figure(_timings_plot(timings))]
        parts.append(plain_table(timings.rows, MOST_ROWS))
    return parts


def run_frame(run: Run) -> tuple[str, Plot, str]:
    """The run as the training dashboard would show it now."""
    fit, timings = (run.record["fits"] or [None])[-1], run.timings
    if fit is None:
        plot = _recorded_plot(run)
        plot = plot if plot["data"] or timings is None else _timings_plot(timings)
    elif timings is None or not _has_timed_step(timings):
        plot = fit_curves(fit).plot(fit["total_steps"])
    else:
        plot = fit_curves(fit).plot(fit["total_steps"], height=400, bottom=0.46)
        add_step_bars(plot, timings, 3, 0.27)
    return overview(run), plot, "" if timings is None else plain_table(timings.rows, LIVE_ROWS)


def _has_timed_step(timings: Snapshot) -> bool:
    return any(row.gpu_us for row in timings.step_rows)


def _timings_plot(timings: Snapshot) -> Plot:
    """With no chart of the step where it would be empty."""
    if not _has_timed_step(timings):
        untimed: Any = SimpleNamespace(**vars(timings.device) | {"features": ()})
        timings = dataclasses.replace(timings, device=untimed)
    return watch_plot(timings)


def fit_curves(fit: dict[str, Any]) -> Curves:
    curves = Curves()
    curves.series |= {name: StoredCurve(stored) for name, stored in fit["curves"].items()}
    return curves


def overview(run: Run) -> Markup:
    record, tiles, done = run.record, {}, float(run.status == "finished")
    for fit in record["fits"][-1:]:
        tiles["step"] = f"{fit['step']:,}" + (f" / {fit['total_steps']:,}" if fit["total_steps"] else "")
        tiles["steps a second"] = format_count(fit["seconds"] and fit["step"] / fit["seconds"])
        done = max(done, fit["step"] / fit["total_steps"] if fit["total_steps"] else 0)
    tiles |= {name.replace("_", " "): format_metric(name, value) for name, value in run.metrics.items()}
    tiles |= {"peak memory": format_bytes(record["memory"]["peak"])} if record["memory"] else {}
    state = f"{run.status} {'for' if run.status == 'running' else 'after'} {format_time(1e6 * record['seconds'])}"
    filled = tag("i", style=f"width:{100 * done:.1f}%;background:{status_color(run)}")
    settings = [f"{name} = {shorten(repr(value), 200)}" for name, value in run.parameters.items()]
    settings += [f"seed {record['seed']}", *(f"a swapped {file}" for file in record.get("shaders", ()))]
    facts = [f"Started {record['started'][:16].replace('T', ' ')} UTC with {', '.join(settings)}."]
    if rest := [f"{name} = {code}" for name, code in record.get("defaults", {}).items() if name not in run.parameters]:
        facts.append(f"At their defaults: {', '.join(rest)}.")
    if (timings := run.timings) is not None:
        facts.append(f"{device_label(timings.device)}, driver {timings.device.driver}.")
    parts = [
        theme.heading(run.name, f"{record['target'].rpartition('/')[2]}, {state}"),
        tag("div", filled, class_="gl-track"),
        theme.tiles(tiles),
        theme.note(" ".join(facts)),
    ]
    if run.status == "lost":
        parts.append(theme.note(f"Nothing has been heard of it since {record['updated']}.", kind="bad"))
    for number, fit in enumerate(record["fits"], 1):
        if step := broken_step(fit):
            parts.append(theme.note(f"The loss was not finite at step {step:,}.", kind="bad"))
        if fit.get("error") and (number < len(record["fits"]) or run.status == "finished"):
            parts.append(theme.note(f"Training {number} was stopped by {fit['error']}", kind="warning"))
    if run.error:
        details = run.error.partition("\n")[2].strip()
        parts += [theme.note(headline(run.error), kind="bad"), tag("pre", details) if details else Markup()]
    return theme.panel(STYLE, RUNS_STYLE, *parts, class_="gl-runs")


def small_plots(traces: dict[str, list[dict[str, Any]]], below: int = 0) -> Plot:
    """A plot for each name, in rows, and `below` more pixels under them."""
    across = max(1, min(_ACROSS, len(traces)))
    rows, width = math.ceil(len(traces) / across), (1 + _GAP_ACROSS) / across - _GAP_ACROSS
    height, margin = rows * (_ROW_HEIGHT + _GAP_HEIGHT) - _GAP_HEIGHT, {"t": 36, "b": 40 + below}
    layout = {"height": height + sum(margin.values()) if traces else 10, "margin": margin, "annotations": []}
    plot: Plot = {"data": [], "layout": layout}
    for i, (name, lines) in enumerate(traces.items()):
        suffix, (row, column) = str(i + 1) if i else "", divmod(i, across)
        left, top = column * (width + _GAP_ACROSS), 1 - row * (_ROW_HEIGHT + _GAP_HEIGHT) / height
        plot["data"] += [line | {"type": "scatter", "xaxis": f"x{suffix}", "yaxis": f"y{suffix}"} for line in lines]
        sideways = {"domain": [left, min(1.0, left + width)], "rangemode": "nonnegative", "tickangle": 0}
        upward = {"domain": [max(0.0, top - _ROW_HEIGHT / height), top], "nticks": 6}
        plot["layout"][f"xaxis{suffix}"] = sideways | {"anchor": f"y{suffix}"}
        plot["layout"][f"yaxis{suffix}"] = upward | {"anchor": f"x{suffix}"}
        letters = int((width * theme.NARROWEST_PLOT + 25) / _LETTER_WIDTH)
        plot["layout"]["annotations"].append(title(f"<b>{theme.label(shorten(name, letters))}</b>", left, top))
    return plot


def recorded_curves(run: Run) -> dict[str, StoredCurve]:
    """What `gl.record` was given more than once."""
    return {name: StoredCurve(stored) for name, stored in run.record["recorded"].items() if stored["length"] > 1}


def _recorded_plot(run: Run) -> Plot:
    look = {"mode": "lines", "line": {"color": theme.BLUE, "width": 1.5}, "showlegend": False, "name": ""}
    return small_plots({name: [look | {"x": c.steps, "y": c.mean}] for name, c in recorded_curves(run).items()})
