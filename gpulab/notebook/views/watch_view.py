"""Live timings of any cell."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from gpulab.inspect.profiler.sampling import Snapshot
from gpulab.inspect.profiler.watching import Watch, watch
from gpulab.inspect.text import format_time, shorten
from gpulab.notebook.html import theme
from gpulab.notebook.html.plots import Plot, time_unit, title
from gpulab.notebook.views.dispatch_table import phase_color, plain_table, selectable_table
from gpulab.notebook.views.profile_view import hover_text
from gpulab.notebook.views.timing_summary import summary
from gpulab.notebook.widgets.live import LiveView

LIVE_ROWS = 40
_MOST_BARS = 1100
_NAME_SPACING, _LETTER_REACH = 16, 4.2  # pixels across, of names that are set at 45 degrees


class _Bar(NamedTuple):
    name: str
    phase: str
    gpu_us: float
    hover: str
    row: int


def _step_bars(snapshot: Snapshot) -> list[_Bar]:
    """The step's dispatches in order. Those that only pad or move data share one bar for each kind, at the end."""
    bars: list[_Bar] = []
    chores: dict[str, list[_Bar]] = defaultdict(list)
    for row, number in zip(snapshot.step_rows[:_MOST_BARS], snapshot.row_numbers, strict=False):
        bar = _Bar(row.label, row.phase, row.gpu_us or 0.0, hover_text(row), number)
        is_chore = row.phase == "transfer" or (row.name in ("fill", "padding") and not row.fused)
        (chores[bar.name] if is_chore else bars).append(bar)
    for kind, parts in chores.items():
        bar, total = max(parts, key=lambda part: part.gpu_us), sum(part.gpu_us for part in parts)
        name = f"{kind} ×{len(parts)}"
        hover = f"<b>{theme.label(name)}</b> {format_time(total)} together"
        bars.append(bar._replace(name=name, gpu_us=total, hover=hover) if len(parts) > 1 else bar)
    return bars


def add_step_bars(plot: Plot, snapshot: Snapshot, axis: int, top: float) -> None:
    """Fills the figure below `top` with a bar for each dispatch of the step. A bar's `customdata` is its row."""
    rows = _step_bars(snapshot)
    times = np.array([row.gpu_us for row in rows])
    size, unit = time_unit(times.max(initial=0))
    bars: dict[str, Any] = {"type": "bar", "xaxis": f"x{axis}", "yaxis": f"y{axis}", "showlegend": False}
    bars |= {"x0": 1, "y": times / size, "hovertext": [row.hover for row in rows], "hoverinfo": "text"}
    bars |= {"marker": {"color": [phase_color(row.phase) for row in rows], "line": {"width": 0}}}
    plot["data"].append(bars | {"customdata": [row.row for row in rows]})
    named = _worth_naming(times)
    names = [theme.label(shorten(rows[i].name, _room_for_name((i + 0.5) / len(rows)))) for i in named]
    ticks = {"tickvals": [i + 1 for i in named], "ticktext": names}
    look = {"tickfont": {"size": 10}, "tickangle": -45, "showgrid": False, "automargin": False}
    plot["layout"][f"xaxis{axis}"] = {"anchor": f"y{axis}"} | ticks | look
    plot["layout"]["margin"] = plot["layout"].get("margin", {}) | {"b": 124}
    plot["layout"]["height"] += 50
    heights = {"domain": [0, top], "ticksuffix": f" {unit}", "rangemode": "tozero", "nticks": 4}
    plot["layout"][f"yaxis{axis}"] = {"anchor": f"x{axis}"} | heights
    phases = dict.fromkeys(phase for phase in theme.PHASE_COLORS for row in rows if row.phase == phase)
    key = "   ".join(f'<span style="color:{phase_color(phase)}">■</span> {phase}' for phase in phases)
    plot["layout"]["annotations"] += [
        title("<b>The step's dispatches</b> in order; fills and transfers last", 0, top),
        title(key, 0.5, 0) | {"xanchor": "center", "yshift": -124},
    ]


def _room_for_name(across: float) -> int:
    """How many letters fit below and to the left of a bar that is this share of the way across."""
    return min(22, int((48 + across * theme.NARROWEST_PLOT) / _LETTER_REACH))


def _worth_naming(times: np.ndarray) -> list[int]:
    """The positions of as many bars as have room for a name, the tallest first."""
    apart, named = len(times) * _NAME_SPACING / theme.NARROWEST_PLOT, list[int]()
    for i in np.argsort(-times, kind="stable").tolist():
        if all(abs(i - other) >= apart for other in named):
            named.append(i)
    return sorted(named)


def watch_plot(snapshot: Snapshot) -> Plot:
    """The rate of dispatches, the device's load and the live memory over time, above the step's dispatches."""
    seconds, compute, dispatches, live = np.array(snapshot.readings, float).T

    def rate(totals: np.ndarray) -> np.ndarray:
        rates = np.diff(totals) / np.diff(seconds)
        return np.concatenate([rates[:1], rates])

    curves: list[tuple[str, np.ndarray, dict[str, Any], str]] = []
    curves.append(("Dispatches/s", rate(dispatches), {"tickformat": "~s"}, theme.BLUE))
    timed = "timestamps" in snapshot.device.features
    if timed:
        busy = np.minimum(1, rate(compute))
        curves.append(("Device busy", busy, {"tickformat": ".0%", "range": [0, 1.05]}, theme.GREEN))
    curves.append(("Live MiB", live / 2**20, {"tickformat": ".4~r"}, theme.PURPLE))
    plot: Plot = {"data": [], "layout": {"height": 370 if timed else 190, "showlegend": False, "annotations": []}}
    for i, (name, values, axis, color) in enumerate(curves):
        suffix, left = str(i + 1) if i else "", i * 1.11 / len(curves)
        line = {"type": "scatter", "mode": "lines", "line": {"color": color, "width": 1.5, "shape": "vh"}, "name": ""}
        plot["data"].append(line | {"x": seconds, "y": values, "xaxis": f"x{suffix}", "yaxis": f"y{suffix}"})
        across = [left, min(1.0, left + 1.11 / len(curves) - 0.11)]
        clock = {"ticksuffix": " s", "tickangle": 0, "nticks": 4}
        plot["layout"][f"xaxis{suffix}"] = {"domain": across, "anchor": f"y{suffix}"} | clock
        upward = {"domain": [0.62 * timed, 1], "anchor": f"x{suffix}", "rangemode": "tozero", "nticks": 4}
        plot["layout"][f"yaxis{suffix}"] = upward | axis
        plot["layout"]["annotations"].append(title(f"<b>{name}</b>", left))
    if timed:
        add_step_bars(plot, snapshot, len(curves) + 1, 0.38)
    return plot


def leave(view: LiveView, above: str, plot: Plot, snapshot: Snapshot, text: str) -> None:
    """Ends a live view with a table whose rows can be selected, there or in the figure."""
    plot["layout"]["meta"] = name = theme.unique_name()
    view.finish(above, plot, selectable_table(snapshot.rows, name), text)


@contextmanager
def watch_live() -> Iterator[Watch]:
    """`gl.watch`, drawn in the cell's output. The last state stays there, also after an error or an interrupt."""
    view = LiveView()

    def draw(snapshot: Snapshot) -> None:
        above = summary("Watching", snapshot, snapshot.step)
        view.update(above, watch_plot(snapshot), plain_table(snapshot.rows, LIVE_ROWS))

    watched = None
    try:
        with watch(draw if view.is_live else None) as watched:
            draw(watched.latest)
            yield watched
    finally:
        if watched is None:
            view.close()
        else:
            last = watched.latest
            remark = theme.note("Times are medians of a sample of the steps, and calls are estimated from it.")
            leave(view, summary("Watched", last, last.step, remark), watch_plot(last), last, last.table())
