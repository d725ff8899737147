"""Kernels, their checks, timings and sweeps, and the built-in shaders, as HTML and figures."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
import plotly.graph_objects as go

from gpulab.inspect.text import device_label, format_count, format_time, shorten
from gpulab.kernels import Benchmark, Check, Kernel, Tuning, editing, network_tuning, summary, timing, tuning
from gpulab.kernels.checking import GRADIENTS
from gpulab.kernels.timing import Timing
from gpulab.kernels.verdicts import Case, Output, Verdict
from gpulab.notebook.html import theme
from gpulab.notebook.html.plots import time_unit, title
from gpulab.notebook.html.theme import Markup, tag
from gpulab.notebook.views.dispatch_table import STYLE, highlight
from gpulab.notebook.views.driver_view import driver_html
from gpulab.notebook.views.profile_view import draw_roofs

_STYLE = STYLE + theme.style_sheet("kernels.css")
_VERDICT_COLORS = ("rgba(34,165,101,0.3)", theme.RED, theme.BLUE, theme.PURPLE, theme.ORANGE)
_MOST_ROWS, _MOST_COLUMNS = 64, 128  # of cells that are drawn
_LEAST_SIDE = 44
_MAP_MARGIN = {"l": 50, "r": 46, "t": 36, "b": 76}
_ROOFLINE, _GAP = 180, 64  # pixels: its height, and from the bars above it
_LINE = 64  # cells of a vector in each row of its picture


def _panel(*children: object) -> Markup:
    return theme.panel(Markup(_STYLE), *children, class_="gl-kernels")


def kernel_panel(kernel: Kernel, remark: str = "") -> Markup:
    """What a kernel takes, the constants that it runs with, and what the driver makes of it."""
    kinds: dict[str, list[str]] = {}
    for kind, text in summary.rows(kernel):
        kinds.setdefault(kind, []).append(text)
    parts = [
        tag(
            "div",
            tag("span", kind, class_="gl-muted"),
            " ",
            tag("code", ("; " if kind == "tuned" else ", ").join(texts)),
        )
        for kind, texts in kinds.items()
    ]
    head = theme.heading(kernel.name, summary.workgroups(kernel))
    return _panel(
        head,
        tag("div", *parts, class_="gl-arguments"),
        driver_html(kernel.driver_report()),
        theme.note(remark) if remark else "",
    )


def check_parts(check: Check) -> list[go.Figure | str]:
    """The verdict, a chip for each case, the faults with their lines, and a picture of the cells in one case."""
    kind = "good" if check else "bad" if check.shown else "warning"
    parts = [
        tag("div", tag("b", check.name), " ", tag("span", check.headline, class_=f"gl-{kind}"), class_="gl-heading")
    ]
    rows: dict[str, list[Markup]] = {}
    for case in check.cases:
        rows.setdefault(case.kernel, []).append(_chip(case))
    for name, chips in rows.items():
        parts += [tag("div", _subject(check, name), class_="gl-muted gl-subject")] * (len(rows) > 1)
        parts.append(tag("div", *chips, class_="gl-chips"))
    for case, problem in check.problems:
        text = [tag("b", problem.kind, class_="gl-bad"), " ", tag("span", f"{check.place(case)}:", class_="gl-muted")]
        parts.append(tag("div", *text, f" {problem.message}", class_="gl-problem"))
        parts += [tag("pre", problem.excerpt, class_="gl-excerpt")] if problem.excerpt else []
    parts += map(theme.note, check.remarks)
    shown = check.shown
    faulty = [output for output in shown.outputs if output.verdicts.any()] if shown else []
    return [_panel(*parts), *(verdict_figure(output, shown.label) for output in faulty if shown)]


def _subject(check: Check, kernel: str) -> str:
    """What a row of chips vouches for."""
    if kernel == GRADIENTS:
        return "gradients, against finite differences"
    return f"{kernel}: {'values, ' * (check.compared and kernel == check.name)}writes, indices and races"


def _chip(case: Case) -> Markup:
    about = ", ".join(dict.fromkeys(problem.kind for problem in case.problems)) or case.unknown
    about = about or ("" if case.error is None else f"the largest error is {case.error:.2g}")
    sign, kind = ("✓", "good") if case.passed else ("✗", "bad") if case.problems else ("?", "warning")
    mark = tag("b", sign, class_=f"gl-{kind}")
    return tag("span", mark, " ", case.label, title=about, class_="gl-chip" + " gl-failed" * bool(case.problems))


def verdict_figure(output: Output, sizes: str) -> go.Figure:
    """Each cell in the colour of its verdict. Where one square stands for several cells, it shows the worst."""
    shape, count = output.got.shape, output.got.size
    is_vector = sum(size > 1 for size in shape) < 2
    columns = min(count, _LINE) if is_vector else next(size for size in reversed(shape) if size > 1)
    rows = math.ceil(count / columns)
    down, across = math.ceil(rows / _MOST_ROWS), math.ceil(columns / _MOST_COLUMNS)
    cells = np.full((math.ceil(rows / down) * down, math.ceil(columns / across) * across), count)
    cells[:rows, :columns] = np.minimum(np.arange(rows * columns), count).reshape(rows, columns)
    high, wide = cells.shape[0] // down, cells.shape[1] // across
    blocks = cells.reshape(high, down, wide, across).swapaxes(1, 2).reshape(high, wide, -1)
    verdicts = np.append(
        output.verdicts.reshape(-1).astype(np.int8), np.int8(-1)
    )  # the last is for what lies past the end
    worst = np.take_along_axis(blocks, verdicts[blocks].argmax(axis=2)[..., None], 2)[..., 0]

    step = columns if is_vector else 1
    scale = [[(i + edge) / len(Verdict), color] for i, color in enumerate(_VERDICT_COLORS) for edge in (0, 1)]
    side = min(22, 300 // high, 640 // wide)  # of a square, where the window is wide enough
    height, width = (max(side * squares, _LEAST_SIDE) for squares in (high, wide))
    fig = theme.figure(height=height + sum(_MAP_MARGIN[edge] for edge in "tb"), margin=_MAP_MARGIN)
    fig.add_heatmap(
        z=[[None if cell == count else int(verdicts[cell]) for cell in row] for row in worst],
        text=[[_hover(output, cell) if verdicts[cell] > 0 else "" for cell in row] for row in worst],
        **{"x0": (across - 1) / 2, "dx": across, "y0": step * (down - 1) / 2, "dy": step * down},
        **{"zmin": -0.5, "zmax": len(Verdict) - 0.5, "colorscale": scale, "showscale": False},
        **{"xgap": int(side > 4), "ygap": int(side > 4), "hoverinfo": "text", "hoverongaps": False},
    )
    for verdict in map(Verdict, np.unique(output.verdicts)):
        name = f"{verdict.label} ({(output.verdicts == verdict).sum():,})"
        marker = {"symbol": "square", "size": 11, "color": _VERDICT_COLORS[verdict]}
        fig.add_scatter(x=[None], y=[None], mode="markers", marker=marker, name=name, showlegend=True)
    layout = f", {columns} cells to a row" * (is_vector and rows > 1)
    heading = f"<b>{theme.label(shorten(output.name, 20))}</b> at {theme.label(shorten(sizes, 36))}{layout}"
    fig.add_annotation(title(heading, 0))
    # The picture keeps its proportions, and shrinks towards its corner in a narrow window.
    axis = {"showgrid": False, "zeroline": False, "tickformat": "d", "automargin": False, "constrain": "domain"}
    proportion = {"scaleanchor": "x", "scaleratio": (height / (high * down * step)) / (width / (wide * across))}
    return fig.update_layout(
        xaxis=axis | {"dtick": _tick(columns, width // 44), "constraintoward": "left"},
        yaxis=axis
        | proportion
        | {"autorange": "reversed", "dtick": step * _tick(rows, height // 30), "constraintoward": "top"},
        legend={"y": 0, "yref": "container", "yanchor": "bottom", "itemclick": False, "itemdoubleclick": False},
    )


def _tick(count: int, room: int) -> int:
    """A power of two, so that ticks fall on the borders of tiles. There is `room` for so many."""
    return 1 << (math.ceil(count / min(max(room, 2), 8)) - 1).bit_length()


def _hover(output: Output, cell: int) -> str:
    index = "".join(f"[{i}]" for i in np.unravel_index(cell, output.got.shape))
    verdict = Verdict(output.verdicts.flat[cell])
    value = verdict.label if verdict is Verdict.UNWRITTEN else f"{output.got.flat[cell]:.6g}"
    return f"{index} {value}" + ("" if output.wanted is None else f", expected {output.wanted.flat[cell]:.6g}")


def bench_parts(benchmark: Benchmark) -> list[go.Figure | str]:
    """The table, and the times above the roofline."""
    rows = []
    for i, each in enumerate(benchmark.timings):
        name, *cells = benchmark.cells(each)
        rows.append([theme.dot(_color(i), name), *cells])
    head = theme.heading(benchmark.label, device_label(benchmark.ceilings.device))
    notes = [*(theme.note(text, kind="bad") for text in benchmark.warnings), *map(theme.note, benchmark.remarks)]
    table = tag("div", theme.table(timing.COLUMNS, rows, timing.COLUMNS[1:]), class_="gl-timings")
    return [_panel(head, table, *notes), bench_figure(benchmark)]


def bench_figure(benchmark: Benchmark) -> go.Figure:
    timings = benchmark.timings
    colors = [_color(i) for i in range(len(timings))]
    bars = 24 * len(timings)
    height = bars + _GAP + _ROOFLINE
    fig = _time_bars(timings, colors, height + 76)
    fig.update_layout(yaxis_domain=[1 - bars / height, 1])
    intensity = benchmark.flops / benchmark.bytes
    ceilings = benchmark.ceilings
    if not any(each.on_cooperative_matrices for each in timings):
        ceilings = dataclasses.replace(ceilings, matrix_flops=None)
    draw_roofs(fig, [intensity], ceilings, 0, _ROOFLINE / height)
    rates = [1e6 * benchmark.flops / each.median_us for each in timings]
    texts = [
        f"<b>{theme.label(each.name)}</b> {format_count(rate, 'FLOP/s')}"
        for each, rate in zip(timings, rates, strict=True)
    ]
    points = {"x": [intensity] * len(rates), "y": rates, "hovertext": texts, "hoverinfo": "text"}
    return fig.add_scatter(**points, mode="markers", marker={"color": colors, "size": 11}, xaxis="x2", yaxis="y2")


def tuning_parts(result: Tuning) -> list[go.Figure | str]:
    """The choice, and every variant with a bar for its time."""
    slowest = max((trial.timing.median_us for trial in result.trials if trial.timing), default=1.0)
    rows: list[list[object]] = []
    for trial in result.trials:
        label, median, spread, gain, verdict = result.cells(trial)
        if trial.timing and not trial.rejected:
            median = theme.bar(trial.timing.median_us / slowest, theme.GREY if rows else theme.GREEN, median)
        kind = "gl-bad" if trial.rejected else "gl-muted" if rows else "gl-good"
        rows.append([tag("code", label), median, spread, gain, tag("span", verdict, class_=kind, title=verdict)])
    head = theme.heading(f"{result.name} at {result.label}", device_label(result.device))
    kind = "bad" if result.best is None else "good" if result.general and result.saved else "warning"
    table = tag("div", theme.table(tuning.COLUMNS, rows, tuning.COLUMNS[1:-1]), class_="gl-trials")
    return [_panel(head, theme.note(result.headline, kind=kind), table)]


def network_tuning_html(name: str, found: network_tuning.NetworkTuning) -> str:
    """What was gained, and by which choices."""
    parts = [theme.heading(name, "tuned"), theme.note(found.headline, kind="good" if found.changes else "muted")]
    if found.changes:
        parts.append(theme.table(network_tuning.COLUMNS, found.rows, ("gain",)))
    return _panel(*parts, *(theme.note(remark, kind="warning") for remark in found.remarks))


def _color(number: int) -> str:
    return theme.COLORS[number % len(theme.COLORS)]


def _time_bars(timings: list[Timing], colors: list[str], height: int) -> go.Figure:
    size, unit = time_unit(max(each.median_us for each in timings))
    medians = np.array([each.median_us for each in timings]) / size
    low, high = np.array([each.quartiles_us for each in timings]).T / size
    places = list(range(len(timings)))
    fig = theme.figure(height=height, showlegend=False, hovermode="closest", bargap=0.45, margin={"b": 46, "t": 30})
    fig.add_bar(
        **{"x": medians, "y": places, "orientation": "h", "marker": {"color": colors, "line": {"width": 0}}},
        error_x={"array": high - medians, "arrayminus": medians - low, "color": theme.GREY, "thickness": 1.5},
        hovertext=[f"{format_time(each.median_us)} {each.spread}" for each in timings],
        hoverinfo="text",
    )
    fig.add_annotation(title("<b>Time</b> median and quartiles", 0))
    names = [theme.label(shorten(each.name, 20)) + " " for each in timings]
    rows = {"tickvals": places, "ticktext": names, "autorange": "reversed", "showgrid": False, "zeroline": False}
    return fig.update_layout(xaxis={"ticksuffix": f" {unit}"}, yaxis=rows)


def shader_list(files: list[str]) -> Markup:
    """Each file with the first line of its opening comment."""
    swapped = editing.swapped_shaders()
    rows = []
    for file in files:
        about = editing.shader_source(file).partition("\n")[0].removeprefix("//").strip().partition(". ")[0]
        rows.append(
            [
                theme.join([tag("code", file), _swapped_mark(file in swapped)]),
                tag("span", shorten(about, 100), title=about),
            ]
        )
    head = theme.heading("Built-in shaders", "%gpulab shader NAME shows one, and --edit loads it into a cell")
    return _panel(head, theme.table(("file", "what it does"), rows))


def shader_panel(file: str) -> Markup:
    """A built-in shader's text."""
    is_swapped = file in editing.swapped_shaders()
    advice = f"%gpulab shader {file} " + ("--restore puts it back" if is_swapped else "--edit loads it into a cell")
    advice += ", and --copy makes it a kernel of your own" * file.endswith(".comp")
    head = theme.heading(theme.join([file, _swapped_mark(is_swapped)]), advice)
    return _panel(head, tag("pre", Markup(highlight(editing.shader_source(file))), class_="gl-glsl"))


def _swapped_mark(is_swapped: bool) -> Markup:
    return tag("span", " (swapped)", class_="gl-warning") if is_swapped else Markup()
