"""A Summary as HTML: the table of layers, and the graph drawn as SVG."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from gpulab.inspect.summary import COLUMNS, GraphNode, LayerSummary, Summary
from gpulab.inspect.text import format_count, format_time, shorten
from gpulab.notebook import theme
from gpulab.notebook.theme import Markup, tag

_WIDTH, _HEIGHT = 138, 64  # of a box, in pixels
_COLUMN, _ROW = 172, 80  # from one box to the next
_LINE_GAP, _MARGIN = 26, 18
_COLUMNS_IN_LINE = 6  # the graph wraps like text

Place = tuple[int, int]  # column, lane


def summary_view(summary: Summary) -> Markup:
    longest = max((layer.total_us for layer in summary.layers), default=0.0)
    rows = []
    for layer in summary.layers:
        name, *cells = summary.cells(layer)
        indented = tag("span" if layer.is_leaf else "b", name, style=f"margin-left:{max(layer.depth - 1, 0)}em")
        share = layer.total_us / (summary.whole.total_us or 1)
        bar = theme.bar(layer.total_us / longest, theme.ORANGE, f"{share:.0%}") if layer.total_us else ""
        rows.append([indented, *cells, bar])
    header = (*COLUMNS, "share")
    return theme.panel(
        theme.heading(summary.whole.kind, summary.caption()),
        theme.tiles(summary.totals()),
        draw_graph(summary) if summary.graph else "",
        theme.table(header, rows, header[3:], [{"title": _tooltip(layer)} for layer in summary.layers]),
    )


def place_nodes(nodes: list[GraphNode]) -> tuple[list[Place], dict[tuple[int, int], int]]:
    """Each node's column and lane, and a free lane for each edge that passes over columns."""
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
    edges = [(source, target) for target, node in enumerate(nodes) for source in node.after]
    for source, target in sorted(edges, key=lambda edge: places[edge[1]][0] - places[edge[0]][0]):
        lanes[source, target] = claim(range(places[source][0] + 1, places[target][0]), places[source][1])
    return places, lanes


def draw_graph(summary: Summary) -> Markup:
    """Data flows left to right. The deeper a box's colour, the more of the time its layer takes."""
    nodes = summary.graph
    places, lanes = place_nodes(nodes)
    boxes_in: dict[int, int] = defaultdict(int)  # for each line, how many lanes hold boxes, and how many anything
    lanes_in: dict[int, int] = defaultdict(int)
    for column, lane in places:
        boxes_in[column // _COLUMNS_IN_LINE] = max(boxes_in[column // _COLUMNS_IN_LINE], lane + 1)
    for (source, target), lane in lanes.items():
        for column in range(places[source][0] + 1, places[target][0]):
            lanes_in[column // _COLUMNS_IN_LINE] = max(lanes_in[column // _COLUMNS_IN_LINE], lane + 1)

    def depth(line: int, lane: int) -> float:
        """From a line's top to a lane's middle. Lanes with only edges lie close together."""
        return (
            min(lane, boxes_in[line] - 1) * _ROW
            + _HEIGHT / 2
            + (_HEIGHT / 2 + 12 * n if (n := max(lane - boxes_in[line] + 1, 0)) else 0)
        )

    tops = [2.0]
    for line in range(len(boxes_in)):
        bottom = max(depth(line, boxes_in[line] - 1) + _HEIGHT / 2, depth(line, lanes_in[line] - 1))
        tops.append(tops[-1] + bottom + _LINE_GAP)

    def point(column: int, lane: int) -> tuple[float, float]:
        """The middle of a box's left side."""
        line, position = divmod(column, _COLUMNS_IN_LINE)
        return _MARGIN + position * _COLUMN, tops[line] + depth(line, lane)

    def edge(source: int, target: int) -> Iterator[str]:
        (first, start), (last, end) = places[source], places[target]
        x, y = point(first, start)
        yield f"M{x + _WIDTH},{y}"
        for column in range(first + 1, last + 1):
            (next_x, next_y), x = point(column, end if column == last else lanes[source, target]), x + _WIDTH
            if column % _COLUMNS_IN_LINE:
                yield f"C{x + 20},{y} {next_x - 24},{next_y} {next_x - 4},{next_y}"
            else:
                between = tops[column // _COLUMNS_IN_LINE] - _LINE_GAP / 2
                yield f"h8 q6,0 6,6 V{between - 6} q0,6 -6,6 H8 q-6,0 -6,6 V{next_y - 6} q0,6 6,6"
            yield f"H{next_x} m-6,-4 l6,4 l-6,4" if column == last else f"H{next_x + _WIDTH}"
            x, y = next_x, next_y

    slowest = max((node.layer.total_us for node in nodes if node.layer), default=0.0)
    width = 2 * _MARGIN + (min(max(places)[0] + 1, _COLUMNS_IN_LINE) - 1) * _COLUMN + _WIDTH
    drawing = tag(
        "svg",
        *(tag("path", d=" ".join(edge(*pair)), fill="none", stroke=theme.GREY, stroke_width=1.3) for pair in lanes),
        *(_box(node, *point(*place), slowest) for node, place in zip(nodes, places, strict=True)),
        viewBox=f"0 0 {width} {tops[-1] - _LINE_GAP + 4}",
        role="img",
        aria_label="The graph of the layers",
        style=f"display:block;width:100%;height:auto;max-width:{width}px;fill:currentColor;text-anchor:middle",
    )
    return tag("div", drawing, style="max-height:560px;overflow:auto;margin:10px 0")


def _box(node: GraphNode, x: float, y: float, slowest: float) -> Markup:
    layer, shape = node.layer, "×".join(map(str, node.shape or ()))
    if layer is None:
        lines, color, strength = [node.label, *filter(None, [shape])], theme.GREY, 0.1
    else:
        count = format_count(layer.parameters).replace(" ", "") + " params" if layer.parameters else ""
        facts = " · ".join(filter(None, [count, format_time(layer.total_us) if layer.total_us else ""]))
        path = layer.name if len(layer.name) <= 25 else "…" + layer.name[-24:]
        lines = [layer.kind, *filter(None, [path, shape, facts])]
        color, strength = (theme.ORANGE, 0.08 + 0.42 * layer.total_us / slowest) if slowest else (theme.BLUE, 0.12)
    height = _HEIGHT if layer else 13 * len(lines) + 12
    texts = [
        tag(
            "text", shorten(text, 25 if i else 20), x=x + _WIDTH / 2, y=y + 13 * (i - len(lines) / 2) + 11,
            style="font-size:10px;opacity:0.8" if i else "font-size:12px;font-weight:600",
        )
        for i, text in enumerate(lines)
    ]  # fmt: skip
    outline = {"x": x, "y": y - height / 2, "width": _WIDTH, "height": height, "rx": 7 if layer else height / 2}
    frame = tag("rect", fill=color, fill_opacity=f"{strength:.2f}", stroke=color, **outline)
    return tag("g", tag("title", _tooltip(layer) if layer else node.label), frame, *texts)


def _tooltip(layer: LayerSummary) -> str:
    return f"{layer.name}: {layer.kind}({layer.settings})"
