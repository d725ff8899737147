"""Several runs in one table and one figure."""

from __future__ import annotations

import colorsys
import math
from collections import defaultdict
from typing import Any

import numpy as np

from gpulab.inspect.text import counted, format_time, shorten
from gpulab.notebook.html import theme
from gpulab.notebook.html.plots import Plot
from gpulab.notebook.html.theme import Markup, tag
from gpulab.notebook.views.dispatch_table import phase_color
from gpulab.notebook.views.run_view import RUNS_STYLE, fit_curves, recorded_curves, small_plots, status_color
from gpulab.runs.comparing import Runs, headline, higher_is_better
from gpulab.runs.record import Run

_MOST_DISPATCHES, _LONGEST_LABEL = 60, 30
_TITLES = {
    "loss": "Loss by step",
    "validation_loss": "Validation loss",
    "accuracy": "Accuracy by step",
    "validation_accuracy": "Validation accuracy",
}
_GOLDEN_TURN = 0.381966  # hues this far apart never come close to repeating
_LEGEND_ROWS, _LEGEND_ROW_HEIGHT = 8, 20


def comparison_frame(runs: Runs) -> tuple[str, Plot, str]:
    """The runs' numbers, their curves, and the time of each dispatch of their steps."""
    return _table(runs), _plot(runs), _dispatches(runs)


def _color(position: int) -> str:
    """Of middling lightness, and another for every run."""
    if position < len(theme.COLORS):
        return theme.COLORS[position]
    channels = colorsys.hls_to_rgb(position * _GOLDEN_TURN % 1, (0.42, 0.52, 0.62)[position % 3], 0.55)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def _labels(runs: Runs) -> list[str]:
    """Short names that differ. Trials leave out what they share, and are numbered if the rest is still too long."""
    labels = runs.labels
    if are_trials := len(runs) > 1 and all("=" in label for label in labels):
        shared = set.intersection(*(set(label.split(",")) for label in labels))
        own = [",".join(part for part in label.split(",") if part not in shared) for label in labels]
        labels = own if all(own) else labels
    if max(map(len, labels)) <= _LONGEST_LABEL:
        return labels
    return [f"#{n}" if are_trials else shorten(f"#{n} {label}", _LONGEST_LABEL) for n, label in enumerate(labels, 1)]


def _table(runs: Runs) -> Markup:
    labels = _labels(runs)
    columns: dict[str, list[Any]] = runs.columns(labels)
    columns["run"] = [tag("span", theme.dot(_color(i), labels[i]), title=whole) for i, whole in enumerate(runs.labels)]
    columns["status"] = [tag("span", run.status, style=f"color:{status_color(run)}") for run in runs]
    for name in runs.metric_names:
        finished = [run.metrics.get(name, math.nan) if run.status == "finished" else math.nan for run in runs]
        if higher_is_better(name) is not None and not np.isnan(finished).all():
            best, cells = runs.best(name).metrics[name], zip(finished, columns[name], strict=True)
            columns[name] = [tag("b", cell) if value == best else cell for value, cell in cells]
    header = [name.replace("_", " ") if name in _TITLES else name for name in columns]
    shared = ", ".join(f"{name} = {shorten(cell, 200)}" for name, cell in runs.shared_settings.items())
    notes = [theme.note(f"The same in every run: {shared}.")] if shared else []
    notes += [theme.note(runs.waiting_text, kind="warning")] if runs.waiting else []
    for label, run in zip(labels, runs, strict=True):
        notes += [theme.note(f"{label}: {headline(run.error)}", kind="bad")] if run.error else []
    heading = theme.heading(
        counted(len(runs) + len(runs.waiting), "run"), f"{len(runs) - len(runs.unfinished)} finished"
    )
    table = theme.table(header, zip(*columns.values(), strict=True), header[2:])
    return theme.panel(RUNS_STYLE, heading, table, *notes, class_="gl-runs gl-every-run")


def _curves(run: Run) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Those of its last `fit`, and those that it recorded itself."""
    found = {}
    for fit in run.record["fits"][-1:]:
        series = fit_curves(fit).series
        for name, title in _TITLES.items():
            steps = series["validation_steps"].mean if name.startswith("validation") else series[name].steps
            if series[name].length:
                found[title] = steps, series[name].mean
    return found | {name: (curve.steps, curve.mean) for name, curve in recorded_curves(run).items()}


def _plot(runs: Runs) -> Plot:
    traces: dict[str, list[dict[str, Any]]] = defaultdict(list)
    labels = _labels(runs)
    for position, (label, run) in enumerate(zip(runs.labels, runs, strict=True)):
        for i, (name, (x, y)) in enumerate(_curves(run).items()):
            line: dict[str, Any] = {"x": x, "y": y, "mode": "lines" if len(y) > 20 else "lines+markers"}
            line |= {
                "name": theme.label(labels[position]),
                "legendgroup": str(position),
                "showlegend": not i,
            }
            line |= {"line": {"color": _color(position), "width": 1.5}, "marker": {"size": 4}}
            traces[name].append(line | {"hovertemplate": f"%{{x:,.0f}}: %{{y:.4g}}<extra>{theme.label(label)}</extra>"})
    # With more runs than a legend has room for, the table's dots and the pointer name the curves.
    entry_width = 45 + 7 * max(map(len, labels))
    legend_rows = math.ceil(
        sum(line["showlegend"] for lines in traces.values() for line in lines)
        / max(1, theme.NARROWEST_PLOT // entry_width)
    )
    has_legend = legend_rows <= _LEGEND_ROWS
    plot = small_plots(traces, has_legend * legend_rows * _LEGEND_ROW_HEIGHT)
    for i, (name, lines) in enumerate(traces.items()):
        axis, values = plot["layout"][f"yaxis{i + 1 if i else ''}"], np.concatenate([line["y"] for line in lines])
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        if "accuracy" in name.lower() and high <= 1:
            axis["tickformat"] = ".0%"
        elif low > 0 and high > 30 * low:
            axis |= {"type": "log", "dtick": max(1, round(np.log10(high / low) / 5)), "tickformat": "~g"}
    under_ticks = -30 / max(1, plot["layout"]["height"] - sum(plot["layout"]["margin"].values()))
    plot["layout"] |= {"showlegend": has_legend, "legend": {"y": under_ticks, "yanchor": "top", "tracegroupgap": 0}}
    return plot


def _dispatches(runs: Runs) -> Markup:
    timed = [(i, run) for i, run in enumerate(runs) if run.record["step"] and run.record["step"]["serial_us"]]
    times: dict[tuple[str, str, str], dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for position, run in timed:
        for row in run.timings.step_rows if run.timings else ():
            times[row.label, row.layer, row.phase][position] += row.gpu_us or 0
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
    labels = [label.replace(",", ", ") for label in _labels(runs)]  # so that a heading can wrap
    header = ["dispatch", "layer", "phase", *(labels[i] for i, _ in timed)]
    heading = theme.heading("Dispatches of the step", "GPU time, the slowest first")
    quicker, untimed = len(times) - len(slowest), len(runs) - len(timed)
    notes = [f"{counted(quicker, 'quicker dispatch')} not listed."] * bool(quicker)
    notes += [f"No step was timed in {counted(untimed, 'run')}."] * bool(untimed)
    table = theme.table(header, rows, header[3:])
    return theme.panel(RUNS_STYLE, heading, table, *map(theme.note, notes), class_="gl-runs")
