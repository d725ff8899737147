"""`%gpulab net`, `%%gpulab block` and `%gpulab export`."""

from __future__ import annotations

import argparse
import keyword
from typing import Any

from IPython.core.error import UsageError

from gpulab.building.description import COLUMNS, describe_block
from gpulab.building.export import export, to_source
from gpulab.building.net import Net
from gpulab.inspect.text import text_table
from gpulab.nn.module import Module
from gpulab.notebook import session, theme
from gpulab.notebook.commands import Command


def configure_net(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the variable for the network")
    parser.add_argument(
        "--input",
        metavar="SHAPE",
        help="the shape of one example, such as 1,8,8 or x.shape[1:]; without it, an existing network becomes current",
    )
    parser.add_argument("--tokens", metavar="N", help="the input is whole numbers below N, for an Embedding")


def start_net(arguments: argparse.Namespace, cell: str | None, shell: Any) -> None:
    name = arguments.name
    if not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(f"net: {name!r} cannot be a variable's name")
    if arguments.input is not None:
        shape, tokens = (text and session.evaluate(str(text), shell) for text in (arguments.input, arguments.tokens))
        try:
            shell.user_ns[name] = Net(shape, tokens)
        except (TypeError, ValueError) as error:
            raise UsageError(str(error)) from None
    elif arguments.tokens or not isinstance(shell.user_ns.get(name), Module):
        raise UsageError(f"net: a new network needs the shape of one example: %gpulab net {name} --input 1,8,8")
    session.make_current(name, shell)


def configure_block(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the block; if it exists, it is replaced where it stands")
    parser.add_argument("--net", help="the network, if not the current one")
    parser.add_argument("--before", metavar="BLOCK", help="put it before this block, not at the end")
    parser.add_argument(
        "--remove", action="store_true", help="take the block out (as a line: %%gpulab block NAME --remove)"
    )


def write_block(arguments: argparse.Namespace, cell: str | None, shell: Any) -> None:
    net, name = _find_blocks(arguments.net, shell), arguments.name
    if arguments.remove == (cell is not None):
        raise UsageError(f"block: write %%gpulab block {name} above its layers, or %gpulab block {name} --remove")
    if cell is None:
        net.remove_block(name)
        print(f"Removed {name}. The blocks are now: {', '.join(net.blocks()) or 'none'}")
    else:
        # IPython files a magic's cell as one line of Python. Filed as typed, its lines can be shown beside dispatches.
        file = shell.compile.cache(f"%%gpulab block {arguments.line}\n{cell}", shell.displayhook.prompt_count)
        net.block(name, cell, shell.user_ns, before=arguments.before, origin=(file, 2))
    _show_block(net, name)


def _show_block(net: Net, name: str) -> None:
    rows = describe_block(net, name) if name in net.blocks() else []
    renewed = [row.path for other in net.blocks() if other != name for row in describe_block(net, other) if row.is_new]
    remarks = [f"New weights, for the new input size: {', '.join(renewed)}"] if renewed else []
    cells = [
        [
            row.path,
            theme.tag("code", row.call, style=f"margin-left:{row.depth}em", title=row.call),
            *row.cells()[2:-1],
            theme.dot(theme.BLUE if row.is_new else theme.GREEN, row.weights) if row.weights else "",
        ]
        for row in rows
    ]
    table = theme.table(COLUMNS, cells, numeric=["parameters"]) if rows else ""
    text = [text_table(COLUMNS, [row.cells() for row in rows], ["parameters"])] if rows else []
    if rows or remarks:
        wide = theme.tag("style", theme.Markup(".gl-view.gl-block .gl-table td { max-width: 40em }"))
        notes = [theme.note(remark, kind="warning") for remark in remarks]
        theme.show(theme.panel(wide, table, *notes, class_="gl-block"), text="\n".join(text + remarks))


def configure_export(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("net", nargs="?", help="the network, if not the current one")
    parser.add_argument("--to", metavar="FILE.py", help="write the module and its weights; without it, show the code")
    parser.add_argument("--no-weights", action="store_true", help="write only the code")
    parser.add_argument("--overwrite", action="store_true", help="replace files that exist")


def export_net(arguments: argparse.Namespace, cell: str | None, shell: Any) -> None:
    net = _find_blocks(arguments.net, shell)
    try:
        if arguments.to is None:
            print(to_source(net), end="")
        else:
            files = export(net, arguments.to, weights=not arguments.no_weights, overwrite=arguments.overwrite)
            print(f"Wrote {' and '.join(map(str, files))}")
    except FileExistsError as error:
        raise UsageError(f"{error} (--overwrite)") from None
    except ValueError as error:
        raise UsageError(str(error)) from None


def _find_blocks(name: str | None, shell: Any) -> Net:
    net = session.find_net(name, shell)
    if not isinstance(net, Net):
        raise UsageError(f"a {type(net).__name__} has no blocks; start a network with %gpulab net NAME --input SHAPE")
    return net


COMMANDS = [
    Command("net", "start a network and make it current", start_net, configure_net),
    Command(
        "block",
        "add or replace a block: one layer a line, input sizes inferred",
        write_block,
        configure_block,
        "either",
    ),
    Command("export", "the network as a plain Python module", export_net, configure_export),
]
