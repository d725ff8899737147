"""Runs a plan: each step as one of our ops, and each call through the layer itself, so that its hooks run."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable
from typing import Any

from gpulab.capturing import trees
from gpulab.capturing.guards import same
from gpulab.dtypes import category
from gpulab.errors import type_name
from gpulab.graph import mode, record
from gpulab.importing import objects
from gpulab.importing.aten import OPS
from gpulab.importing.constants import Constants, Memo, outside_the_step
from gpulab.importing.planning import Plan
from gpulab.importing.program import (
    Call,
    FromTorchError,
    Node,
    Routine,
    Size,
    Step,
    TheirLayer,
    Value,
    shape_of,
    where,
)
from gpulab.importing.shortcuts import Angles, Mask
from gpulab.importing.survey import Survey
from gpulab.ops.creation import zeros
from gpulab.runtime.origin import scope
from gpulab.tensors.tensor import Tensor


class _Waiting(threading.local):
    """The call that a run has begun, and that its layer's `forward` has not taken up yet."""

    call: tuple[Run, Call] | None = None


_waiting = _Waiting()


def expected_call(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    """What computes this layer, if its caller's program is running and was made for arguments like these."""
    if _waiting.call is None:
        return None
    run, call = _waiting.call
    if run.layers[call.layer] is not layer or call.body is None:
        return None
    _waiting.call = None
    return functools.partial(run.inside, call) if run.takes(call, args, kwargs) else None


class Interpreter:
    """Computes steps from the values that it has."""

    def __init__(self, values: dict[Value, Any], symbols: dict[str, Any]) -> None:
        self.values, self.symbols = values, symbols

    def resolve(self, item: Any) -> Any:
        kind = type(item)
        if kind is Value:
            try:
                return self.values[item]
            except KeyError:
                raise FromTorchError(
                    f"{where(scope.layer, scope.place)}: the model needs a tensor that a replaced layer no longer gives"
                ) from None
        if kind is list or kind is tuple:
            return kind([self.resolve(each) for each in item])
        return item.of(self.symbols) if kind is Size else item

    def compute(self, step: Step) -> Any:
        args = [self.resolve(item) for item in step.args]
        if step.op == "own_gradient":
            return _with_own_gradient(dict(self.symbols), *args)
        return OPS[step.op](*args, **{name: self.resolve(item) for name, item in step.kwargs.items()})

    def store(self, step: Step, result: Any) -> None:
        if type(step.result) is tuple:
            self.values.update(zip(step.result, result, strict=False))
        elif step.result is not None:
            self.values[step.result] = result
        for symbol, which, axis in step.binds:
            made = result[which] if type(step.result) is tuple else result
            self.symbols[symbol] = made.shape[axis] if isinstance(made, Tensor) else made


def _with_own_gradient(
    symbols: dict[str, Any], routine: Routine, inputs: list[Any], results: list[Tensor], saved: list[Tensor]
) -> tuple[Tensor, ...]:
    layouts = [(x.shape, x.dtype) for x in results]

    def backward(*given: Tensor | None) -> list[Any]:
        if routine.trouble:
            raise FromTorchError(f"backward: {routine.name}.backward could not be imported: {routine.trouble}")
        filled = [zeros(layouts[i][0], dtype=layouts[i][1]) if g is None else g for i, g in enumerate(given)]
        interpreter = Interpreter(dict(zip(routine.parameters, filled, strict=True)), symbols)
        for step in routine.body:
            assert isinstance(step, Step)
            interpreter.store(step, interpreter.compute(step))
        return [*interpreter.resolve(routine.returned), *[None] * (count - len(routine.returned))]

    count = len(inputs)
    return record(routine.name, tuple(x.detach() for x in results), inputs, backward, saved)


class Run(Interpreter):
    """One call of an imported layer, with all the layers inside it."""

    def __init__(
        self, plan: Plan, survey: Survey, inputs: list[Tensor], symbols: dict[str, Any], constants: Constants
    ) -> None:
        program = plan.program
        super().__init__(dict(zip(program.inputs + program.state, inputs + survey.tensors, strict=True)), symbols)
        self.plan, self.layers, self.paths = plan, survey.layers, survey.paths
        self.memos = constants.memos([survey.tensors[number] for number in plan.buffers])
        for value, (number, name) in program.borrowed.items():
            self.values[value] = operator.attrgetter(name)(self.layers[number])

    def finish(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outputs, memos = self.plan.program.outputs, list(self.memos.values())
        self._body(self.plan.program.body)
        for memo in memos:
            memo.guard()
        # The caller may change what it gets, so it gets copies of constants.
        leaves = self._leaves(outputs.leaves)
        leaves = [x.clone() if isinstance(x, Tensor) and any(each.holds(x) for each in memos) else x for x in leaves]
        result, changed, assigned = objects.rebuild(outputs.structure, leaves)
        if changed is not None:
            objects.update((*args, *kwargs.values()), (*changed[0], *changed[1].values()))
        for (number, name), value in assigned.items():
            setattr(self.layers[number], name, value)
        return result

    def _leaves(self, leaves: tuple[Any, ...]) -> list[Any]:
        """What a replaced layer would have left behind, such as its entries in a cache, is None."""
        found = [self.values.get(leaf) if type(leaf) is Value else self.resolve(leaf) for leaf in leaves]
        return [self.layers[leaf.number] if type(leaf) is TheirLayer else leaf for leaf in found]

    def _body(self, body: list[Node]) -> None:
        place, recording, autocast = scope.place, mode.recording, mode.autocast
        try:
            for node in body:
                scope.place = node.place or place
                mode.recording, mode.autocast = recording and node.grad, autocast if node.autocast else None
                if isinstance(node, Call):
                    self._call(node)
                elif (memo := self.memos.get(self.plan.levels.get(node, 0))) is None:
                    self.store(node, self.compute(node))
                else:
                    if node not in memo.results:
                        self._fold(node, memo)
                    if (result := memo.results[node]) is not None:
                        self.store(node, result)
                for value in self.plan.last_uses.get(node, ()):
                    self.values.pop(value, None)
        except BaseException:
            for memo in self.memos.values():  # it may hold the first half of a constant
                memo.results.clear()
            raise
        finally:
            scope.place, mode.recording, mode.autocast = place, recording, autocast

    def _fold(self, step: Step, memo: Memo) -> None:
        with outside_the_step():
            result = self.compute(step)
            if isinstance(result, (Mask, Angles)):
                result = result.simplified()
        self.store(step, result)
        if step in self.plan.passing:
            memo.keep(step, None, [])
        else:
            memo.keep(
                step, result, [x for x in (result if isinstance(result, tuple) else [result]) if isinstance(x, Tensor)]
            )

    def _call(self, call: Call) -> None:
        args, kwargs = trees.rebuild(call.arguments.structure, iter(self._leaves(call.arguments.leaves)))
        outer, _waiting.call = _waiting.call, (self, call)
        try:
            result = self.layers[call.layer](*args, **kwargs)
        finally:
            _waiting.call = outer
        planned = call.results.leaves
        leaves: list[Any] = []
        trees.flatten(result, leaves)
        if len(leaves) != len(planned):
            raise self._misfit(call, f"{_count(leaves)} in a {type_name(result)}", _count(planned))
        for value, leaf in zip(planned, leaves, strict=True):
            if type(value) is Value and leaf is not None:
                if not self._fits(value, leaf):
                    if value in self.plan.computed_on:
                        raise self._misfit(call, _describe(leaf), f"{shape_of(value, self.symbols)} {value.dtype.name}")
                    self.memos = {}
                self.values[value] = leaf

    def _fits(self, value: Value, x: Any) -> bool:
        if not isinstance(x, Tensor) or category(x.dtype) != category(value.dtype) or x.ndim != len(value.shape):
            return False
        if x.shape == value.shape:
            return True
        for size, found in zip(value.shape, x.shape, strict=True):
            if isinstance(size, Size) and size.text.isidentifier():  # a stock layer may be the first to know it
                self.symbols.setdefault(size.text, found)
        return x.shape == shape_of(value, self.symbols)

    def _misfit(self, call: Call, given: str, wanted: str) -> FromTorchError:
        return FromTorchError(
            f"{where(self.paths[call.layer], call.place)}: the layer or its hook gave {given}, but the PyTorch code "
            f"that goes on from there was read with {wanted}. Make a change of shape in PyTorch, and import again"
        )

    def takes(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Binds a call's parameters, if these arguments fit them."""
        leaves: list[Any] = []
        if trees.flatten((args, kwargs), leaves) != call.arguments.structure:
            return False
        bound: dict[Value, Any] = {}
        for parameter, argument, leaf in zip(call.parameters, call.arguments.leaves, leaves, strict=True):
            if type(parameter) is not Value:
                if not same(self.resolve(parameter), leaf):
                    return False
            elif leaf is None and argument not in self.values:
                continue
            elif not self._fits(parameter, leaf) or bound.setdefault(parameter, leaf) is not leaf:
                return False
        self.values |= bound
        return True

    def inside(self, call: Call) -> Any:
        assert call.body is not None
        self._body(call.body)
        return trees.rebuild(call.results.structure, iter(self._leaves(call.returned)))


def _count(leaves: Any) -> str:
    return "one result" if len(leaves) == 1 else f"{len(leaves)} results"


def _describe(x: Any) -> str:
    return f"{x.shape} {x.dtype.name}" if isinstance(x, Tensor) else f"a {type_name(x)}"
