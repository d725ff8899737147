"""Changes in place. Each computes a new value and copies it over the old one; fusion makes that a single pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec

from gpulab.dtypes import category
from gpulab.graph import mode, needs_gradient, record
from gpulab.ops.creation import tensor
from gpulab.ops.elementwise.operators import clone
from gpulab.ops.mirrors import write_through
from gpulab.ops.shapes import region_finder
from gpulab.runtime.device import renew_captures
from gpulab.tensors.mapping import apply, copy, fill
from gpulab.tensors.tensor import Tensor

P = ParamSpec("P")


def _check_changeable(x: Tensor) -> None:
    if mode.recording and x.requires_grad and x.is_leaf:
        raise RuntimeError("cannot change in place a leaf that requires gradients; do it under gl.no_grad()")


def copy_(x: Tensor, other: Any, non_blocking: bool = False) -> Tensor:
    """Overwrites x with a tensor, an array or a number, broadcast to its shape."""
    _assign(x, other)
    if x.storage.mirror is not None or x.storage.mirrors:
        write_through(x, _assign)
    return x


def _assign(x: Tensor, other: Any) -> Tensor:
    base = x if x.base is None else x.base
    if tracked := needs_gradient(base, other):
        _check_changeable(base)
    if not isinstance(other, (Tensor, int, float)):
        other = tensor(other, x.dtype)
    if isinstance(other, Tensor) and len(other.shape) > len(x.shape) and set(other.shape[: other.ndim - x.ndim]) == {1}:
        other = other.reshape(other.shape[other.ndim - x.ndim :])
    apply("copy", other, dtype=x.dtype, out=x, name="assign")
    if not (tracked and x.dtype.is_floating_point):
        return x
    if base is x:
        return record("assign", x, (x, other), lambda g: (lambda: g.new_zeros(g.shape), g), differentiable=True)
    make_twin, find = region_finder(base, x)

    def take_apart(g: Tensor) -> Sequence[Tensor]:
        rest = copy(g, out=make_twin(g.dtype))
        written = copy(find(rest))
        fill(find(rest), 0)
        return record("assign_grad", (rest, written), (g,), put_together, differentiable=True)

    def put_together(rest: Any, written: Any) -> tuple[Tensor]:
        whole = make_twin((written if rest is None else rest).dtype)
        for part, target in ((rest, whole), (written, find(whole))):
            apply("copy", 0 if part is None else part, dtype=whole.dtype, out=target)
        return (record("assign", whole, (rest, written), take_apart, differentiable=True),)

    record("assign", base, (base, other), take_apart, differentiable=True)
    return x


def fill_(x: Tensor, value: float | Tensor) -> Tensor:
    """Sets every element."""
    return copy_(x, value)


def zero_(x: Tensor) -> Tensor:
    """Sets every element to zero."""
    return copy_(x, 0)


def in_place(op: Callable[Concatenate[Tensor, P], Tensor]) -> Callable[Concatenate[Tensor, P], Tensor]:
    """The form of an op that writes its result over its first argument."""

    def change(x: Tensor, /, *arguments: Any, **options: Any) -> Tensor:
        old = x
        if needs_gradient(x, *arguments, *options.values()):
            old = clone(x)  # backward may need the old value. If it does not, nothing holds this and fusion drops it
            arguments = tuple([old if argument is x else argument for argument in arguments])
            options = {key: old if value is x else value for key, value in options.items()}
        new = op(old, *arguments, **options)
        if new.dtype is not x.dtype and category(new.dtype) > category(x.dtype):
            raise TypeError(f"{op.__name__}_: a {new.dtype} result cannot be stored in a {x.dtype} tensor")
        return copy_(x, new)

    return _as_in_place(change, op)


def view_in_place(op: Callable[Concatenate[Tensor, P], Tensor]) -> Callable[Concatenate[Tensor, P], Tensor]:
    """The form of a view, such as `unsqueeze`, that changes the shape of the tensor itself."""

    def change(x: Tensor, /, *arguments: Any, **options: Any) -> Tensor:
        _check_changeable(x)
        view = op(x, *arguments, **options)
        if x.storage.buffer.address is not None:  # so it may outlive the step
            x.storage.device.stream.cannot_replay(f"it changes a tensor's shape with {op.__name__}_; use {op.__name__}")
        x.shape, x.strides = view.shape, view.strides
        if view.node is not None:
            x.node, x.output = view.node, view.output
        return x

    return _as_in_place(change, op)


def _as_in_place(change: Callable[..., Tensor], op: Callable[..., Tensor]) -> Any:
    functools.update_wrapper(change, op)
    change.__name__, change.__doc__ = f"{op.__name__}_", f"`{op.__name__}`, in place."
    return change


def set_data(x: Tensor, value: Tensor) -> None:
    """Points x at the memory of another tensor."""
    if (value.storage, value.shape, value.strides, value.offset) != (x.storage, x.shape, x.strides, x.offset):
        x.storage, x.dtype, x.shape, x.strides, x.offset = (getattr(value, name) for name in Tensor.__slots__[:5])
        x.storage.device.stream.cannot_replay("it assigns a tensor's .data; copy_ into it instead")
        renew_captures()
