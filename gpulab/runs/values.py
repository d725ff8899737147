"""A parameter's value: as it is typed in a command, written in code, stored in JSON and shown in a table."""

from __future__ import annotations

import ast
import contextlib
import json
import math
import re
from typing import Any

import numpy as np

UNKNOWN: Any = object()  # the value of code that would have to be run

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_WORDS_FOR_FLAGS = {"yes": True, "on": True, "no": False, "off": False}
_NOT_FINITE = ("inf", "infinity", "nan")
_TOKEN = re.compile(r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|.""", re.DOTALL)


def plain(name: str, value: Any) -> Any:
    """The value as one that can be written as code."""
    if isinstance(value, (np.generic, np.ndarray)):
        value = value.tolist()
    if type(value) in (list, tuple):
        return type(value)(plain(name, item) for item in value)
    if type(value) is dict and all(type(key) is str for key in value):
        return {key: plain(name, item) for key, item in value.items()}
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(
        f"the parameter {name} must be a number, text, a boolean, None, or a list or dict of them; got {value!r}"
    )


def as_code(value: Any) -> str:
    """Python that gives this very value. JSON would turn a tuple into a list, and has no infinity."""
    if isinstance(value, list):
        return f"[{', '.join(map(as_code, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(as_code, value))}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {as_code(item)}" for key, item in value.items()) + "}"
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)


def from_code(code: str) -> Any:
    """The value of a literal, such as `as_code` writes, or else UNKNOWN. Nothing is run."""
    return _read(code, bare_words=False)


def as_json(value: Any) -> Any:
    return json.loads(json.dumps(value), parse_constant=lambda not_finite: None)


def as_text(value: Any) -> str:
    """For a table. Text keeps its quotes wherever it could be taken for something else."""
    is_clear = isinstance(value, str) and value and value == value.strip() and value.isprintable()
    return value if is_clear and _read(value, bare_words=True) in (UNKNOWN, value) else repr(value)


def _read(text: str, bare_words: bool) -> Any:
    text = text.strip()

    def value_of(node: ast.expr | None) -> Any:
        match node:
            case ast.Constant(None | bool() | int() | float() | str() as constant):
                return constant
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand) if _is_number(number := value_of(operand)):
                return -number if isinstance(sign, ast.USub) else number
            case ast.List(items):
                return [value_of(item) for item in items]
            case ast.Tuple(items):
                return tuple(value_of(item) for item in items)
            case ast.Dict(keys, items):
                return plain("", {value_of(key): value_of(item) for key, item in zip(keys, items, strict=True)})
            case ast.Call(ast.Name("float"), [ast.Constant(str(word))]):
                return float(word)
            case ast.Attribute(ast.Name("math" | "np" | "numpy"), "inf" | "nan" as word):
                return float(word)
            case ast.Name() if bare_words:
                word = ast.get_source_segment(text, node) or ""
                return float(word) if word.lower() in _NOT_FINITE else _WORDS.get(word.lower(), word)
        raise ValueError("no literal")

    with contextlib.suppress(SyntaxError, ValueError, TypeError):
        tree = ast.parse(text, mode="eval").body
        if "#" not in _TOKEN.findall(text):  # Python would drop the rest as a comment
            return value_of(tree)
    return UNKNOWN


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def parse_value(name: str, text: str, default: Any = UNKNOWN) -> Any:
    """What `-p name=text` means where the program has `default`. What is probably a slip is refused."""
    text = text.rstrip("\r\n")
    value, word = _read(text, bare_words=True), text.strip().lower()
    as_quoted = f'-p {name}="{text!r}"'
    if isinstance(default, str):
        literal = from_code(text)
        if _is_number(literal) and word != repr(literal) and not re.fullmatch(r"[-+]?[\d.]+e[-+]?\d{1,2}", word):
            raise ValueError(f"{name} is text by default: write {as_quoted} for text, or {literal} for the number")
        is_flag = isinstance(value, bool) and default.lower() not in ("true", "false")
        return value if literal is not UNKNOWN or is_flag else text
    if value is UNKNOWN:
        for number in (float, int):
            with contextlib.suppress(ValueError):
                value = number(text) if _is_number(default) else value  # such as 064
    if isinstance(default, bool) and word in _WORDS_FOR_FLAGS:
        return _WORDS_FOR_FLAGS[word]
    if isinstance(value, tuple) and isinstance(default, int | float) and not word.startswith("("):
        raise ValueError(f"{name} takes one value, and {text} is {len(value)}; `gpulab sweep` tries several")
    if value is not UNKNOWN and value != text.strip():
        return value
    if default is UNKNOWN or default is None:
        return text
    kind = "true or false" if isinstance(default, bool) else "a number" if _is_number(default) else "a literal"
    raise ValueError(f"{name} is {default!r} by default, and {text!r} is not {kind}; for text, write {as_quoted}")


def split_values(text: str) -> list[str]:
    """The values of `1e-3,1e-2`, `relu,gelu` or `[64,64],[128]`: commas in brackets or quotes part nothing."""
    pieces, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth = max(0, depth + (token in "([{") - (token in ")]}"))
        if token == "," and not depth:
            pieces.append("")
        else:
            pieces[-1] += token
    return [piece.strip() for piece in pieces if piece.strip()]


def split_setting(setting: str) -> tuple[str, str]:
    name, equals, text = setting.partition("=")
    if not equals or not name.strip().isidentifier():
        raise ValueError(f"a parameter is given as NAME=VALUE, got {setting!r}")
    return name.strip(), text
