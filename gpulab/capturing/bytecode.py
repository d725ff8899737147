"""What a function's code can read or assign outside itself, found from its bytecode."""

from __future__ import annotations

import dis
import functools
import itertools
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

# With one of these, code reaches attributes that it does not spell out.
_REFLECTION = {"getattr", "setattr", "delattr", "hasattr", "vars", "attrgetter"}
_ATTRIBUTE = {"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"}
_NO_EFFECT = {"EXTENDED_ARG", "NOP", "PUSH_NULL", "PRECALL", "NOT_TAKEN"}


@dataclass(eq=False, slots=True)
class Use:
    """What the code does with a value. `config.lr` and `state["step"]` touch only that part of it."""

    attributes: dict[str, Use] = field(default_factory=dict)
    items: dict[Any, Use] = field(default_factory=dict)
    length: bool = False
    escapes: bool = False  # it is used in some other way, so any of its parts may count


@dataclass(eq=False, slots=True)
class CodeUses:
    globals: dict[str, Use] = field(default_factory=dict)
    variables: dict[str, Use] = field(default_factory=dict)  # arguments, locals and those of enclosing functions
    imports: list[str] = field(default_factory=list)
    names: frozenset[str] | None = None  # the attributes that may be taken of a value that escapes; None for all


@functools.lru_cache(maxsize=2048)
def uses_of(code: CodeType) -> CodeUses:
    """Any instruction that is not understood lets the value escape, so a new Python errs towards guarding more."""
    names = _names_in(code)
    uses = CodeUses(names=None if names & _REFLECTION else names)
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _NO_EFFECT]
    for position, (opname, argument) in enumerate((each.opname, each.argval) for each in instructions):
        if opname == "IMPORT_NAME":
            uses.imports.append(argument)
            continue
        if opname.endswith(("_GLOBAL", "_NAME")):
            roots = uses.globals
        elif "LOAD_FAST" in opname or opname.endswith(("_DEREF", "_CLOSURE")):
            roots = uses.variables
        else:
            continue
        *others, name = argument if isinstance(argument, tuple) else (argument,)  # one instruction may load two
        for other in others:
            roots.setdefault(other, Use()).escapes = True
        use = roots.setdefault(name, Use())
        if "LOAD" in opname:
            inside_len = position > 0 and not others and instructions[position - 1].argrepr.endswith(" + len")
            inside_len |= position > 0 and not others and instructions[position - 1].argrepr == "len + NULL"
            _follow(use, itertools.islice(instructions, position + 1, None), inside_len)
    return uses


def _follow(use: Use, following: Any, inside_len: bool) -> None:
    """Extends `use` by the chain of attributes and constant subscripts that comes next."""
    for instruction in following:
        if instruction.opname in _ATTRIBUTE:
            use = use.attributes.setdefault(instruction.argval, Use())
            if not instruction.opname.startswith("LOAD"):
                return
        elif instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(instruction.argval) in (str, int):
            subscript = next(following)
            if not (subscript.opname.endswith("_SUBSCR") or subscript.argrepr == "[]"):
                break
            use = use.items.setdefault(instruction.argval, Use())
            if subscript.opname.startswith(("STORE", "DELETE")):
                return
        elif inside_len and instruction.opname == "CALL":
            use.length = True
            return
        else:
            break
    use.escapes = True


def _names_in(code: CodeType) -> frozenset[str]:
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return frozenset(code.co_names).union(*inner)
