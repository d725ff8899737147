"""Reads a block's text into a tree of the layers that it asks for. No layer is made yet, and no size is known."""

from __future__ import annotations

import ast
import inspect
import numbers
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from gpulab import nn
from gpulab.building import printed
from gpulab.building.layers import Apply
from gpulab.building.source import Source

_MOST_LAYERS = 4096
_NN = ("nn", "torch.nn", "gl.nn", "gpulab.nn")


@dataclass(frozen=True)
class Written:
    """A value that cannot be spelled from itself, such as a lambda, with the text that gave it."""

    value: Any
    text: str


@dataclass(eq=False)
class Spec:
    """`make(*args, **kwargs)`, less the input size. An argument that is a layer is a Spec too.

    Without `make` it stands for a module that exists already, which is its one argument.
    """

    make: Callable[..., Any] | None
    line: int
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)  # of a Sequential: its layers by name
    has_size: bool | None = None  # whether the line is spelled as those that give the input size are, if that shows

    def walk(self) -> Iterator[Spec]:
        yield self
        for value in [*self.args, *self.kwargs.values()]:
            if isinstance(value, Spec):
                yield from value.walk()


def parse(source: Source, variables: dict[str, Any]) -> Spec:
    """The block as a Sequential. Arguments are evaluated now, so later changes to the variables do not reach it."""
    if found := re.search(r"[\0\ud800-\udfff]", source.text):  # Python refuses these without naming a line
        raise source.error(source.text.count("\n", 0, found.start()) + 1, f"{found[0]!r} is not allowed")
    with source.blaming(len(source.text) - len(source.text.lstrip("\n")) + 1):
        try:
            statements = ast.parse(printed.as_python(source)).body
        except SyntaxError as error:
            raise source.error(error.lineno or 1, error.msg) from None
    if not statements:
        raise source.error(1, "there is no layer in it; write one a line, such as Linear(10)")
    reader, block = _Reader(source, variables), Spec(nn.Sequential, statements[0].lineno)
    for statement in statements:
        with source.blaming(statement.lineno):
            match statement:
                case ast.Expr(value):
                    for spec in reader.layers(value):
                        block.kwargs[str(len(block.kwargs))] = spec
                case ast.Assign([ast.Name(name) | ast.Attribute(ast.Name("self"), name)], value):
                    check_name(name, block.kwargs, nn.Sequential())
                    block.kwargs[name] = reader.layer(value)
                case ast.ClassDef(name) | ast.FunctionDef(name):
                    raise ValueError(f"a line holds one layer; define {name} in a cell of its own, and name it here")
                case _:
                    raise ValueError("a line holds one layer, such as Linear(10) or name = Linear(10)")
    return block


def check_name(name: str, taken: Mapping[str, Any], owner: nn.Module) -> None:
    if name in taken or hasattr(owner, name) or name.startswith("_"):
        raise ValueError(f"the name {name!r} is taken; choose another")


def is_layer_class(value: Any) -> bool:
    return inspect.isclass(value) and issubclass(value, nn.Module)


def spelled(value: Any) -> str:
    """An argument as a line would have it."""
    if isinstance(value, Written):
        return value.text
    if isinstance(value, Spec):
        return "..."
    if isinstance(value, numbers.Number):
        return str(value)
    if isinstance(value, (str, tuple, list, dict, type(None))):
        return repr(value)
    return getattr(value, "__name__", None) or getattr(value, "name", None) or f"<{type(value).__name__}>"


class _Reader:
    def __init__(self, source: Source, variables: dict[str, Any]) -> None:
        self.source, self.variables = source, variables
        self.count, self.is_printed = 0, printed.is_printed(source)

    def evaluate(self, node: ast.expr) -> Any:
        with self.source.blaming(node.lineno):
            return eval(compile(ast.Expression(node), self.source.file, "eval"), self.variables)

    def name_in_nn(self, node: ast.expr) -> str | None:
        """The layer's name if it is one of PyTorch's or of `nn`, where `nn.` and `torch.nn.` need no import."""
        match node:
            case ast.Attribute(holder, name) if ast.unparse(holder) in _NN:
                return name
            case ast.Name(name):
                own = self.variables.get(name)
                if _is_from_torch(own) and inspect.isclass(own):
                    return own.__name__
                is_users = is_layer_class(own) or isinstance(own, nn.Module)
                return name if name not in self.variables or (_in_nn(name) and not is_users) else None
            case ast.Attribute(ast.Name(holder), name):
                own = getattr(self.variables.get(holder), name, None)
                return name if _is_from_torch(own) and inspect.isclass(own) else None
        return None

    def look_up(self, node: ast.expr) -> Any:
        """A layer of `nn` by its name, unless the user has a layer of that name; else any expression's value."""
        if (name := self.name_in_nn(node)) is None:
            value = self.evaluate(node)
            if any(map(_is_from_torch, [value, *inspect.getmro(value if inspect.isclass(value) else type(value))])):
                raise TypeError(
                    f"{ast.unparse(node)} is PyTorch's. Make it of gpulab's: "
                    "from gpulab import nn; import gpulab.nn.functional as F"
                )
            return value
        if (layer := _in_nn(name)) is None:
            known = {name.lower(): name for name, value in (vars(nn) | self.variables).items() if is_layer_class(value)}
            close = [known[name] for name in get_close_matches(name.lower(), known, n=2)]
            advice = f"; did you mean {' or '.join(close)}?" if close else ""
            raise self.source.error(node.lineno, f"there is no layer called {name}{advice}")
        return layer

    def layers(self, node: ast.expr) -> list[Spec]:
        """The layers in a row that an expression stands for: a list gives its items, and `layer * n` repeats."""
        match node:
            case ast.List(items) | ast.Tuple(items):
                return [spec for item in items for spec in self.layers(item)]
            case ast.Starred(ast.List() | ast.Tuple() | ast.BinOp() as items):
                return self.layers(items)
            case ast.Starred() | ast.ListComp() | ast.GeneratorExp():
                raise self.source.error(node.lineno, "to repeat layers, write [Linear(64), ReLU()] * 3")
            case ast.BinOp(left, ast.Mult(), right):
                repeated, times = (left, right) if self.is_layer(left) else (right, left)
                count = self.evaluate(times)
                if not hasattr(count, "__index__") or not 0 <= count <= _MOST_LAYERS:
                    raise self.source.error(node.lineno, f"a layer repeats 0 to {_MOST_LAYERS} times, not {count!r}")
                return [spec for _ in range(count) for spec in self.layers(repeated)]
        self.count += 1
        if self.count > _MOST_LAYERS:
            raise self.source.error(node.lineno, f"a block holds at most {_MOST_LAYERS} layers")
        with self.source.blaming(node.lineno):
            return [self.call(node) if isinstance(node, ast.Call) else self.uncalled(node)]

    def layer(self, node: ast.expr) -> Spec:
        specs = self.layers(node)
        return specs[0] if len(specs) == 1 else _sequence(specs, node.lineno)

    def uncalled(self, node: ast.expr) -> Spec:
        value = self.look_up(node)
        if is_layer_class(value):
            return Spec(value, node.lineno)
        if isinstance(value, nn.Module):
            return Spec(None, node.lineno, [Written(value, ast.unparse(node))])
        if callable(value) and not inspect.isclass(value):
            return Spec(Apply, node.lineno, [self.argument(node)])
        raise TypeError(f"expected a layer or a function, got {_kind(value)}")

    def call(self, node: ast.Call) -> Spec:
        make = self.look_up(node.func)
        if isinstance(make, nn.Module):
            raise TypeError(f"{ast.unparse(node.func)} is a layer already; write it without brackets")
        if not (is_layer_class(make) or inspect.isroutine(make)):
            raise TypeError(f"expected a layer, got {_kind(make)}")
        if make in (nn.ModuleList, nn.ModuleDict):
            raise TypeError(f"a {make.__name__} has no forward; for layers in a row, write Sequential(...)")
        if make is nn.Sequential and len(node.args) == 1 and (named := _named_items(node.args[0])):
            sequence = Spec(nn.Sequential, node.lineno)
            for key, item in named:
                check_name(name := str(self.evaluate(key)), sequence.kwargs, nn.Sequential())
                sequence.kwargs[name] = self.layer(item)
            return sequence
        args: list[Any] = []
        if make is nn.Sequential or make is nn.Residual:
            if node.keywords:
                raise TypeError(f"{make.__name__} takes only layers, with no keywords")
            inner = [spec for item in node.args for spec in self.layers(item)]
            if make is nn.Sequential:
                return _sequence(inner, node.lineno)
            if not inner:
                raise TypeError("Residual needs a layer inside, such as Residual(Linear(64))")
            args = inner if len(inner) == 1 else [_sequence(inner, node.lineno)]
        else:
            for item in node.args:
                if isinstance(item, ast.Starred):
                    args += self.evaluate(item.value)
                else:
                    args.append(self.layer(item) if make is nn.Parallel else self.argument(item))
        kwargs: dict[str, Any] = {}
        for each in node.keywords:
            given = {each.arg: self.argument(each.value)} if each.arg else dict(self.evaluate(each.value))
            if twice := given.keys() & kwargs.keys():
                raise TypeError(f"{twice.pop()} is given twice")
            kwargs |= given
        if (self.name_in_nn(node.func) or "").startswith("Lazy"):
            return Spec(make, node.lineno, args, kwargs, has_size=False)
        return Spec(make, node.lineno, args, kwargs, self.is_printed or isinstance(node.func, ast.Attribute) or None)

    def argument(self, node: ast.expr) -> Any:
        if self.is_layer(node):
            return self.layer(node)
        value = self.evaluate(node)
        if isinstance(node, ast.Lambda) or isinstance(value, nn.Module):
            return Written(value, ast.unparse(node))
        return value.copy() if type(value) in (list, dict) else value

    def is_layer(self, node: ast.expr) -> bool:
        match node:
            case ast.List([first, *_]) | ast.Tuple([first, *_]):
                return self.is_layer(first)
            case ast.BinOp(left, ast.Mult(), right):
                return self.is_layer(left) or self.is_layer(right)
            case ast.Call(function) if _in_nn(self.name_in_nn(function) or ""):
                return True
            case ast.Call(ast.Name(name)):
                return is_layer_class(self.variables.get(name))
            case ast.Call(ast.Attribute(ast.Name() as holder, name)):
                return is_layer_class(getattr(self.evaluate(holder), name, None))
        return False


def _in_nn(name: str) -> type[nn.Module] | None:
    """PyTorch's lazy layers are the plain ones without their input size."""
    layer = getattr(nn, name.removeprefix("Lazy"), None)
    return layer if is_layer_class(layer) else None


def _is_from_torch(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] == "torch"


def _named_items(node: ast.expr) -> list[tuple[ast.expr, ast.expr]]:
    """The names and the layers in a dict or an OrderedDict, if the node is one."""
    match node:
        case ast.Dict(keys, values) if None not in keys:
            return [(key, value) for key, value in zip(keys, values, strict=True) if key]
        case ast.Call(ast.Name("OrderedDict" | "dict") | ast.Attribute(_, "OrderedDict"), args, keywords):
            match args:
                case [ast.List(pairs) | ast.Tuple(pairs)] if not keywords:
                    found = [each.elts for each in pairs if isinstance(each, ast.Tuple) and len(each.elts) == 2]
                    return [(key, value) for key, value in found] if len(found) == len(pairs) else []
                case [items] if not keywords:
                    return _named_items(items)
                case []:
                    return [(ast.copy_location(ast.Constant(each.arg), each), each.value) for each in keywords]
    return []


def _sequence(specs: list[Spec], line: int) -> Spec:
    return Spec(nn.Sequential, line, kwargs={str(i): spec for i, spec in enumerate(specs)})


def _kind(value: Any) -> str:
    kind = value if inspect.isclass(value) else type(value)
    return kind.__name__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__name__}"
