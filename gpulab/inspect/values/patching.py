"""`gl.patch`: replaces an op's result in later passes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from gpulab.dtypes import category
from gpulab.errors import type_name
from gpulab.inspect.values.keeping import Op
from gpulab.inspect.values.observing import Call, Watcher
from gpulab.ops.creation import as_tensor, is_foreign_array
from gpulab.ops.mirrors import can_mirror, mirrored
from gpulab.tensors.mapping import copy
from gpulab.tensors.tensor import Shape, Tensor, allocate, dense_strides


class Patch(Watcher):
    """`calls` is how often it has replaced the value since its block began."""

    is_patch = True

    def __init__(self, op: Op, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        if not isinstance(op, Op):
            raise TypeError(f"patch: expected one of the ops that gl.values() saw, not a {type_name(op)}")
        if not callable(function):
            raise TypeError(f"patch: expected a function of the value, not a {type_name(function)}; try lambda _: x")
        self.op, self.function, self.calls = op, function, 0

    def __enter__(self) -> Self:
        super().__enter__()
        self.calls = 0
        self._outside.clear()
        self.begin_pass()
        return self

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        if not (self.calls or any(error)):
            rule = "An op belongs to the model, or else the line, in which gl.values() saw it"
            raise RuntimeError(f"patch: {self.op.label} at {self.op.place} did not run in this block. {rule}")

    def wants_weights(self, call: Call, shape: Shape) -> bool:
        return call.site == self.op.site

    def see(self, call: Call, results: list[Tensor]) -> list[Tensor]:
        op = self.op
        if call.site != op.site:
            return results
        count = self.number(call.site)
        if op.site.module is None:  # no layer marks the passes, so one is as long as the block that saw the op
            count %= op.calls_outside[op.site]
        if count != op.count or op.output >= len(results):
            return results
        self.calls += 1
        x = results[op.output]
        new = _in_place_of(x, self._checked(self.function(x.clone()), x), call)
        return [*results[: op.output], new, *results[op.output + 1 :]]

    def _checked(self, new: Any, old: Tensor) -> Tensor:
        whose = f"patch: the function for {self.op.label}"
        if not (isinstance(new, Tensor) or is_foreign_array(new)):
            raise TypeError(f"{whose} must return a tensor, not {'None' if new is None else f'a {type_name(new)}'}")
        given = as_tensor(new)
        if given.shape != old.shape:
            raise ValueError(f"{whose} was given shape {old.shape}, but returned {given.shape}")
        if category(given.dtype) > category(old.dtype):
            raise TypeError(f"{whose} was given {old.dtype.name}, but returned {given.dtype.name}")
        return given


def _in_place_of(x: Tensor, new: Tensor, call: Call) -> Tensor:
    """Never the function's own tensor, which later ops might change in place."""
    if call.has_changed(x):
        _save_apart(x)
        return x.copy_(new)
    if any(x.storage is given.storage for given in call.inputs) and can_mirror(x):  # a view may yet be written to
        return mirrored(x, new.to(x.dtype))[...]
    return allocate(x.shape, x.dtype, dense_strides(x.shape, x.strides)).copy_(new)


def _save_apart(x: Tensor) -> None:
    """An op that wrote x in place may have saved it for backward, and must not find it overwritten."""
    if (node := x.node) is not None:
        for i, (position, version, source) in enumerate(node.sources):
            if node.saved[position].storage is x.storage and version == x.storage.version:
                node.saved[position] = apart = copy(node.saved[position])
                node.sources[i] = position, apart.storage.version, source


def patch(op: Op, function: Callable[[Tensor], Any]) -> Patch:
    """Inside it, each pass goes on with `function(value)` in place of the result of `op`, one of `gl.values().ops`.

        with gl.patch(op, lambda weights: weights.index_fill(1, gl.tensor([3]), 0)):
            without_head_3 = model(x)

    The function gets a copy, which it may change, and returns a tensor of that shape. Gradients flow through it.
    """
    return Patch(op, function)
