"""Several runs in one table and one figure."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import numpy as np
import plotly.colors

from gpulab.inspect.text import format_time
from gpulab.notebook import theme
from gpulab.notebook.dispatch_table import phase_color
from gpulab.notebook.plots import Plot
from gpulab.notebook.run_view import fit_curves, small_plots, status_color
from gpulab.notebook.theme import Markup, tag
from gpulab.runs.comparing import Runs, headline
from gpulab.runs.curves import StoredCurve
from gpulab.runs.record import Run

_COLORS = (*theme.COLORS, *plotly.colors.qualitative.Dark2, *plotly.colors.qualitative.Safe)
_MOST_DISPATCHES, _MOST_COLUMNS = 60, 12


def comparison_frame(runs: Runs) -> tuple[str, Plot, str]:
    """The runs' numbers, their curves, and the time of each dispatch of their steps."""
    return _table(runs), _plot(runs), _dispatches(runs)


def _color(position: int) -> str:
    return _COLORS[position % len(_COLORS)]


def _table(runs: Runs) -> Markup:
    columns: dict[str, list[Any]] = runs.columns()
    columns["run"] = [theme.dot(_color(i), label) for i, label in enumerate(runs.labels)]
    columns["status"] = [tag("span", run.status, style=f"color:{status_color(run)}") for run in runs]
    for name in runs.metric_names:
        finished = [run.metrics.get(name, math.nan) for run in runs if run.status == "finished"]
        if name.endswith(("loss", "accuracy")) and name not in runs[0].parameters and not np.isnan(finished).all():
            best = runs.best(name).metrics[name]
            cells = zip(runs, columns[name], strict=True)
            columns[name] = [tag("b", cell) if run.metrics.get(name) == best else cell for run, cell in cells]
    header = [name.replace("_", " ") if name in runs.metric_names else name for name in columns]
    errors = [
        theme.note(f"{label}: {headline(run.error)}", kind="bad")
        for label, run in zip(runs.labels, runs, strict=True)
        if run.error
    ]
    heading = theme.heading(f"{len(runs)} runs", f"{len(runs) - len(runs.unfinished)} finished")
    return theme.panel(heading, theme.table(header, zip(*columns.values(), strict=True), header[2:]), *errors)


def _curves(run: Run) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Those of its last `fit`, and those that it recorded itself."""
    found = {}
    for fit in run.record["fits"][-1:]:
        series = fit_curves(fit).series
        for name in ("loss", "validation_loss", "accuracy", "validation_accuracy"):
            steps = series["validation_steps"].mean if name.startswith("validation") else series[name].steps
            if series[name].length:
                found[f"<b>{name.replace('_', ' ').capitalize()}</b> by step"] = steps, series[name].mean
    for name, stored in run.record["recorded"].items():
        if (curve := StoredCurve(stored)).length > 1:
            found[f"<b>{theme.label(name)}</b>"] = curve.steps, curve.mean
    return found


def _plot(runs: Runs) -> Plot:
    traces: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for position, (label, run) in enumerate(zip(runs.labels, runs, strict=True)):
        for i, (name, (x, y)) in enumerate(_curves(run).items()):
            line: dict[str, Any] = {"x": x, "y": y, "mode": "lines" if len(y) > 20 else "lines+markers"}
            line |= {"name": theme.label(label), "legendgroup": str(position), "showlegend": not i}
            line |= {"line": {"color": _color(position), "width": 1.5}, "marker": {"size": 4}}
            traces[name].append(line | {"hoverlabel": {"namelength": -1}})
    plot = small_plots(traces, 2)
    for i, (name, lines) in enumerate(traces.items()):
        axis, values = plot["layout"][f"yaxis{i + 1 if i else ''}"], np.concatenate([line["y"] for line in lines])
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        if "accuracy<" in name.lower() and high <= 1:
            axis["tickformat"] = ".0%"
        elif low > 0 and high > 30 * low:
            axis |= {"type": "log", "dtick": max(1, round(np.log10(high / low) / 5)), "tickformat": "~g"}
    plot["layout"]["legend"] = {"orientation": "v", "x": 1.01, "y": 1, "yanchor": "top", "tracegroupgap": 0}
    return plot


def _dispatches(runs: Runs) -> Markup:
    timed = [(i, run) for i, run in enumerate(runs) if run.record["step"] and run.record["step"]["serial_us"]]
    timed, labels = timed[:_MOST_COLUMNS], runs.labels
    times: dict[tuple[str, str, str], dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for position, run in timed:
        for row in run.record["dispatches"]:
            if row["in_step"]:
                times[row["name"], row["layer"], row["phase"]][position] += row["gpu_us"]
    if not times:
        return Markup()
    slowest = sorted(times, key=lambda key: -max(times[key].values()))[:_MOST_DISPATCHES]
    most = max(times[slowest[0]].values()) or 1

    def cell(us: float | None, position: int) -> str:
        return theme.bar((us or 0) / most, _color(position), format_time(us))

    rows = [
        [
            name,
            layer,
            theme.dot(phase_color(phase), phase),
            *(cell(times[name, layer, phase].get(i), i) for i, _ in timed),
        ]
        for name, layer, phase in slowest
    ]
    header = ["dispatch", "layer", "phase", *(labels[i] for i, _ in timed)]
    heading = theme.heading("Dispatches of the step", "GPU time, the slowest first")
    return theme.panel(heading, theme.table(header, rows, header[3:]))
