"""A profile as HTML and a figure: its headline, its timeline, its roofline, and its table."""

from __future__ import annotations

import itertools
import math

import numpy as np
import plotly.graph_objects as go

from gpulab.inspect.profiler import comparison as comparing
from gpulab.inspect.profiler.comparison import Comparison
from gpulab.inspect.profiler.dispatches import DispatchRecord, DispatchRow, TimedDispatch, work_key
from gpulab.inspect.profiler.profile import Profile
from gpulab.inspect.profiler.roofline import Ceilings
from gpulab.inspect.text import format_count, format_time, shorten
from gpulab.notebook.html import theme
from gpulab.notebook.html.plots import time_unit, title
from gpulab.notebook.views.dispatch_table import MOST_ROWS, STYLE, phase_color, selectable_table
from gpulab.notebook.views.timing_summary import summary

_MOST_BARS = 1200
_MOST_CHANGES = 12


def profile_parts(profile: Profile, ceilings: Ceilings | None = None) -> list[go.Figure | str]:
    """The outputs that show a profile, top to bottom. With `ceilings` there is a roofline."""
    name = theme.unique_name()
    step = profile.steps[0] if profile.steps else None
    notes = [theme.note(caveat, kind="warning") for caveat in profile.caveats]
    figures = [profile_figure(profile, ceilings).update_layout(meta=name)] if profile.gpu_us else []
    return [summary("Profile", profile, step, *notes), *figures, selectable_table(profile.rows, name, ceilings)]


def show_profile(profile: Profile, ceilings: Ceilings | None = None) -> None:
    theme.show(*profile_parts(profile, ceilings), text=profile.table())


def profile_figure(profile: Profile, ceilings: Ceilings | None = None) -> go.Figure:
    """The timeline, and below it the roofline."""
    fig = theme.figure(height=210, showlegend=False, barmode="overlay", hovermode="closest", margin={"b": 36, "t": 30})
    _draw_timeline(fig, profile)
    if ceilings is not None:
        _draw_roofline(fig, profile.rows, ceilings)
        fig.update_layout(height=450, yaxis_domain=[0.63, 1])
    return fig


def hover_text(dispatch: TimedDispatch) -> str:
    lines = [" ".join(filter(None, (dispatch.layer, dispatch.line))), dispatch.fused and f"+ {dispatch.fused_text}"]
    details = "<br>".join(theme.label(shorten(line, 60)) for line in lines if line)
    return f"<b>{theme.label(dispatch.label)}</b> {format_time(dispatch.gpu_us)}<br>{details}"


def _bar_text(dispatch: TimedDispatch) -> str:
    return theme.label(dispatch.label) + (f" + {len(dispatch.fused)}" if dispatch.fused else "")


def _typical_runs(profile: Profile) -> list[DispatchRecord]:
    """The median run of each distinct submission, in order of first use. If they are too many, the costliest."""
    kinds: dict[object, list[list[DispatchRecord]]] = {}
    for _, records in itertools.groupby((r for r in profile.dispatches if r.stamped), lambda record: record.run):
        run = list(records)
        kinds.setdefault((id(run[0].execution.steps), run[0].origin), []).append(run)
    typical = []
    for runs in kinds.values():
        run = sorted(runs, key=lambda run: run[0].execution.gpu_us or 0)[(len(runs) - 1) // 2]
        typical.append((len(runs) * (run[0].execution.gpu_us or 0), runs[0][0].run, run))
    typical.sort(key=lambda entry: -entry[0])
    counts = itertools.accumulate(len(run) for *_, run in typical)
    kept = [entry for entry, count in zip(typical, counts, strict=True) if count <= _MOST_BARS] or typical[:1]
    return [record for *_, run in sorted(kept, key=lambda entry: entry[1]) for record in run][:_MOST_BARS]


def _draw_timeline(fig: go.Figure, profile: Profile) -> None:
    records = _typical_runs(profile)
    numbers = {work_key(row.step, row.origin): number for number, row in enumerate(profile.rows)}
    lengths = np.array([record.gpu_us for record in records])
    size, unit = time_unit(lengths.sum())
    starts = (np.cumsum(lengths) - lengths) / size
    present = dict.fromkeys(record.phase for record in records)
    phases = [phase for phase in theme.PHASE_COLORS | present if phase in present]
    for phase in phases:
        own = [i for i, record in enumerate(records) if record.phase == phase]
        fig.add_bar(
            y=[theme.label(phase)] * len(own),
            x=(lengths[own] / size).astype(np.float32),
            base=[float(f"{start:.6g}") for start in starts[own]],
            orientation="h",
            text=[_bar_text(records[i]) if lengths[i] > 0.03 * lengths.sum() else "" for i in own],
            hovertext=[hover_text(records[i]) for i in own],
            customdata=[numbers[work_key(records[i].step, records[i].origin)] for i in own],
            marker={"color": phase_color(phase), "line": {"color": "white", "width": 0.6 * (len(records) < 200)}},
        )
    fig.update_traces(hoverinfo="text", textposition="inside", insidetextanchor="middle", textangle=0)
    fig.update_traces(width=0.18 * min(len(phases), 4))
    fig.update_traces(textfont={"color": "white", "size": 10})
    repeats = len(records) < len(profile.dispatches)
    fig.add_annotation(title("<b>Timeline</b> " + ("of a typical run" if repeats else "without the idle gaps"), 0))
    fig.update_layout(
        xaxis={"ticksuffix": f" {unit}", "rangemode": "nonnegative"},
        yaxis={"categoryarray": phases[::-1], "showgrid": False, "fixedrange": True, "ticksuffix": " "},
        uniformtext={"mode": "hide", "minsize": 9},
    )


def _draw_roofline(fig: go.Figure, rows: list[DispatchRow], ceilings: Ceilings) -> None:
    points = [(number, row) for number, row in enumerate(rows) if row.flops and row.bytes and row.gpu_us]
    points = sorted(points, key=lambda point: -point[1].total_us)[:MOST_ROWS]
    intensity = [row.flops / row.bytes for _, row in points]
    draw_roofs(fig, intensity, ceilings, 0, 0.47)
    if points:
        fig.add_scatter(
            x=intensity,
            y=[row.flops_per_second for _, row in points],
            mode="markers",
            hovertext=[f"{hover_text(row)}<br>{_nearness(row, ceilings)}" for _, row in points],
            hoverinfo="text",
            customdata=[number for number, _ in points],
            marker={
                "color": [phase_color(row.phase) for _, row in points],
                "size": [round(5 + 11 * math.sqrt(row.total_us / points[0][1].total_us), 1) for _, row in points],
                "opacity": 0.8,
                "line": {"width": 0},
            },
            xaxis="x2",
            yaxis="y2",
        )


def draw_roofs(fig: go.Figure, intensity: list[float], ceilings: Ceilings, left: float, top: float = 1) -> None:
    """A roofline without its points, on the second axes, wide enough for these FLOPs a byte."""
    roofs = {"float32": ceilings.flops} | ({"tensor cores": ceilings.matrix_flops} if ceilings.matrix_flops else {})
    ridges = [peak / ceilings.bandwidth for peak in roofs.values()]
    low, high = min([*intensity, min(ridges) / 8]) / 2, max([*intensity, 8 * max(ridges)]) * 2
    axes = {"xaxis": "x2", "yaxis": "y2"}
    for (name, peak), ridge in zip(roofs.items(), ridges, strict=True):
        line = {"color": theme.GREY, "width": 1.5, "dash": "solid" if name == "float32" else "dot"}
        heights = [low * ceilings.bandwidth, peak, peak]
        fig.add_scatter(x=[low, ridge, high], y=heights, mode="lines", line=line, hoverinfo="skip", **axes)
        side = "bottom" if peak == max(roofs.values()) else "top"
        text = f"{name} {format_count(peak, 'FLOP/s')}"
        fig.add_annotation(_remark(text, high, peak), xanchor="right", yanchor=side)
    slope = math.sqrt(low * min(ridges))
    text = format_count(ceilings.bandwidth, "B/s")
    fig.add_annotation(_remark(text, slope, slope * ceilings.bandwidth), xanchor="right", yanchor="bottom")
    fig.add_annotation(title("<b>Roofline</b> FLOP/s", left, top))
    logarithmic = {"type": "log", "dtick": 1}
    fig.update_layout(
        xaxis2=logarithmic | {"domain": [left, 1], "anchor": "y2", "range": [math.log10(low), math.log10(high)]},
        xaxis2_title={"text": "FLOPs a byte", "font": {"size": 12}},
        yaxis2=logarithmic | {"domain": [0, top], "anchor": "x2", "tickformat": "~s"},
    )


def _remark(text: str, x: float, y: float) -> dict[str, object]:
    place = {"x": math.log10(x), "y": math.log10(y), "xref": "x2", "yref": "y2"}
    return place | {"text": text, "showarrow": False, "font": {"size": 11}}


def _nearness(row: DispatchRow, ceilings: Ceilings) -> str:
    bound = ceilings.bound(row)
    return f"{format_count(row.flops_per_second, 'FLOP/s')}, {bound.reached:.0%} of the {bound.by} ceiling"


def comparison_parts(comparison: Comparison) -> list[go.Figure | str]:
    """The outputs that show how two profiles differ."""
    totals = comparison.totals()
    tiles: dict[str, object] = {
        theme.join([f"{name} ", _signed(change)]): f"{old} → {new}" for name, old, new, change in totals
    }
    heading = theme.heading("Before and after", comparison.devices)
    rows = ([*cells[:-1], _signed(cells[-1])] for cells in (c.cells() for c in comparison.changes[:MOST_ROWS]))
    return [
        theme.panel(heading, theme.tiles(tiles), theme.note(comparison.basis)),
        *([comparison_figure(comparison)] if comparison.speedup else []),
        theme.panel(STYLE, theme.table(comparing.COLUMNS, rows, comparing.COLUMNS[3:]), class_="gl-changes"),
    ]


def comparison_figure(comparison: Comparison) -> go.Figure:
    """The ops whose time changed the most."""
    changes = comparison.changes[:_MOST_CHANGES]
    size, unit = time_unit(max(max(change.before_us, change.after_us) for change in changes))
    names = [theme.label(shorten(" · ".join(filter(None, change[:3])), 36)) + " " for change in changes]
    fig = theme.figure(height=80 + 24 * len(changes), bargap=0.25)
    fig.add_bar(name="before", x=[change.before_us / size for change in changes], marker_color=theme.GREY)
    fig.add_bar(name="after", x=[change.after_us / size for change in changes], marker_color=theme.BLUE)
    places = list(range(len(changes)))
    fig.update_traces(y=places, orientation="h", hovertemplate=f"%{{x:.3g}} {unit}", marker_line_width=0)
    fig.update_yaxes(tickvals=places, ticktext=names, autorange="reversed", showgrid=False, zeroline=False)
    return fig.update_xaxes(ticksuffix=f" {unit}")


def _signed(change: str) -> theme.Markup:
    kind = "good" if change == "gone" or change[0] == "-" else "warning" if change == "new" or change[0] == "+" else ""
    return theme.tag("span", change, class_=f"gl-{kind if change[1:] != '0%' and kind else 'muted'}")
