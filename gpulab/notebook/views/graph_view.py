"""The graph of a Summary, as columns of boxes that wrap like words.

It is HTML with inline styles and a picture of each column's edges, which is all that an untrusted notebook keeps.
"""

from __future__ import annotations

import base64
from collections import defaultdict

from gpulab.inspect.model.summary import GraphNode, LayerSummary
from gpulab.inspect.text import format_count, format_time, shorten, shorten_path
from gpulab.notebook.html import theme
from gpulab.notebook.html.theme import Markup, tag

_WIDTH, _HEIGHT = 124, 64  # of a box, in pixels
_LEFT, _COLUMN = 22, 152  # where a box begins in its column, and where the column ends
_ROW, _EDGE_ROW, _TEXT_ROW = 74, 10, 14

Place = tuple[int, int]  # column, lane


def place_nodes(nodes: list[GraphNode]) -> tuple[list[Place], dict[tuple[int, int], int]]:
    """Each node's column and lane, and a lane for each edge. Those from one node share theirs, as a mask's do."""
    places: list[Place] = []
    lanes: dict[tuple[int, int], int] = {}
    taken: set[Place] = set()

    def claim(columns: range, lane: int) -> int:
        while any((column, lane) in taken for column in columns):
            lane += 1
        taken.update((column, lane) for column in columns)
        return lane

    for node in nodes:
        column = max((places[source][0] + 1 for source in node.after), default=0)
        places.append((column, claim(range(column, column + 1), min((places[s][1] for s in node.after), default=0))))
    targets = defaultdict(list)
    for target, node in enumerate(nodes):
        for source in node.after:
            targets[source].append(target)
    spans = {
        source: range(places[source][0] + 1, max(places[each][0] for each in targets[source])) for source in targets
    }
    for source in sorted(spans, key=lambda source: len(spans[source])):
        lane = claim(spans[source], places[source][1])
        lanes |= {(source, target): lane for target in targets[source]}
    return places, lanes


def draw_graph(nodes: list[GraphNode]) -> Markup:
    """Data flows left to right, line after line. The deeper a box's colour, the more time its layer takes."""
    places, lanes = place_nodes(nodes)
    box_lanes = max(lane for _, lane in places) + 1
    slowest = max((node.layer.total_us for node in nodes if node.layer), default=0.0)

    def middle(lane: int) -> int:
        """Lanes with only edges lie close together."""
        if lane < box_lanes:
            return lane * _ROW + _HEIGHT // 2
        return (box_lanes - 1) * _ROW + _HEIGHT + (lane - box_lanes + 1) * _EDGE_ROW

    boxes, strokes, heights = defaultdict(list), defaultdict(list), defaultdict[int, int](int)
    for node, (column, lane) in zip(nodes, places, strict=True):
        boxes[column].append(_box(node, middle(lane), slowest))
        heights[column] = max(heights[column], middle(lane) + _HEIGHT // 2)
    for (source, target), lane in lanes.items():
        (first, start), (last, end) = places[source], places[target]
        y = middle(start)
        strokes[first].append(f"M{_LEFT + _WIDTH},{y}H{_COLUMN}")
        for column in range(first + 1, last + 1):
            before, y = y, middle(end if column == last else lane)
            onward = f"H{_LEFT}m-5,-4l5,4l-5,4" if column == last else f"H{_COLUMN}"
            strokes[column].append(f"M0,{before}C12,{before} 2,{y} 15,{y}{onward}")
            heights[column] = max(heights[column], max(before, y) + 2)
    columns = (_column(boxes[column], strokes[column], heights[column]) for column in sorted(boxes))
    return tag("div", *columns, style="max-height:560px;overflow:auto;margin:10px 0 0 0")


def tooltip(layer: LayerSummary) -> str:
    return f"{layer.name}: {layer.kind}({layer.settings})"


def _column(boxes: list[Markup], strokes: list[str], height: int) -> Markup:
    path = tag("path", d="".join(dict.fromkeys(strokes)), fill="none", stroke=theme.GREY, stroke_width=1.3)
    svg = tag("svg", path, xmlns="http://www.w3.org/2000/svg", width=_COLUMN, height=height)
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
    edges = Markup(f'<img alt="" src="{source}" style="display:block;margin:0">')
    size = f"width:{_COLUMN}px;height:{height}px;margin-bottom:14px"
    return tag("div", edges, *boxes, style=f"display:inline-block;position:relative;vertical-align:top;{size}")


def _box(node: GraphNode, middle: int, slowest: float) -> Markup:
    layer, shape = node.layer, "×".join(map(str, node.shape or ()))
    if layer is None:
        lines, color, strength = [node.label, *filter(None, [shape])], theme.GREY, 0.1
    else:
        count = format_count(layer.parameters).replace(" ", "") + " params" if layer.parameters else ""
        facts = " · ".join(filter(None, [count, format_time(layer.total_us) if layer.total_us else ""]))
        path = shorten_path(layer.name, 20)
        lines = [layer.kind, *filter(None, [path, shape, facts])]
        color, strength = (theme.ORANGE, 0.08 + 0.42 * layer.total_us / slowest) if slowest else (theme.BLUE, 0.12)
    height = _HEIGHT if layer else _TEXT_ROW * len(lines) + 12
    style = {
        "position": "absolute",
        "left": f"{_LEFT}px",
        "top": f"{middle - height // 2}px",
        "box-sizing": "border-box",
        "width": f"{_WIDTH}px",
        "height": f"{height}px",
        "padding-top": f"{(height - _TEXT_ROW * len(lines)) // 2 - 1}px",
        "border": f"1px solid {color}",
        "border-radius": f"{7 if layer else height // 2}px",
        "background-color": f"rgba({','.join(map(str, bytes.fromhex(color[1:])))},{strength:.2f})",
        "font-size": "10px",
        "line-height": f"{_TEXT_ROW}px",
        "text-align": "center",
        "white-space": "nowrap",
        "overflow": "hidden",
    }
    return tag(
        "div",
        tag("b", shorten(lines[0], 17), style="font-size:12px;display:block"),
        *(tag("div", line) for line in lines[1:]),
        title=tooltip(layer) if layer else node.label,
        style=";".join(map(":".join, style.items())),
    )
