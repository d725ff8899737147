"""`%gpulab import` and `%gpulab compare`."""

from __future__ import annotations

import argparse
import keyword
from typing import Any

from IPython.core.error import UsageError

from gpulab.errors import type_name
from gpulab.importing import example_of, from_torch
from gpulab.inspect.model.comparison import compare
from gpulab.inspect.model.summary import summary
from gpulab.nn.module import Module
from gpulab.notebook.html import theme
from gpulab.notebook.magics import session
from gpulab.notebook.magics.commands import Command
from gpulab.notebook.views.import_views import comparison_view, import_view
from gpulab.training.foreign import is_from_pytorch


def _configure_import(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the variable that gets the imported model")
    parser.add_argument("model", metavar="MODEL", help="a torch.nn.Module")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="example inputs, or one dict of keywords")


def _import(arguments: argparse.Namespace, cell: str | None, shell: Any) -> None:
    name, theirs = arguments.name, session.evaluate(arguments.model, shell)
    if not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(f"import: {name!r} cannot be the name of a variable")
    if not (is_from_pytorch(theirs) and hasattr(theirs, "named_modules")) or isinstance(theirs, type):
        raise UsageError(f"import: {arguments.model} is a {type_name(theirs)}, not a PyTorch model")
    if not isinstance(shell.user_ns.get(name), Module | None):
        raise UsageError(f"import: {name} is in use, and the import would replace it. Try {name}_net.")
    inputs = tuple(session.evaluate_data(arguments.inputs, shell))
    shell.user_ns[name] = model = from_torch(theirs, inputs)
    session.make_current(name, shell)
    found = summary(model, timed=False)
    text = f"{name} is {type(model).__name__} on the GPU, with {found.whole.parameters:,} parameters."
    theme.show(import_view(name, found, model), text=text)


def _configure_compare(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%%gpulab compare [NET] THEIRS [INPUT ...] [options]"
    add = parser.add_argument
    add("words", nargs="+", metavar="[NET] THEIRS [INPUT ...]", help="by default the current network and its example")
    add("--tolerance", type=float, default=1e-3, help="the relative difference that counts (default: 0.001)")
    add("--names", metavar="DICT", help="pairs layers whose names differ: {ours: theirs}")
    add("--no-gradients", dest="gradients", action="store_false", help="compare only the forward pass")


def _compare(arguments: argparse.Namespace, cell: str | None, shell: Any) -> None:
    values = session.evaluate_data(arguments.words, shell)
    if len(values) > 1 and hasattr(values[1], "named_modules"):
        ours = session.as_net(values.pop(0), arguments.words[0])
    else:
        ours = session.find_net(None, shell)
    theirs, *inputs = values
    if not hasattr(theirs, "named_modules"):
        raise UsageError("compare: name the model to compare with: %gpulab compare [NET] THEIRS X")
    if not (inputs := inputs or list(example_of(ours))):
        raise UsageError("compare: give an input to run them on: %gpulab compare [NET] THEIRS X")
    names = arguments.names and session.evaluate(arguments.names, shell)
    found = compare(ours, theirs, *inputs, tolerance=arguments.tolerance, names=names, gradients=arguments.gradients)
    shell.user_ns["_comparison"] = found
    theme.show(comparison_view(found), text=repr(found))


COMMANDS = [
    Command("import", "bring a PyTorch model onto the GPU, as the current network", _import, _configure_import),
    Command(
        "compare", "each layer's difference from another model, such as the original", _compare, _configure_compare
    ),
]
