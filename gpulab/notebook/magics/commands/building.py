"""`%gpulab net`, `%%gpulab block` and `%gpulab export`."""

from __future__ import annotations

import argparse
import keyword
import weakref
from typing import Any

from IPython.core.error import UsageError

from gpulab.building.description import describe_order
from gpulab.building.export import export, to_source
from gpulab.building.net import Net
from gpulab.building.source import BlockError
from gpulab.errors import type_name
from gpulab.nn.module import Module
from gpulab.notebook.html import theme
from gpulab.notebook.magics import session
from gpulab.notebook.magics.commands import Command
from gpulab.notebook.views.block_view import block_text, block_view

_names_of_cells: weakref.WeakKeyDictionary[Net, dict[str | None, str]] = weakref.WeakKeyDictionary()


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
        if not isinstance(held := shell.user_ns.get(name), Module | None):
            raise UsageError(f"net: {name} holds a {type_name(held)}; choose another name, or first: del {name}")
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
    parser.add_argument("--before", metavar="BLOCK", help="put it before this block, not where it was first tried")
    parser.add_argument(
        "--remove", action="store_true", help="take the block out (as a line: %%gpulab block NAME --remove)"
    )


def write_block(arguments: argparse.Namespace, cell: str | None, shell: Any) -> None:
    name = str(arguments.name)
    try:
        net = _find_blocks(arguments.net, shell)
    except UsageError:
        if cell is not None:
            _hold_refused_place([name], shell)
        raise
    if arguments.remove == (cell is not None):
        raise UsageError(f"block: write %%gpulab block {name} above its layers, or %gpulab block {name} --remove")
    if cell is None:
        net.remove_block(name)
        print(f"Removed {name}. The blocks are now: {', '.join(net.blocks()) or 'none'}")
    else:
        # IPython files a magic's cell as one line of Python. Filed as typed, its lines can be shown beside dispatches.
        file = shell.compile.cache(f"%%gpulab block {arguments.line}\n{cell}", shell.displayhook.prompt_count)
        _hold_place(net, name, shell)
        try:
            net.block(name, cell, shell.user_ns, before=arguments.before, origin=(file, 2))
        except BlockError as error:
            error.add_note(f"Blocks: {describe_order(net)}")
            raise
    theme.show(block_view(net, name), text=block_text(net, name))


def _hold_place(net: Net, name: str, shell: Any) -> None:
    """Where the front end tells which cell this is, a failed cell keeps its place even if it is renamed."""
    running = shell.displayhook.exec_result
    cell_id, names = running and running.info.cell_id, _names_of_cells.setdefault(net, {})
    net.hold_place(name, instead_of=names.get(cell_id))
    if cell_id:
        names[cell_id] = name


def _hold_refused_place(words: list[str], shell: Any) -> None:
    net = shell.user_ns.get(session.current_name(shell))
    if isinstance(net, Net):
        _hold_place(net, str(words[0]) if words and words[0][:1] != "-" else "unnamed", shell)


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
    except (ValueError, OSError) as error:
        raise UsageError(str(error)) from None


def _find_blocks(name: str | None, shell: Any) -> Net:
    net = session.find_net(name, shell)
    if not isinstance(net, Net):
        raise UsageError(f"a {type_name(net)} has no blocks; start a network with %gpulab net NAME --input SHAPE")
    return net


COMMANDS = [
    Command("net", "start a network and make it current", start_net, configure_net),
    Command(
        "block",
        "add or replace a block: one layer a line, input sizes inferred",
        write_block,
        configure_block,
        "either",
        refused=_hold_refused_place,
    ),
    Command("export", "the network as a plain Python module", export_net, configure_export),
]
