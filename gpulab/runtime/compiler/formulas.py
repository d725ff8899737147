"""The whole-number expressions in a kernel's declarations, such as `ceil_div(n, TILE)`."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Mapping
from types import CodeType
from typing import Any

from gpulab.arithmetic import ceil_div

_FUNCTIONS = {"ceil_div": lambda a, b: ceil_div(a, b), "min": min, "max": max}
_SCOPE = {"__name__": __name__} | {f"_{name}": function for name, function in _FUNCTIONS.items()}
_ALLOWED = (
    *(ast.Expression, ast.BinOp, ast.UnaryOp, ast.Call, ast.Name, ast.Constant, ast.Load),
    *(ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod, ast.USub, ast.LShift, ast.RShift),
)


class Formula:
    """Arithmetic on names, written as in GLSL: `/` rounds down. Raises ValueError for anything else."""

    def __init__(self, text: str) -> None:
        self.text = " ".join(text.split())
        self.names, self._code = _compiled(self.text)
        self.name = self.text if self.text in self.names else None  # if it is nothing but a name

    def __call__(self, values: Mapping[str, Any]) -> int:
        try:
            if self.name:
                return int(values[self.name])
            return int(eval(self._code, _SCOPE, {f"_{name}": values[name] for name in self.names}))
        except (ArithmeticError, TypeError, ValueError) as error:
            raise ValueError(f"cannot work out {self.text}: {error}") from None

    def solve(self, result: int, values: Mapping[str, Any]) -> tuple[str, int] | None:
        """The one name that `values` lacks and its value, if the formula is a line in it, such as `2 * n + 1`."""
        unknown = self.names - values.keys()
        if len(unknown) != 1:
            return None
        (name,) = unknown
        if self.name:
            return name, result
        one, two, far = (self({**values, name: trial}) for trial in (1, 2, 1001))
        slope = two - one
        return (name, max(0, 1 + (result - one) // slope)) if slope and far == one + 1000 * slope else None

    def given(self, values: Mapping[str, Any]) -> Formula:
        """The formula with numbers in place of these names."""
        if self.names.isdisjoint(values):
            return self
        return Formula(
            re.sub(r"\w+", lambda word: str(int(values[word[0]])) if word[0] in values else word[0], self.text)
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self.text.replace(" ", "") == other.text.replace(" ", "")

    def __hash__(self) -> int:
        return hash(self.text.replace(" ", ""))

    def __repr__(self) -> str:
        return self.text


@functools.lru_cache(maxsize=4096)
def _compiled(text: str) -> tuple[frozenset[str], CodeType]:
    # The prefix lets a size have a name that Python keeps for itself, such as `lambda`.
    python = re.sub(r"\b[A-Za-z_]", r"_\g<0>", re.sub(r"\b(\d+)[uU]\b", r"\1", text)).replace("/", "//")
    try:
        tree = ast.parse(python, mode="eval")
    except SyntaxError:
        tree = None
    if tree is None or not all(map(_is_allowed, nodes := list(ast.walk(tree)))):
        raise ValueError(f"{text!r} is not arithmetic on whole numbers with + - * / %, ceil_div, min and max")
    names = frozenset(node.id[1:] for node in nodes if isinstance(node, ast.Name))
    return names.difference(_FUNCTIONS), compile(tree, "<formula>", "eval")


def _is_allowed(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and node.func.id[1:] in _FUNCTIONS and len(node.args) == 2
    return type(node.value) is int if isinstance(node, ast.Constant) else isinstance(node, _ALLOWED)
