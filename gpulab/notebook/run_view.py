"""A recorded run, drawn by the code that draws a live one."""

from __future__ import annotations

from typing import Any

import plotly.graph_objects as go

from gpulab.inspect.text import device_label, format_count, format_time
from gpulab.notebook import theme
from gpulab.notebook.curves import Curves
from gpulab.notebook.dispatch_table import MOST_ROWS, STYLE, plain_table
from gpulab.notebook.plots import Plot, as_figure, title
from gpulab.notebook.theme import Markup, tag
from gpulab.notebook.timing_summary import summary
from gpulab.notebook.watch_view import LIVE_ROWS, add_step_bars, watch_plot
from gpulab.runs.comparing import headline
from gpulab.runs.curves import StoredCurve
from gpulab.runs.record import Run, broken_step, format_metric
from gpulab.runtime.memory import format_bytes

STATUS_COLORS = {"running": theme.BLUE, "finished": theme.GREEN, "interrupted": theme.ORANGE}
_MOST_FITS = 8
_ACROSS = 3


def status_color(run: Run) -> str:
    return STATUS_COLORS.get(run.status, theme.RED)


def run_parts(run: Run) -> list[go.Figure | str]:
    """The outputs that show a run: its numbers, the curves of each `fit`, and its dispatches."""
    parts: list[go.Figure | str] = [overview(run)]
    fits = list(enumerate(run.record["fits"], 1))
    for number, fit in fits[-_MOST_FITS:]:
        name = "Training" if len(fits) == 1 else f"Training {number} of {len(fits)}"
        remark = f"{fit['model']}, {fit['step']:,} steps in {format_time(1e6 * fit['seconds'])}"
        parts += [theme.panel(theme.heading(name, remark)), as_figure(fit_curves(fit).plot(fit["total_steps"]))]
    if (plot := _recorded_plot(run))["data"]:
        parts += [theme.panel(theme.heading("Recorded values")), as_figure(plot)]
    if (timings := run.timings) is not None:
        remark = theme.note("Times are medians of a sample of the steps, and calls are estimated from it.")
        parts += [summary("Dispatches", timings, timings.step, remark), as_figure(watch_plot(timings))]
        parts.append(plain_table(timings.rows, MOST_ROWS))
    return parts


def run_frame(run: Run) -> tuple[str, Plot, str]:
    """The run as the training dashboard would show it now."""
    fit, timings = (run.record["fits"] or [None])[-1], run.timings
    if fit is None:
        plot = _recorded_plot(run)
        plot = plot if plot["data"] or timings is None else watch_plot(timings)
    elif timings is None or "timestamps" not in timings.device.features:
        plot = fit_curves(fit).plot(fit["total_steps"])
    else:
        plot = fit_curves(fit).plot(fit["total_steps"], height=400, bottom=0.46)
        add_step_bars(plot, timings, 3, 0.27)
    return overview(run), plot, "" if timings is None else plain_table(timings.rows, LIVE_ROWS)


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
    settings = ", ".join(f"{name} = {value!r}" for name, value in (run.parameters | {"seed": record["seed"]}).items())
    facts = [f"Started {record['started'][:16].replace('T', ' ')} UTC with {settings}."]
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
    for fit in record["fits"]:
        if step := broken_step(fit):
            parts.append(theme.note(f"The loss was not finite at step {step:,}.", kind="bad"))
    if run.error:
        details = run.error.partition("\n")[2].strip()
        parts += [theme.note(headline(run.error), kind="bad"), tag("pre", details) if details else Markup()]
    return theme.panel(STYLE, *parts)


def small_plots(traces: dict[str, list[dict[str, Any]]], across: int) -> Plot:
    """A plot for each name, in rows. The names are HTML."""
    across = max(1, min(across, len(traces)))
    rows = max(1, -(-len(traces) // across))
    plot: Plot = {"data": [], "layout": {"height": 250 * rows if traces else 10, "annotations": []}}
    for i, (name, lines) in enumerate(traces.items()):
        suffix, (row, column) = str(i + 1) if i else "", divmod(i, across)
        left, top = column * 1.06 / across, 1 - row * (1 + 0.3 / rows) / rows
        plot["data"] += [line | {"type": "scatter", "xaxis": f"x{suffix}", "yaxis": f"y{suffix}"} for line in lines]
        sideways = [left, min(1.0, left + 1.06 / across - 0.06)]
        upward = [max(0.0, top - (0.7 + 0.3 / rows) / rows), top]
        plot["layout"][f"xaxis{suffix}"] = {"domain": sideways, "anchor": f"y{suffix}", "rangemode": "nonnegative"}
        plot["layout"][f"yaxis{suffix}"] = {"domain": upward, "anchor": f"x{suffix}", "nticks": 6}
        plot["layout"]["annotations"].append(title(name, left, top))
    return plot


def _recorded_plot(run: Run) -> Plot:
    curves = {name: StoredCurve(stored) for name, stored in run.record["recorded"].items() if stored["length"] > 1}
    look = {"mode": "lines", "line": {"color": theme.BLUE, "width": 1.5}, "showlegend": False, "name": ""}
    traces = {f"<b>{theme.label(name)}</b>": [look | {"x": c.steps, "y": c.mean}] for name, c in curves.items()}
    return small_plots(traces, _ACROSS)
