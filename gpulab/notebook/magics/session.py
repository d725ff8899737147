"""What the magics know of the user's session: which network is current, and what an argument stands for."""

from __future__ import annotations

import ast
import builtins
import re
import sys
import traceback
import weakref
from collections.abc import Sequence
from typing import Any

from IPython.core.error import UsageError

from gpulab.building.source import global_names
from gpulab.errors import type_name
from gpulab.nn import functional
from gpulab.nn.module import Module
from gpulab.notebook.magics.mistakes import users_frames
from gpulab.training.foreign import is_from_pytorch
from gpulab.training.tables import is_table

_KEYWORD = re.compile(r"(\w+)=([^=].*)")
# Only the name is kept, so that deleting the variable frees the network.
_current: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def make_current(name: str, shell: Any) -> None:
    _current[shell] = name


def current_name(shell: Any) -> str | None:
    """The variable that holds the current network, if it still does."""
    name = _current.get(shell)
    return name if isinstance(shell.user_ns.get(name), Module) else None


class Quoted(str):
    """A word that was typed in quotes, without them. `str(word)` forgets that it was."""


def evaluate(expression: str, shell: Any) -> Any:
    """The value of a magic's argument among the user's variables.

    A quoted word is a string, unless its quotes hold together an expression with spaces, such as "x / 255".
    """
    if isinstance(expression, Quoted) and not _is_spaced_expression(expression, shell):
        return str(expression)
    try:
        return shell.ev(expression)
    except Exception as error:
        if users_frames(traceback.walk_tb(error.__traceback__)):
            raise  # the mistake is in a function that it called
        if isinstance(error, SyntaxError) and (keyword := _KEYWORD.fullmatch(expression)):
            option = f"--{keyword[1].replace('_', '-')} {keyword[2]}"
            raise UsageError(f"{expression} is no expression; an option is written {option}") from None
        reason = error.msg if isinstance(error, SyntaxError) else error
        raise UsageError(f"cannot evaluate {expression}: {type(error).__name__}: {reason}") from None


def evaluate_data(words: Sequence[str], shell: Any) -> list[Any]:
    """Inputs and targets. After a table, the bare name of one of its columns is that name, unless it is a variable."""
    values: list[Any] = []
    for word in words:
        is_column = values and is_table(values[-1]) and word in values[-1].columns and word not in shell.user_ns
        values.append(str(word) if is_column else evaluate(word, shell))
    return values


def find_loss(text: str, shell: Any) -> Any:
    """A variable, an expression, or a function of F by its name."""
    if not text.isidentifier() or text in shell.user_ns:
        return evaluate(text, shell)
    if not hasattr(functional, text):
        names = ", ".join(name for name in dir(functional) if "loss" in name or "entropy" in name)
        raise UsageError(f"--loss is one of {names}, or a variable; there is no {text}")
    return getattr(functional, text)


def _is_spaced_expression(text: str, shell: Any) -> bool:
    """Whether it is code that could run, which a column's name such as "width (cm)" or "10 - 20" is not."""
    text = text.strip()
    try:
        tree = ast.parse(text, mode="eval").body
    except SyntaxError:
        return False
    names = global_names(f"lambda: ({text}\n)")  # at the top level, a comprehension's own names would count
    is_known = all(name in shell.user_ns or hasattr(builtins, name) for name in names)
    is_code = any(name in shell.user_ns for name in names) or isinstance(tree, (ast.Lambda, ast.Tuple, ast.List))
    return " " in text and is_known and is_code


def find_net(name: str | None, shell: Any) -> Any:
    """The Module that a name or an expression stands for; with None, the current network."""
    name = name or current_name(shell)
    if name is None:
        raise UsageError("there is no current network: name one, or start one with %gpulab net NAME --input SHAPE")
    return as_net(evaluate(str(name), shell), name)


def net_and_data(words: Sequence[str], shell: Any) -> tuple[Module, str, list[Any]]:
    """Reads `[NET] X Y ...`: the network, which by default is the current one, its name, and the other values."""
    values = evaluate_data(words, shell)
    if values and hasattr(values[0], "named_parameters"):
        return as_net(values[0], words[0]), words[0], values[1:]
    return find_net(None, shell), current_name(shell) or "", values


def warn_of_pytorch(command: str, cell: str, shell: Any) -> None:
    """The tools see only gpulab's dispatches, so a cell that runs a PyTorch model would look idle and healthy."""
    for name in dict.fromkeys(re.findall(r"(?<![\w.])(\w+)\(", cell)):
        if is_from_pytorch(found := shell.user_ns.get(name)) and hasattr(type(found), "named_modules"):
            print(f"{command} cannot see inside {name}: {_advice(name)}", file=sys.stderr)


def _advice(name: str) -> str:
    return f"{name} is a PyTorch model; import it first, with an input: %gpulab import net {name} X"


def as_net(net: Any, name: str) -> Module:
    if is_from_pytorch(net) and hasattr(net, "forward"):
        raise UsageError(_advice(name))
    if isinstance(net, type) and issubclass(net, Module):
        raise UsageError(f"{name} is a class; make a network of it first, as in model = {name}(...)")
    if not isinstance(net, Module):
        raise UsageError(f"{name} is a {type_name(net)}, not a network (an nn.Module)")
    return net
