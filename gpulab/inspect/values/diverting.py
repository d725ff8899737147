"""Sends the calls of functions elsewhere for a while, at no cost before or afterwards.

A wrapper around each op would slow every step, and one that is put in later would miss the references that layers and
users already hold, such as `self.activation = F.gelu`. So the function object stays, and is lent other code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

Handler = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_PLACEHOLDER = "the handler"


@functools.cache
def _forwarding_code(cells: int) -> CodeType:
    """Code fits a function only if it names as many closure cells."""
    names = "".join(f"cell{i}, " for i in range(cells))
    source = f"""
def enclosing({names}):
    def diverted(*args, **kwargs):
        handler = {_PLACEHOLDER!r}
        return handler(args, kwargs)
        ({names})
    return diverted
"""
    namespace: dict[str, Any] = {}
    exec(compile(source, "<observed op>", "exec"), namespace)
    code: CodeType = namespace["enclosing"](*range(cells)).__code__
    return code


class Diversion:
    """Between `begin` and `end`, a call of `function` is `handler(original, args, kwargs)`."""

    def __init__(self, function: Any, handler: Handler) -> None:
        self._function, own = function, function.__code__
        self._original = FunctionType(own, function.__globals__, None, function.__defaults__, function.__closure__)
        self._original.__kwdefaults__, self._original.__annotations__ = (
            function.__kwdefaults__,
            function.__annotations__,
        )
        self._is_wrapper = hasattr(function, "__wrapped__")
        code, bound = _forwarding_code(len(own.co_freevars)), functools.partial(handler, self._original)
        constants = tuple(bound if each == _PLACEHOLDER else each for each in code.co_consts)
        self._code = code.replace(co_consts=constants, co_name=own.co_name, co_qualname=own.co_qualname)

    def begin(self) -> None:
        self._function.__code__ = self._code
        if not self._is_wrapper:
            self._function.__wrapped__ = self._original  # for `inspect.signature`

    def end(self) -> None:
        self._function.__code__ = self._original.__code__
        if not self._is_wrapper:
            del self._function.__wrapped__
