"""What a block's cell shows: the order of all blocks, and what became of this one's lines."""

from __future__ import annotations

from gpulab.building.description import COLUMNS, LayerRow, describe_block, describe_order
from gpulab.building.net import Net
from gpulab.inspect.text import text_table
from gpulab.notebook.html import theme
from gpulab.notebook.html.theme import Markup, tag
from gpulab.notebook.views.layer_table import breakable, indented, layer_table


def block_view(net: Net, name: str) -> Markup:
    rows = _rows(net, name)
    cells = [
        [
            breakable(row.path, "."),
            indented(
                tag("code", breakable(row.call, "=("), style="white-space:normal;padding:0;font-size:100%"),
                depth=row.depth,
            ),
            tag("span", row.output, style="white-space:nowrap"),
            row.cells()[3],
            theme.dot(theme.BLUE if row.is_new else theme.GREEN, row.weights) if row.weights else "",
        ]
        for row in rows
    ]
    return theme.panel(
        order_view(net, name),
        layer_table(COLUMNS, cells, COLUMNS[-2:], [row.call for row in rows]) if cells else "",
        *(theme.note(remark, kind="warning") for remark in _remarks(net, name)),
    )


def block_text(net: Net, name: str) -> str:
    rows = [row.cells() for row in _rows(net, name)]
    table = [text_table(COLUMNS, rows, ["parameters"])] if rows else []
    return "\n".join([f"Blocks: {describe_order(net)}", *table, *_remarks(net, name)])


def order_view(net: Net, current: str = "") -> Markup:
    parts: list[object] = ["Blocks: input"]
    for name, fault in net.block_order().items():
        failed = tag("span", f"{name} ({fault})", style=f"color:{theme.RED}")
        parts += [" → ", failed if fault else tag("b", name) if name == current else name]
    return tag("div", *parts, style="margin:6px 0")


def _rows(net: Net, name: str) -> list[LayerRow]:
    return describe_block(net, name) if name in net.blocks() else []


def _remarks(net: Net, name: str) -> list[str]:
    renewed = [row.path for other in net.blocks() if other != name for row in describe_block(net, other) if row.is_new]
    return [f"New weights, for the new input size: {', '.join(renewed)}"] if renewed else []
