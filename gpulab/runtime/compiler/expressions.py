"""Element-wise formulas: what fusion moves between dispatches and codegen turns into GLSL."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from gpulab.dtypes import DType
from gpulab.runtime.compiler.shaders import functions
from gpulab.runtime.compiler.views import View


class Scalar(NamedTuple):
    """A number, kept as its bits so that 0.0 and -0.0 differ and a NaN equals itself."""

    kind: str
    bits: int


class Result(NamedTuple):
    """The value that the shader itself stores."""

    kind: str


@dataclass(frozen=True, eq=False, slots=True)
class Apply:
    """The GLSL function `op_<function>` applied to other expressions."""

    function: str
    arguments: tuple[Expression, ...]
    kind: str


Expression: TypeAlias = View | Scalar | Result | Apply  # a View stands for the element loaded from it

_FLOAT, _WORD = struct.Struct("f"), struct.Struct("I")
_FLOAT_OVERFLOW = float.fromhex("0x1.ffffffp127")


def scalar(value: float, kind: str) -> Scalar:
    if kind == "float":
        value = value * float("inf") if abs(value) >= _FLOAT_OVERFLOW else value
        return Scalar(kind, _WORD.unpack(_FLOAT.pack(value))[0])
    if kind == "bool":
        return Scalar(kind, 1 if value else 0)
    bits = 64 if kind == "int64" else 32
    low = 0 if kind == "uint" else -(1 << bits - 1)
    if not low <= value < low + (1 << bits):
        raise OverflowError(f"{value} does not fit in a {bits}-bit integer")
    return Scalar(kind, int(value) % (1 << bits))


def number_of(value: Scalar) -> float:
    """What `scalar` was given."""
    if value.kind == "float":
        return _FLOAT.unpack(_WORD.pack(value.bits))[0]
    sign_bit = {"int": 1 << 31, "int64": 1 << 63}.get(value.kind, 0)
    return (value.bits ^ sign_bit) - sign_bit


def kind_of(expression: Expression) -> str:
    return expression.dtype.kind if isinstance(expression, View) else expression.kind


def as_kind(expression: Expression, kind: str) -> Expression:
    return expression if kind_of(expression) == kind else Apply(f"to_{kind}", (expression,), kind)


def as_operand(expression: Expression, kind: str) -> Expression:
    """The value as a shader loads it. Unlike a cast, this never wraps round."""
    if kind == "int" and kind_of(expression) == "int64":
        return Apply("to_index", (expression,), kind)
    return as_kind(expression, kind)


def as_stored(expression: Expression, dtype: DType) -> Expression:
    """The value as it would read back from a tensor, so that fusing a store away does not change the rounding."""
    expression = as_kind(expression, dtype.kind)
    if dtype.itemsize >= 4 or dtype.kind == "bool" or is_rounded(expression, dtype):
        return expression
    return Apply(f"round_{dtype.name}", (expression,), dtype.kind)


def is_rounded(expression: Expression, dtype: DType) -> bool:
    while isinstance(expression, Apply) and functions()[expression.function].selects:
        expression = expression.arguments[0]
    if isinstance(expression, Apply):
        return expression.function == f"round_{dtype.name}"
    return isinstance(expression, View) and expression.dtype is dtype


def terms(roots: Iterable[Expression]) -> list[Expression]:
    """Each distinct part of the expressions, arguments before their uses."""
    found: dict[Expression, None] = {}

    def visit(expression: Expression) -> None:
        if expression not in found:
            if isinstance(expression, Apply):
                for argument in expression.arguments:
                    visit(argument)
            found[expression] = None

    for root in roots:
        visit(root)
    return list(found)


def loads(roots: Iterable[Expression]) -> list[View]:
    return [term for term in terms(roots) if isinstance(term, View)]


def is_costly(term: Expression) -> bool:
    """A random number takes a hundred instructions, and two copies of that code may round differently."""
    return isinstance(term, Apply) and functions()[term.function].costly


def mixes_neighbours(function: str) -> bool:
    """Whether it takes and gives four neighbouring elements at once, as a 2 x 2 pooling does."""
    return function in functions() and functions()[function].on_vec4


def needs_vec4(roots: Iterable[Expression]) -> bool:
    """Whether the expressions hold only for elements taken four at a time, in their present order."""
    return any(isinstance(term, Apply) and mixes_neighbours(term.function) for term in terms(roots))


def share_terms(roots: list[Expression]) -> list[Expression]:
    """Common subexpression elimination: parts that are alike become one."""
    new: dict[Expression, Expression] = {}
    found: dict[object, Apply] = {}
    for term in terms(roots):
        if isinstance(term, Apply):
            parts = term.function, tuple(new.get(argument, argument) for argument in term.arguments), term.kind
            new[term] = found.setdefault(parts, Apply(*parts))
    return [new.get(root, root) for root in roots]


def substitute(roots: list[Expression], replace: Callable[[View], Expression]) -> list[Expression]:
    """The expressions with each load replaced. Parts that were shared stay shared."""
    new: dict[Expression, Expression] = {}
    for term in terms(roots):
        if isinstance(term, Apply):
            arguments = tuple(new[argument] for argument in term.arguments)
            new[term] = term if arguments == term.arguments else Apply(term.function, arguments, term.kind)
        else:
            new[term] = replace(term) if isinstance(term, View) else term
    return [new[root] for root in roots]
