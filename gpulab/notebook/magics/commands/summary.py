"""`%gpulab summary`."""

from __future__ import annotations

import argparse
from typing import Any

from IPython.core.error import UsageError

from gpulab.building.description import describe_order
from gpulab.building.net import Net
from gpulab.inspect.model.summary import summary
from gpulab.notebook.html import theme
from gpulab.notebook.magics import session
from gpulab.notebook.magics.commands import Command
from gpulab.notebook.views.block_view import order_view
from gpulab.notebook.views.summary_view import summary_view
from gpulab.training.notes import notes_of


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("net", nargs="?", help="any nn.Module; by default the current network")
    parser.add_argument("inputs", nargs="*", help="its arguments, such as x[:64]; by default a training batch")
    parser.add_argument("--batch", type=int, help="for a network made of blocks: use a made-up batch of this size")
    parser.add_argument("--depth", type=int, help="how many levels of nested layers to list")
    parser.add_argument("--no-time", action="store_true", help="run nothing on the device")


def show_summary(arguments: argparse.Namespace, cell: str | None, shell: Any) -> None:
    net, _, inputs = session.net_and_data([*filter(None, [arguments.net]), *arguments.inputs], shell)
    if any(count is not None and count < 1 for count in (arguments.batch, arguments.depth)):
        raise UsageError("summary: --batch and --depth must be at least 1")
    if arguments.batch:
        if inputs or not hasattr(net, "example_input"):
            raise UsageError("summary: --batch makes up an input for a network of blocks; otherwise give the input")
        inputs = [net.example_input(arguments.batch)]
    elif not inputs and (notes := notes_of(net)).last_batch:
        recorder = notes.gradient_history  # its batch is of full size, and the last may be short
        inputs = list((recorder and recorder.recipe.inputs) or notes.last_batch[:-1] or notes.last_batch)
    found = summary(net, *inputs, depth=arguments.depth, timed=not arguments.no_time)
    if isinstance(net, Net) and any(net.block_order().values()):
        theme.show(theme.panel(order_view(net)), text=f"Blocks: {describe_order(net)}")
    theme.show(summary_view(found), text=repr(found))


COMMANDS = [
    Command("summary", "layers, shapes, parameters, FLOPs, memory and time, and the graph", show_summary, configure)
]
