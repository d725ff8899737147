"""An Anomaly as HTML: where it happened, the line, the operands, their provenance, and the GLSL."""

from __future__ import annotations

import numpy as np

from gpulab.inspect.anomaly.operands import Operand
from gpulab.inspect.anomaly.report import Anomaly
from gpulab.inspect.text import place_label
from gpulab.inspect.values import badges
from gpulab.inspect.values.slicing import Slicing
from gpulab.inspect.values.statistics import number
from gpulab.notebook.html import pictures, theme
from gpulab.notebook.html.pictures import Mosaic, Scale
from gpulab.notebook.html.theme import Markup, tag
from gpulab.notebook.views import dispatch_table
from gpulab.notebook.views.inspector_view import STYLE, callout, shape_text

_WIDTH, _HEIGHT = 298, 130


def anomaly_view(report: Anomaly, remark: str = "") -> Markup:
    where = {"step": f"{report.step:,}", "phase": report.phase, "layer": report.layer, "op": report.label}
    where |= {"line": report.line, "for example": report.example}
    operands = [_operand(each, "in") for each in report.inputs] + [_operand(report.output, "out")]
    code = tag("section", theme.heading("Your line"), dispatch_table.users_code(*report.origin[:2]) or report.line)
    glsl = tag("section", theme.heading("Its GLSL"), _glsl(report.glsl))
    return theme.panel(
        dispatch_table.STYLE,
        STYLE,
        callout(f"{report.headline}.", report.hint, "bad"),
        theme.note(remark) if remark else "",
        theme.tiles({name: value for name, value in where.items() if value}),
        tag("div", code, glsl, class_="gl-detail"),
        tag("div", *operands, class_="gl-operands"),
        _provenance(report),
        tag("details", tag("summary", "The whole shader"), _glsl(report.source)),
        theme.note("The work that failed has changed no weight, and has left nothing in .grad."),
    )


def _glsl(text: str) -> Markup:
    return tag("pre", Markup(dispatch_table.highlight(text)), class_="gl-glsl")


def _operand(operand: Operand, side: str) -> Markup:
    found, heat_map = operand.statistics, operand.heat_map
    values, block = heat_map.marked(heat_map.extreme), heat_map.block
    slicing = Slicing.of(tuple(cells * size for cells, size in zip(values.shape, block, strict=True)))
    slicing = slicing if values.shape[1] > 1 else slicing.with_role(0, "rows")
    mosaic, scale = Mosaic.of(heat_map, 1, _WIDTH, _HEIGHT), Scale.of(np.stack([heat_map.minimum, heat_map.maximum]))
    worst = f"{'first' if found.non_finite else 'largest'} at {list(operand.worst.index)} " * bool(found.shape)
    return tag(
        "section",
        theme.heading(f"{side}: {operand.label}", f"{shape_text(found.shape)} {found.dtype.name}"),
        tag(
            "div",
            " · ".join(found.facts()),
            tag("div", Markup(badges.alarms_html(found)), " ", worst),
            class_="gl-facts",
        ),
        pictures.heat_picture(values, block, slicing, mosaic, scale, integers=not found.dtype.is_floating_point),
        pictures.histogram_picture(found, scale, _WIDTH, 24),
    )


def _provenance(report: Anomaly) -> Markup:
    rows = [
        [
            *(link.name, link.origin.layer, place_label(*link.origin[:2]), shape_text(link.statistics.shape)),
            number(link.statistics.minimum),
            Markup(badges.bars_html(link.statistics) + " " + badges.alarms_html(link.statistics)),
            *(number(link.statistics.maximum), list(link.worst.index)),
        ]
        for link in report.trail
    ]
    header = ["tensor", "layer", "line", "shape", "min", "histogram", "max", "largest at"]
    heading = theme.heading("What led to it", "nearest first; last, the largest of the data and weights behind it")
    return theme.join([heading, theme.table(header, rows, ["min"])] if rows else [])
