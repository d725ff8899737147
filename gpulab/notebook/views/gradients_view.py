"""A GradientReport as HTML and a figure: the findings, the course through layers and training, and the table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import plotly.graph_objects as go
from IPython.display import display
from plotly.colors import sample_colorscale

from gpulab.arithmetic import ceil_div
from gpulab.inspect.health.findings import Check
from gpulab.inspect.health.gradients import GradientReport, figure, idle_units
from gpulab.inspect.health.layer_health import LayerHealth, Sample
from gpulab.inspect.text import ABSENT, counted, shorten_path
from gpulab.inspect.values import badges
from gpulab.inspect.values.fingerprint import Fingerprint
from gpulab.inspect.values.statistics import Statistics, number
from gpulab.notebook.html import pictures, theme
from gpulab.notebook.html.plots import title
from gpulab.notebook.html.theme import Markup, tag
from gpulab.notebook.views.inspector_view import STYLE, callout
from gpulab.notebook.views.layer_table import short_name
from gpulab.notebook.widgets.outdated import Subject, after_each_cell, change_in_words

T = TypeVar("T")
Measure = Callable[[LayerHealth], float | None]

_MOST_CURVES, _MOST_ROWS, _MOST_MOMENTS = 12, 200, 12
_FEW_CURVES = 4
_DEPTH_COLORS = [theme.TEAL, theme.BLUE, theme.PURPLE, theme.PINK, theme.ORANGE]
_MARKS = {"passed": ("✓", "good"), "failed": ("✗", "bad"), "not made": ("?", "muted")}
_SIDES = {"activation": ("Output", theme.BLUE), "activation_gradient": ("Gradient", theme.ORANGE)}


def show_gradients(report: GradientReport, subject: Subject) -> None:
    """Shows a report, and says above it when a later cell changes the network."""
    if not theme.has_audience():
        theme.show(*gradients_parts(report), text=str(report))
        return
    top, *rest = theme.bundles(*gradients_parts(report), text=str(report))
    place, fingerprint = display(top, raw=True, display_id=True), Fingerprint.of(subject.value())
    for output in rest:
        display(output, raw=True)

    def check() -> bool:
        model = subject.value()
        change = "" if model is None else Fingerprint.of(model).change_since(fingerprint)
        if what := subject.replacement() or change_in_words(subject.text, change):
            notice = theme.panel(callout(what, "Run the cell again to judge it as it is now.", "warning"))
            above = {"text/html": str(notice), "text/plain": f"{what}\n"}
            place.update({kind: above[kind] + top[kind] for kind in above}, raw=True)
        return bool(what) or model is None

    after_each_cell(check)


def gradients_parts(report: GradientReport) -> list[go.Figure | str]:
    """The outputs that show a report, top to bottom."""
    now = report.samples[-1]
    remarks = ["on one batch" if now.step is None else f"after {counted(now.step, 'step')}, on one batch"]
    remarks += [] if now.loss is None else [f"loss {number(now.loss)}"]
    remarks += [] if now.gradient_norm is None else [f"gradient norm {figure(now.gradient_norm)}"]
    verdict = [callout(each.what, each.advice, "bad" if each.is_severe else "warning") for each in report.findings]
    verdict = verdict or [callout(report.all_clear, "", "undecided" if report.not_made else "good")]
    heading = theme.heading("Gradients", " · ".join(remarks))
    above = theme.panel(STYLE, heading, *verdict, _checks(report), theme.note(report.caveat))
    return [above, gradients_figure(report), theme.panel(_table(report), class_="gl-health")]


def _checks(report: GradientReport) -> Markup:
    def marked(*checks: Check) -> Markup:
        outcome, names = checks[0].outcome, ", ".join(check.name for check in checks)
        mark, kind = _MARKS[outcome]
        return tag("span", tag("b", mark, class_=f"gl-{kind}"), f" {names} ", title=outcome)

    plain = [check for check in report.checks if check.outcome == "failed" or not check.remark]
    alike: dict[str, list[Check]] = defaultdict(list)  # one cause may keep every test from being made
    for check in report.checks:
        if check not in plain:
            alike[f"({check.outcome}): {check.remark}."].append(check)
    explained = [theme.note(marked(*checks), reason, kind="plain") for reason, checks in alike.items()]
    return theme.join([tag("div", *map(marked, plain), class_="gl-checks"), *explained])


def _spread(items: Sequence[T], most: int) -> list[T]:
    """At most so many, evenly chosen, with the first and the last."""
    return [items[i] for i in np.unique(np.linspace(0, len(items) - 1, most).round().astype(int))] if items else []


def _table(report: GradientReport) -> Markup:
    samples = _spread(report.samples, _MOST_MOMENTS)
    moments = {sample.step or 0: {layer.name: layer for layer in sample.layers} for sample in samples}
    blamed = {name: each for each in reversed(report.findings) for name in each.layers}
    shown = {layer.name for layer in _spread(report.layers, _MOST_ROWS)} | set(list(blamed)[-_MOST_ROWS // 4 :])

    def distribution(layer: LayerHealth, side: str) -> list[object]:
        found, color = getattr(layer, side), _SIDES[side][1]
        if found is None:
            return [ABSENT, ""]
        course = {step: each for step, own in moments.items() if (each := getattr(own.get(layer.name), side, None))}
        rms = next(iter(found.alarms())) if found.is_broken else figure(found.rms)  # which is of the finite values
        return [rms, theme.join([_histogram(found, color), pictures.course_picture(course, color)])]

    rows = []
    for layer in (layer for layer in report.layers if layer.name in shown):
        finding = blamed.get(layer.name)
        name = short_name(layer.name)
        name = theme.dot(theme.RED if finding.is_severe else theme.ORANGE, name) if finding else name
        sides = [cell for side in _SIDES for cell in distribution(layer, side)]
        norms = map(figure, (layer.weight_norm, layer.gradient_norm, layer.update_ratio))
        rows.append([name, layer.kind, idle_units(layer), *sides, *norms])
    numeric = ["output rms", "gradient rms", "weight norm", "weight gradient", "update / weight"]
    header = ["layer", "type", "units", numeric[0], "distribution", numeric[1], "distribution", *numeric[2:]]
    left_out = len(report.layers) - len(rows)
    note = theme.note(f"{left_out:,} more layers are in gl.gradient_report(...).layers.") if left_out else ""
    return theme.join([theme.table(header, rows, numeric), note])


def _histogram(found: Statistics, color: str) -> Markup:
    bars = tag("span", Markup(badges.bars_html(found, 54, 16, color)), title=found)
    return Markup(badges.alarms_html(found)) if found.is_broken else bars


def gradients_figure(report: GradientReport) -> go.Figure:
    """Above, outputs and gradients from layer to layer. Below, if training was recorded, each layer step by step."""
    recorded = len(report.samples) > 1
    legend = {"y": -0.17, "yanchor": "top", "font": {"size": 11}}
    height = 230 if not recorded else 640 if _has_long_names(report) else 500
    fig = theme.figure(height=height, legend=legend, showlegend=recorded, margin={"t": 28})
    for column, side in enumerate(_SIDES):
        name, color = _SIDES[side]
        axes = _panel(fig, column + 1, f"<b>{name}</b> rms by layer", _columns(2)[column], [0.62 * recorded, 1])
        _draw_depth(fig, report.samples, side, color, axes)
    if recorded:
        measures: dict[str, Measure] = {
            "<b>Weight gradient</b>": lambda layer: layer.gradient_norm,
            "<b>Update / weight</b>": lambda layer: layer.update_ratio,
            "<b>Idle units</b>": lambda layer: layer.saturated if layer.dead is None else layer.dead,
        }
        measures = {name: m for name, m in measures.items() if any(m(layer) is not None for layer in report.layers)}
        for column, (name, measure) in enumerate(measures.items()):
            axes = _panel(fig, column + 3, name, _columns(len(measures))[column], [0, 0.42], "Idle" not in name)
            fig.layout[f"xaxis{column + 3}"].update(title="step", nticks=4, tickangle=0)
            _draw_course(fig, report, measure, axes)
    fig.for_each_yaxis(lambda axis: _in_whole_decades(fig, axis), {"type": "log"})
    return fig


def _has_long_names(report: GradientReport) -> bool:
    """Then each entry of the legend takes a whole row of a narrow window."""
    return any(len(layer.name) > 20 for layer in report.layers)


def _in_whole_decades(fig: go.Figure, axis: go.layout.YAxis) -> None:
    """Left alone, a narrow range would blow small differences up, and crowd its labels."""
    own = [trace.y for trace in fig.data if trace.yaxis == axis.plotly_name.replace("axis", "")]
    values = np.concatenate([*own, []])
    decades = np.log10(values[np.isfinite(values) & (values > 0)])
    if decades.size:
        low, high = np.floor(decades.min() - 0.05), np.ceil(decades.max() + 0.05)
        axis.update(range=[low - 0.02, high + 0.02], dtick=int(np.ceil((high - low) / 5)))


def _columns(count: int, gap: float = 0.12) -> list[list[float]]:
    return [[i * (1 + gap) / count, min((i + 1) * (1 + gap) / count - gap, 1)] for i in range(count)]


def _panel(
    fig: go.Figure, axis: int, name: str, across: list[float], up: list[float], logarithmic: bool = True
) -> dict[str, str]:
    suffix = str(axis) * (axis > 1)
    scale: dict[str, object] = {"type": "log", "exponentformat": "e"}
    scale = scale if logarithmic else {"tickformat": ".0%", "range": [-0.03, 1.03], "dtick": 0.25}
    fig.layout[f"xaxis{suffix}"] = {"domain": across, "anchor": f"y{suffix}", "zeroline": False}
    fig.layout[f"yaxis{suffix}"] = {"domain": up, "anchor": f"x{suffix}"} | scale
    fig.add_annotation(title(name, across[0], up[1]))
    return {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}"}


def _draw_depth(fig: go.Figure, samples: Sequence[Sample], side: str, color: str, axes: dict[str, str]) -> None:
    names = [layer.name for layer in samples[-1].layers if layer.activation or layer.activation_gradient]
    for sample in _spread(samples, 2):
        found = {layer.name: getattr(layer, side) for layer in sample.layers}
        is_now = sample is samples[-1]
        fig.add_scatter(
            y=np.array([getattr(found.get(name), "rms", np.nan) for name in names], np.float32),
            text=[theme.label(name) for name in names],
            hovertemplate="%{text}: %{y:.3g}<extra></extra>",
            mode="lines+markers" if is_now and len(names) <= 60 else "lines",
            legendgroup=str(is_now),
            legendrank=0,
            name=f"at step {sample.step or 0:,}",
            showlegend=not is_now and side == "activation",
            line={"color": color, "width": 2} if is_now else {"color": theme.GREY, "width": 1.5, "dash": "dot"},
            **axes,
        )
    longest = min(max(map(len, names), default=1), 12)
    places = range(0, len(names), ceil_div(len(names) * (longest + 2), 30 if longest < 12 else 20) or 1)
    labels = [theme.label(shorten_path(names[place], 12)) for place in places]
    fig.layout[axes["xaxis"].replace("x", "xaxis")].update(tickvals=list(places), ticktext=labels, tickangle=0)


def _draw_course(fig: go.Figure, report: GradientReport, measure: Measure, axes: dict[str, str]) -> None:
    moments = [{layer.name: measure(layer) for layer in sample.layers} for sample in report.samples]
    depth = {layer.name: i / max(len(report.layers) - 1, 1) for i, layer in enumerate(report.layers)}
    listed = {trace.legendgroup for trace in fig.data}
    measured = [name for name, value in moments[-1].items() if value is not None]
    for name in _spread(measured, _FEW_CURVES if _has_long_names(report) else _MOST_CURVES):
        label, color = theme.label(shorten_path(name, 22)), sample_colorscale(_DEPTH_COLORS, depth[name])[0]
        group = str(depth[name])
        fig.add_scatter(
            x=[sample.step for sample in report.samples],
            y=np.array([each.get(name) for each in moments], np.float32),
            name=label,
            legendgroup=group,
            showlegend=group not in listed,
            legendrank=round(1000 * depth[name]) + 1,
            mode="lines",
            line={"color": color, "width": 1.5},
            hovertemplate=f"{label}, step %{{x:,}}: %{{y:.3g}}<extra></extra>",
            **axes,
        )
