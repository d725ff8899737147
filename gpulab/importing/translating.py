"""Turns an exported graph into a Program. An op that the table lacks goes through PyTorch's decompositions."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.printers import PythonPrinter

from gpulab import dtypes
from gpulab.importing import objects
from gpulab.importing.aten import OPS
from gpulab.importing.decomposing import Decomposer, Unsupported
from gpulab.importing.exporting import MARK, Export, Mark
from gpulab.importing.program import (
    Bundle,
    Call,
    FromTorchError,
    Literal,
    Node,
    Place,
    Program,
    Routine,
    Size,
    Step,
    Value,
    events,
    map_values,
    reads_of,
    values_in,
    where,
)
from gpulab.importing.spellings import canonical
from gpulab.importing.survey import Original
from gpulab.tensors.transfer import as_array

_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_WIDENED = {"float64": dtypes.float32, "int8": dtypes.int32, "int16": dtypes.int32}
_KEYWORDS = {"alpha", "dtype"}  # which some overloads take by position
_IGNORED = {"layout", "device", "pin_memory", "memory_format", "non_blocking", "generator", "implicit", "sparse_grad"}
_CHECKS = "_assert", "sym_", "_functional_assert", "_record_function", "_linalg_check"
_NEW_SHAPE_IN_PLACE = {"squeeze_", "unsqueeze_", "transpose_", "t_", "detach_"}


@dataclass
class _Scope:
    """A call, or a `backward`, whose end has not come yet."""

    mark: Mark | None
    body: list[Node] = field(default_factory=list)
    made: set[Value] = field(default_factory=set)
    arguments: tuple[Any, ...] = ()
    parameters: tuple[Any, ...] = ()
    modes: tuple[Place, bool, bool] = (None, True, True)
    unsupported: list[str] = field(default_factory=list)


class Translator:
    def __init__(self, export: Export) -> None:
        self.export, self.places = export, list(export.places)
        self.scopes = [_Scope(None)]
        self.renamed: dict[Value, Value] = {}  # a layer's results have other names outside it
        self.place: Place = None
        self.grad = self.autocast = True
        self.fake_mode = export.fake_mode
        self.known = set(export.symbols)
        self.memories: dict[Any, int] = {}

    def program(self) -> Program:
        exported = self.export.exported
        nodes = [node for node in exported.graph.nodes if node.op == "placeholder"]
        fakes = [node.meta["val"] for node in nodes]
        values, given = [], []
        for spec, fake in zip(exported.graph_signature.input_specs, fakes, strict=True):
            if spec.target is None:
                given.append(self.value(fake))
                values.append(given[-1])
            else:
                values.append(self.literal(exported.constants[spec.target]))
        self._graph(exported.graph_module, values)
        if found := list(dict.fromkeys(self.scopes[0].unsupported)):
            raise FromTorchError("the model uses ops that gpulab lacks:\n" + _listed(found))
        first, borrowed = self.export.state_size, self.export.mirror.borrowed
        lent = {value: (number, name) for value, (number, name, _) in zip(given[first:], borrowed, strict=False)}
        inputs, symbols = given[first + len(borrowed) :], self.export.symbols
        conditions = self._conditions() if symbols else []
        return Program(inputs, given[:first], lent, self.scopes[0].body, self.outputs, symbols, conditions)

    def _conditions(self) -> list[Size]:
        """All that the model's Python and PyTorch's shape rules took for granted of the inputs' sizes."""
        shapes = self.fake_mode.shape_env
        asserted = [each.expr for group in shapes.deferred_runtime_asserts.values() for each in group]
        facts = [guard.expr for guard in shapes.guards] + asserted
        texts = [_text(fact) for fact in facts if not any(map(shapes.is_unbacked_symint, fact.free_symbols))]
        for symbol, bounds in shapes.var_to_range.items():
            if str(symbol) in self.export.symbols:
                texts += [f"{bounds.lower} <= {symbol}"] + [f"{symbol} <= {bounds.upper}"] * bounds.upper.is_Integer
        return [Size(text) for text in dict.fromkeys(texts)]

    def plain(self, item: Any) -> Any:
        """An argument that is no tensor, in our terms."""
        if isinstance(item, _SYMBOLIC):
            expression = item.node.expr
            size = Size(
                _text(expression), any(str(each) not in self.export.symbols for each in expression.free_symbols)
            )
            return size if expression.free_symbols else size.of({})
        if isinstance(item, torch.dtype):
            name = str(item).removeprefix("torch.")
            if name not in dtypes.BY_NAME and name not in _WIDENED:
                raise Unsupported(f"{name} tensors")
            return dtypes.BY_NAME.get(name) or _WIDENED[name]
        if isinstance(item, complex):
            raise Unsupported("complex numbers")
        return [self.plain(each) for each in item] if isinstance(item, (list, tuple)) else item

    def value(self, fake: Any) -> Any:
        if isinstance(fake, (list, tuple)):
            return tuple(map(self.value, fake))
        if not isinstance(fake, torch.Tensor):
            return None
        memory = self.memories.setdefault(StorageWeakRef(fake.untyped_storage()), len(self.memories))
        return Value(tuple(self.plain(fake.shape)), self.plain(fake.dtype), memory)

    def literal(self, x: Any) -> Value:
        with _disable_current_modes():
            array, dtype = as_array(x)
        return self.add("literal", (Literal(array.copy(), dtype),), Value(array.shape, dtype))

    def _graph(self, module: Any, inputs: list[Any]) -> Any:
        found: dict[Any, Any] = {}
        given = iter(inputs)

        def look_up(node: Any) -> Any:
            if (value := found.get(node)) is None:
                return self.plain(node.meta.get("val"))
            while isinstance(value, Value) and value in self.renamed:
                value = self.renamed[value]
            return value

        for node in module.graph.nodes:
            if str(index := node.meta.get("stack_trace")).isdigit():
                self.place = self.places[int(index)]
            if node.op == "placeholder":
                found[node] = next(given)
            elif node.op == "get_attr":
                found[node] = operator.attrgetter(node.target)(module)
            elif node.op == "output" or self._matters(node):
                args, kwargs = _plain_containers(torch.fx.node.map_arg((node.args, node.kwargs), look_up))
                if node.op == "output":
                    return args[0]
                found[node] = self._node(node, args, kwargs)
        return None

    def _matters(self, node: Any) -> bool:
        """Arithmetic on sizes does not: each use has the whole expression."""
        if isinstance(node.target, torch._ops.OpOverload):
            return not node.target.__name__.startswith(_CHECKS)
        return node.target is operator.getitem or isinstance(node.target, torch._ops.HigherOrderOperator)

    def _node(self, node: Any, args: Any, kwargs: Any) -> Any:
        name = node.target.__name__
        if node.target is operator.getitem:
            return args[0][args[1]] if isinstance(args[0], (tuple, list)) else None
        if node.target is MARK:
            return self._mark(self.export.marks[args[0]], args[1])
        if name in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):
            outer, first = (self.grad, self.autocast), 1 if "grad" in name else 4
            self.grad, self.autocast = (args[0], outer[1]) if "grad" in name else (outer[0], args[2])
            results = self._graph(args[first], args[first + 1 :])
            self.grad, self.autocast = outer
            return results
        body, fake = self.scopes[-1].body, node.meta.get("val")
        length = len(body)
        try:
            if not isinstance(node.target, torch._ops.OpOverload):
                raise Unsupported(f"torch.{name}")
            fakes = _plain_containers(torch.fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta["val"]))
            return self.op(node.target, fakes, (args, kwargs), fake)
        except Unsupported as error:
            del body[length:]
            own = name.partition(".")[0]
            reason = str(error) if str(error).endswith(own) else f"{own}, which needs {error}"
            self.scopes[-1].unsupported.append(f"{reason}\n{where(self._path(), self.place)}")
            return pytree.tree_map_only(torch.Tensor, lambda x: Value(tuple(self.plain(x.shape)), dtypes.float32), fake)

    def _path(self) -> str:
        marks = [scope.mark for scope in self.scopes if scope.mark and scope.mark.kind == "enter"]
        return self.export.paths[marks[-1].subject] if marks else ""

    def add(self, op: str, args: tuple[Any, ...], result: Any, **more: Any) -> Any:
        binds = []
        for which, value in enumerate(values_in(result)):
            for axis, size in enumerate(value.shape):
                if isinstance(size, Size) and size.text.isidentifier() and size.text not in self.known:
                    self.known.add(size.text)
                    binds.append((size.text, which, axis))
        modes: Any = {"place": self.place, "grad": self.grad, "autocast": self.autocast, "binds": tuple(binds)}
        self.scopes[-1].body.append(Step(op, args, result, **(modes | more)))
        self.scopes[-1].made.update(values_in(result))
        return result

    def op(self, op: Any, fakes: Any, given: Any, fake: Any) -> Any:
        """Adds the steps of one ATen op. `fakes` and `given` are its args and kwargs: PyTorch's, and with Values."""
        name, _, overload = op.__name__.partition(".")
        if op.namespace != "aten" and (name := f"{op.namespace}::{name}") not in OPS:
            raise Unsupported(name)
        if name == "_grouped_mm" and [x.ndim for x in fakes[0][:2]] != [2, 3]:
            raise Unsupported(f"this form of {name}")
        if name in ("item", "_local_scalar_dense"):
            if isinstance(number := self.plain(fake), Size) and number.text.isidentifier():
                self.known.add(number.text)
                self.add("item", given[0], None, binds=((number.text, 0, 0),))
            return None
        if name in _NEW_SHAPE_IN_PLACE:
            name = name[:-1]
        elif op._schema.is_mutable:
            return self._in_place(op, name, fakes, given)
        args, kwargs = self._normalised(op, *given)
        result = self.value(fake)
        name, args, kwargs = canonical(name, overload, args, kwargs, result)
        if name == "as_strided":
            args = (*args, _memory_order(fakes[0][0]))
        if name not in OPS:
            return Decomposer(self, fakes, given).run(op)
        is_random = torch.Tag.nondeterministic_seeded in op.tags and name != "alias"
        return self.add(name, args, result, kwargs=kwargs, is_random=is_random)

    def _in_place(self, op: Any, name: str, fakes: Any, given: Any) -> Value:
        """As the plain op and then `overwrite`, so that either can be dropped where nothing needs the old memory."""
        (args, kwargs), written = given, [each for each in op._schema.arguments if each.is_write]
        out = written[0].name if written[0].kwarg_only else None
        base = name if out else f"__{name[3:]}" if name.startswith("__i") else name[:-1]
        packet = getattr(torch.ops.aten, {"normal": "normal_functional"}.get(base, base), None)
        names = [argument.name for argument in op._schema.arguments[1:] if argument.name != out]
        twins = [getattr(packet, each) for each in packet.overloads()] if packet is not None else []
        types = [str(argument.type) for argument in op._schema.arguments if argument.name != out]
        twins.sort(key=lambda each: [str(argument.type) for argument in each._schema.arguments] != types)
        plain = next((each for each in twins if [a.name for a in each._schema.arguments[1:]] == names), None)
        target = kwargs[out] if out else args[0]
        if plain is None or plain is op or len(written) > 1 or not isinstance(target, Value):
            raise Unsupported(f"the out= form of {name}" if out else name)
        fakes, kwargs = (fakes[0], _without(out, fakes[1])), _without(out, kwargs)
        with self.fake_mode:
            made = plain(*fakes[0], **fakes[1])
        if out and tuple(self.plain(made.shape)) != target.shape:
            raise Unsupported(f"an out= of the result's shape for {name}")
        old = self.add("snapshot", (target,), Value(target.shape, target.dtype))
        args, kwargs = pytree.tree_map_only(Value, lambda x: old if x is target else x, (args, kwargs))
        return self.add("overwrite", (target, self.op(plain, fakes, (args, kwargs), made)), replace(target))

    def _normalised(self, op: Any, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Every positional argument, and those keywords that are not at their defaults."""
        positional, keywords = [], {}
        for index, argument in enumerate(op._schema.arguments):
            value = args[index] if index < len(args) else kwargs.get(argument.name, argument.default_value)
            if argument.name in _IGNORED:
                continue
            if not (argument.kwarg_only or argument.name in _KEYWORDS):
                positional.append(self.plain(value))
            elif value != argument.default_value:
                keywords[argument.name] = self.plain(value)
        return tuple(positional), keywords

    def _leaves(self, mark: Mark, tensors: list[Any]) -> tuple[Any, ...]:
        given = iter(tensors)

        def leaf_of(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return next(given)
            if isinstance(leaf, _SYMBOLIC):
                return self.plain(leaf)
            is_withheld = mark.kind != "end" and (objects.is_carrier(leaf) or isinstance(leaf, torch.nn.Module))
            return objects.Withheld(type(leaf).__name__) if is_withheld else leaf

        return tuple(map(leaf_of, mark.leaves))

    def _mark(self, mark: Mark, tensors: list[Any]) -> None:
        leaves, scope = self._leaves(mark, tensors), self.scopes[-1]
        if mark.kind == "enter":
            aliases: list[Any] = [scope.body.pop() for _ in set(tensors)]
            outer = {alias.result: alias.args[0] for alias in aliases}
            modes = self.place, self.grad, self.autocast
            self.scopes.append(_Scope(mark, [], set(outer), map_values(outer.get, leaves), leaves, modes))
        elif mark.kind == "exit":
            self._close_call(mark, leaves)
        elif mark.kind == "function":
            self.scopes.append(_Scope(mark, arguments=leaves))
        elif mark.kind == "gradients":
            scope.body.clear()
            scope.parameters = leaves
        elif mark.kind == "backward":
            self._close_function(mark, leaves)
        else:
            self.outputs = Bundle(mark.structure, leaves)

    def _close_call(self, mark: Mark, returned: tuple[Any, ...]) -> None:
        scope, source = self.scopes.pop(), self.export.mirror.described[mark.subject].source
        assert scope.mark is not None
        outside = {value: replace(value) for value in values_in(returned)}
        self.renamed |= {value: new for value, new in outside.items() if value in scope.made}
        arguments = Bundle(scope.mark.structure, scope.arguments)
        results = Bundle(mark.structure, map_values(outside.get, returned))
        call = Call(mark.subject, arguments, scope.parameters, scope.body, returned, results, *scope.modes)
        call.twin = _twin(call) if isinstance(source, (Original, tuple)) and not scope.unsupported else None
        if isinstance(source, Original):
            self.scopes[-1].unsupported += scope.unsupported
        else:
            call.parameters, call.body, call.returned = (), None, ()
        self.scopes[-1].body.append(call)
        self.scopes[-1].made.update(outside.values())

    def _close_function(self, mark: Mark, returned: tuple[Any, ...]) -> None:
        trouble = mark.subject
        while (scope := self.scopes.pop()).mark is not None and scope.mark.kind != "function":
            pass  # layers that a failed `backward` had entered
        assert scope.mark is not None
        count, name = scope.mark.structure, scope.mark.subject
        inputs, results = scope.arguments[:count], values_in(scope.arguments[count:])
        if scope.unsupported or any(isinstance(node, Call) for node in scope.body):
            trouble = trouble or " ".join(" ".join(scope.unsupported or ["it calls a layer"]).split())
        body, gradients = [] if trouble else scope.body, values_in(scope.parameters)
        returned = () if trouble else returned
        own = {*gradients, *(value for _, _, made in events(body) for value in made)}
        read = [*(value for _, reads, _ in events(body) for value in reads), *values_in(returned)]
        saved = [value for value in dict.fromkeys(read) if value not in own]
        routine = Routine(name, (*gradients, *saved), body, returned, trouble)
        recorded = tuple(replace(value) for value in results)
        self.add("own_gradient", (routine, list(inputs), results, saved), recorded)
        self.renamed |= dict(zip(results, recorded, strict=True))


def _memory_order(x: Any) -> list[int]:
    order = sorted(range(x.ndim), key=lambda axis: -int(x.stride(axis)))
    with x.fake_mode:
        if x.storage_offset() or not x.permute(order).is_contiguous():
            raise Unsupported("a tensor without gaps for as_strided")
    return order


def _without(name: str | None, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in kwargs.items() if key != name}


def _twin(call: Call) -> Step | None:
    """The one op of a layer without weights, on the caller's values."""
    if call.body is None or len(call.body) > 1 or len(call.results.leaves) != 1:
        return None
    step = call.body[0] if call.body else Step("alias", call.parameters[:1], call.parameters and call.parameters[0])
    outer = dict(zip(values_in(call.parameters), values_in(call.arguments.leaves), strict=True))
    if not isinstance(step, Step) or not isinstance(step.result, Value) or step.result is not call.returned[0]:
        return None
    if not step.grad or step.binds or values_in(list(step.kwargs.values())) or set(reads_of(step)) - set(outer):
        return None
    modes: Any = {"place": call.place, "grad": call.grad, "autocast": call.autocast}
    return replace(step, args=map_values(outer.get, step.args), result=call.results.leaves[0], **modes)


def _text(expression: Any) -> str:
    return str(PythonPrinter().doprint(expression))


def _plain_containers(item: Any) -> Any:
    """FX has lists and dicts of its own."""
    if isinstance(item, dict):
        return {key: _plain_containers(each) for key, each in item.items()}
    kind = list if isinstance(item, list) else tuple if isinstance(item, tuple) else None
    return kind(map(_plain_containers, item)) if kind else item


def _listed(found: list[str]) -> str:
    """Each op once, with its first few places."""
    places: dict[str, list[str]] = {}
    for each in found:
        op, _, place = each.partition("\n")
        places.setdefault(op, []).append(place)
    lines = []
    for op, its in places.items():
        lines += [f"  {op}", *(f"    {place}" for place in its[:3])]
        lines += [f"    and in {len(its) - 3} more"] * (len(its) > 3)
    return "\n".join(lines)
