"""An Inspection as HTML: the list of tensors, the controls and the panes. `inspector.py` makes the controls work."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from gpulab.inspect.text import shorten
from gpulab.inspect.values import badges
from gpulab.inspect.values.contents import Contents
from gpulab.inspect.values.heatmaps import Element
from gpulab.inspect.values.inspection import Inspection, Pane
from gpulab.inspect.values.keeping import Op
from gpulab.inspect.values.op_contents import OpContents
from gpulab.inspect.values.slicing import ROLES, Axis
from gpulab.inspect.values.statistics import Statistics
from gpulab.notebook.html import pictures, theme
from gpulab.notebook.html.pictures import Mosaic, Scale
from gpulab.notebook.html.theme import Markup, tag
from gpulab.notebook.html.trust import if_trusted
from gpulab.notebook.views.attention_maps import AttentionMaps
from gpulab.notebook.views.layer_table import breakable

STYLE = theme.style_sheet("values.css")
_OPS_STYLE = theme.style_sheet("ops.css")
SUMMARIES = ("extreme", "mean")

_HEIGHT, _LIST_WIDTH, _BETWEEN = 340, 224, 14
_NARROW, _NARROWEST_PANE = 700, 250  # below the first the list lies above the panes, as in values.css
_MOST_LISTED = 400  # with a histogram each; a saved notebook must stay small
_LONG_LIST = 40
# For when Python cannot answer. The style sheet shows them.
_UNHEARD = {
    "gl-orphaned": ("The kernel has been restarted or stopped, and these values with it.", "Run the cell again."),
    "gl-waiting": ("Waiting for the kernel.", "The controls work when no cell is running."),
}


@dataclass
class Style:
    """How the panes are drawn. `summary` is what a cell shows of the several elements that it stands for."""

    width: int = 760
    summary: str = SUMMARIES[0]
    logarithmic: bool = False


class Drawing:
    """One state of an inspection, reduced on the device to fit the screen. It holds no tensor."""

    def __init__(self, inspection: Inspection, style: Style) -> None:
        self.slicing, self.style, count = inspection.slicing, style, len(inspection.titles)
        free = style.width - _LIST_WIDTH * (inspection.contents is not None and style.width >= _NARROW)
        abreast = max(min(count, (free + _BETWEEN) // (_NARROWEST_PANE + _BETWEEN)), 1)
        self.width = (free + _BETWEEN) // abreast - _BETWEEN - 2
        across, rows, columns = Mosaic.room(self.slicing, self.width, _HEIGHT)
        self.panes = inspection.panes(rows, columns)
        self.block = self.panes[0].heat_map.block
        self.mosaic = (
            Mosaic.of(self.panes[0].heat_map, across, self.width, _HEIGHT) if self.panes[0].whole.count else None
        )
        self.maps = None
        if inspection.shows_attention and self.mosaic is not None and AttentionMaps.suits(self.slicing):
            assert isinstance(inspection.contents, OpContents)
            self.maps = AttentionMaps(inspection.contents, self.slicing, self.block, self.width)
        self.pointed = None
        if inspection.pointed is not None and (position := self.slicing.position(inspection.pointed)) is not None:
            tile = int(np.ravel_multi_index(position[:-2], self.slicing.grid)) if self.slicing.grid else 0
            self.pointed = tile, position[-2] // self.block[0], position[-1] // self.block[1]

    @property
    def numbers_that_fit(self) -> tuple[int, int]:
        """The rows and columns of the closest zoom, where each cell shows its value."""
        return _HEIGHT // 28, max((self.width - pictures.LEFT) // (pictures.NUMBER_WIDTH + 8), 1)

    def html(self) -> Markup:
        values = [pane.heat_map.marked(getattr(pane.heat_map, self.style.summary)) for pane in self.panes]
        ends = [(pane.heat_map.minimum, pane.heat_map.maximum) for pane in self.panes]
        ranges = np.array(values if self.style.summary == "mean" else ends)
        scales = [Scale.of(each, self.style.logarithmic) for each in ranges]
        if len(values) == 3:  # the two sides of a difference share their colours
            scales[:2] = [Scale.of(ranges[:2], self.style.logarithmic)] * 2
        return theme.join(map(self._pane, range(len(values)), self.panes, values, scales))

    def _pane(self, number: int, pane: Pane, values: np.ndarray, scale: Scale) -> Markup:
        found = pane.sliced
        title = theme.heading(pane.title, f"{shape_text(pane.whole.shape)} {found.dtype.name}")
        if self.mosaic is None:
            return tag("section", title, theme.note("It has no elements."))
        integers = not found.dtype.is_floating_point
        outside = pane.whole.non_finite - found.non_finite
        facts = [" · ".join(found.facts()), " ", Markup(badges.alarms_html(found))]
        facts += [tag("span", f" {outside:,} non-finite outside this slice", class_="gl-bad")] * (outside > 0)
        return tag(
            "section",
            title,
            tag("div", *facts, class_="gl-facts"),
            self.maps.html(values, scale)
            if self.maps
            else pictures.heat_picture(
                values, self.block, self.slicing, self.mosaic, scale, self.pointed, integers, data_pane=number
            ),
            pictures.histogram_picture(found, scale, min(max(pictures.LEFT + self.mosaic.size[0], 300), self.width)),
            "" if pane.element is None else bits_view(pane.element),
            style=f"width:{self.width + 2}px;max-width:100%",
        )

    def caption(self) -> str:
        if self.mosaic is None:
            return ""
        shown = f"Showing {self.slicing}."
        if self.maps:
            shown += " Each row is a query, and each column a key."
            shown += " An axis has numbers where the tokens do not fit its length." * self.maps.lacks_tokens
        if self.block != (1, 1):
            about = "the mean" if self.style.summary == "mean" else "the value furthest from zero"
            return f"{shown} Each cell is {about} of {shape_text(self.block)} elements."
        return shown


def shape_text(shape: tuple[int, ...]) -> str:
    return " × ".join(f"{size:,}" for size in shape) or "scalar"


def bits_view(element: Element) -> Markup:
    names = ("sign", "exponent", "fraction") if len(element.fields) == 3 else ("bits",)
    fields = (
        tag("span", bits, title=name, class_=f"gl-{name}") for name, bits in zip(names, element.fields, strict=True)
    )
    exact = tag("span", f"{list(element.index)} = ", tag("b", element.exact))
    return tag("div", exact, tag("span", element.hex, class_="gl-muted"), tag("span", *fields), class_="gl-element")


def _block_menu(names: list[str], chosen: str) -> Markup:
    """For a long list: leads to the first tensor of each numbered block."""
    if len(names) <= _LONG_LIST:
        return Markup()

    def block_of(name: str) -> str:
        numbered = re.match(r"(.*?\.)??\d+(?=[.:]|$)", name)
        return numbered[0] if numbered else re.split("[.:#]", name)[0]

    firsts: dict[str, str] = {}
    for name in names:
        firsts.setdefault(block_of(name), name)
    own = block_of(chosen)
    options = (tag("option", block, value=name, selected=block == own or None) for block, name in firsts.items())
    style = "position:sticky;top:0;width:100%;margin-bottom:4px"
    return tag("select", *options, data_do="name", title="go to a block", style=style)


def listing(inspection: Inspection) -> Markup:
    """The network's tensors of the chosen kind."""
    if inspection.contents is None or inspection.key is None:
        return Markup()
    kind, chosen = inspection.key
    found = {name: each for (own, name), each in inspection.contents.statistics.items() if own == kind}
    ops = inspection.contents.ops if isinstance(inspection.contents, OpContents) else {}
    headings = _lines_of([ops[name] for name in found if name in ops])
    return _block_menu(list(found), chosen) + theme.join(
        headings.get(name, Markup())
        + tag(
            "button",
            tag("span", breakable(name.removeprefix(f"{ops[name].layer}:") if ops else name, "._")),
            _glance(each, len(found) <= _MOST_LISTED),
            data_do="name",
            value=name,
            title=f"{name}: {shape_text(each.shape)}",
            aria_pressed=_flag(name == chosen),
        )
        for name, each in found.items()
    )


def _lines_of(ops: list[Op]) -> dict[str, Markup]:
    """A heading for each op that begins a layer or a line of code, by its label."""
    headings = {}
    for before, op in zip([None, *ops], ops, strict=False):
        is_new_line = before is None or (before.file, before.line) != (op.file, op.line)
        if is_new_line or (before and before.layer != op.layer):
            line = [tag("span", op.place, class_="gl-muted"), tag("div", shorten(op.code, 90), title=op.code)]
            layer = tag("b", breakable(op.layer, "._"))
            headings[op.label] = tag("div", layer, " ", *line * is_new_line, class_="gl-op-line")
    return headings


def _glance(found: Statistics, with_histogram: bool) -> Markup:
    if found.non_finite:
        return Markup(badges.badge(kind := next(iter(found.alarms())), kind))
    return Markup(badges.bars_html(found, 48, 13) if with_histogram and found.has_spread else "")


def notice(what: str, remark: str, can_refresh: bool = False, locks: bool = False) -> Markup:
    """Says that the view is out of date. One that `locks` turns the other controls off."""
    refresh = tag("span", tag("button", "Refresh", data_do="refresh"), class_="gl-buttons")
    button = if_trusted(refresh) if can_refresh else ""
    return tag("div", callout(what, theme.join([remark, " ", button]), "warning"), class_="gl-locks" if locks else None)


def callout(what: str, advice: str, kind: str) -> Markup:
    return tag("div", tag("div", tag("b", what), " ", advice), class_=f"gl-finding gl-{kind}")


def tabs(contents: Contents | None, chosen: str) -> Markup:
    """A tab for each kind of tensor. One that has broken tensors is marked."""
    broken: dict[str, bool] = {}
    for (kind, _), found in contents.statistics.items() if contents else ():
        broken[kind] = broken.get(kind, False) or found.is_broken
    return theme.join(
        tag(
            "button",
            theme.dot(badges.ALARM_COLOURS["NaN"], kind) if is_broken else kind,
            data_do="kind",
            value=kind,
            aria_pressed=_flag(kind == chosen),
        )
        for kind, is_broken in broken.items()
    )


def controls(inspection: Inspection, drawing: Drawing, can_go_back: bool) -> Markup:
    style, contents, key = drawing.style, inspection.contents, inspection.key
    buttons = [
        tag("button", "Back", data_do="back", disabled=None if can_go_back else ""),
        tag("button", "Whole", data_do="whole"),
        tag("button", "Find worst", data_do="worst", title="the first NaN or infinity, or else the largest value"),
        tag("button", "Refresh", data_do="refresh", title="read the values again"),
    ]
    options = [_check("gradient", "beside its gradient", inspection.shows_gradient)] * inspection.has_gradient
    if contents is not None and key is not None:
        alike = {
            i: f"{k[1]} {k[0]}" for i, k in enumerate(contents) if contents.statistics[k].shape == inspection.shape
        }
        del alike[list(contents).index(key)]
        subtracted = list(contents).index(inspection.other) if len(inspection.titles) == 3 else -1  # type: ignore[arg-type]
        options += [tag("label", "minus ", _select("minus", {-1: "nothing"} | alike, subtracted))] * bool(alike)
    options += [_check("logarithmic", "log scale", style.logarithmic)]
    if drawing.block != (1, 1):
        options += [tag("label", "cells show the ", _select("summary", {s: s for s in SUMMARIES}, style.summary))]
    axes = [_axis(number, axis) for number, axis in enumerate(inspection.slicing.axes) if axis.size > 1]
    return theme.join([tag("div", tag("span", *buttons, class_="gl-buttons"), *options), tag("div", *axes)])


def _axis(number: int, axis: Axis) -> Markup:
    def field(action: str, kind: str, value: int, least: int) -> Markup:
        limits = {"min": least, "max": axis.size - 1 + least, "style": f"--digits:{len(str(axis.size))}"}
        name = f"axis {number} {action}"
        return tag("input", type=kind, value=value, data_do=action, data_axis=number, aria_label=name, **limits)

    if axis.role == "index":
        fields = [field("slide", "range", axis.start, 0), field("start", "number", axis.start, 0)]
    else:
        fields = [field("start", "number", axis.start, 0), Markup(":"), field("stop", "number", axis.stop, 1)]
    role = _select("role", {role: role for role in ROLES}, axis.role, data_axis=number, aria_label=f"axis {number}")
    return tag("span", tag("span", f"axis {number}", class_="gl-muted"), role, *fields, class_="gl-axis")


def _select(action: str, choices: dict, chosen: object, **attributes: object) -> Markup:
    options = (tag("option", text, value=v, selected="" if v == chosen else None) for v, text in choices.items())
    return tag("select", *options, data_do=action, **attributes)


def _check(action: str, text: str, is_on: bool) -> Markup:
    return tag("label", tag("input", type="checkbox", data_do=action, checked="" if is_on else None), text)


def _flag(is_true: bool) -> str:
    return "true" if is_true else "false"


def skeleton(parts: dict[str, Markup], class_: str, is_live: bool = False) -> Markup:
    """The whole view. The browser replaces only the parts that change."""

    def part(name: str) -> Markup:
        return tag("div", parts.get(name, ""), data_part=name)

    unheard = [tag("div", notice(*words), class_=name) for name, words in _UNHEARD.items() if is_live]
    main = tag("div", part("controls"), part("panes"), part("status"), class_="gl-main")
    body = tag("div", if_trusted(part("listing")), main, class_="gl-body")
    return theme.panel(STYLE, _OPS_STYLE, *unheard, part("notice"), if_trusted(part("tabs")), body, class_=class_)
