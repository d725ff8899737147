"""What the magics know of the user's session: which network is current, and what an argument stands for."""

from __future__ import annotations

import ast
import builtins
import traceback
import weakref
from typing import Any

from IPython.core.error import UsageError

from gpulab.building.source import global_names
from gpulab.nn.module import Module
from gpulab.notebook.magics.mistakes import users_frames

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
        reason = error.msg if isinstance(error, SyntaxError) else error
        raise UsageError(f"cannot evaluate {expression}: {type(error).__name__}: {reason}") from None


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
    net = evaluate(str(name), shell)
    if not isinstance(net, Module):
        raise UsageError(f"{name} is a {type(net).__name__}, not a network (an nn.Module)")
    return net
