"""What the magics know of the user's session: which network is current, and what an argument stands for."""

from __future__ import annotations

import weakref
from typing import Any

from IPython.core.error import UsageError

from gpulab.nn.module import Module

# Only the name is kept, so that deleting the variable frees the network.
_current: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def make_current(name: str, shell: Any) -> None:
    _current[shell] = name


def current_name(shell: Any) -> str | None:
    """The variable that holds the current network, if it still does."""
    name = _current.get(shell)
    return name if isinstance(shell.user_ns.get(name), Module) else None


def evaluate(expression: str, shell: Any) -> Any:
    """The value of a magic's argument among the user's variables."""
    try:
        return shell.ev(expression)
    except (SyntaxError, NameError, AttributeError, LookupError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else error
        raise UsageError(f"cannot evaluate {expression}: {type(error).__name__}: {reason}") from None


def find_net(name: str | None, shell: Any) -> Any:
    """The Module that a name or an expression stands for; with None, the current network."""
    name = name or current_name(shell)
    if name is None:
        raise UsageError("there is no current network: name one, or start one with %gpulab net NAME --input SHAPE")
    net = evaluate(name, shell)
    if not isinstance(net, Module):
        raise UsageError(f"{name} is a {type(net).__name__}, not a network (an nn.Module)")
    return net
