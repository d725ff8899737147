"""Changes in place. Each computes a new value and copies it over the old one; fusion makes that a single pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec

from gpulab.dtypes import category
from gpulab.graph import mode, needs_gradient, record
from gpulab.ops.creation import tensor
from gpulab.ops.elementwise.operators import clone
from gpulab.ops.shapes import region_finder
from gpulab.runtime.device import renew_captures
from gpulab.tensors.mapping import apply, copy, fill
from gpulab.tensors.tensor import Tensor

P = ParamSpec("P")


def copy_(x: Tensor, source: Any) -> Tensor:
    """Overwrites x with a tensor, an array or a number, broadcast to its shape."""
    base = x if x.base is None else x.base
    if mode.recording and base.requires_grad and base.is_leaf:
        raise RuntimeError("cannot change in place a leaf that requires gradients; do it under gl.no_grad()")
    if not isinstance(source, (Tensor, int, float)):
        source = tensor(source, x.dtype)
    if isinstance(source, Tensor) and source.ndim > x.ndim and set(source.shape[: source.ndim - x.ndim]) == {1}:
        source = source.reshape(source.shape[source.ndim - x.ndim :])
    apply("copy", source, dtype=x.dtype, out=x, name="assign")
    if not (needs_gradient(base, source) and x.dtype.is_floating_point):
        return x
    if base is x:
        return record("assign", x, (x, source), lambda g: (lambda: g.new_zeros(g.shape), g), differentiable=True)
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

    record("assign", base, (base, source), take_apart, differentiable=True)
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
        # Backward may need the old value. If it does not, nothing holds the clone and fusion drops it.
        old = clone(x) if needs_gradient(x, *arguments) else x
        others: Any = [old if argument is x else argument for argument in arguments]
        new = op(old, *others, **options)
        if category(new.dtype) > category(x.dtype):
            raise TypeError(f"{op.__name__}_: a {new.dtype} result cannot be stored in a {x.dtype} tensor")
        return copy_(x, new)

    change.__doc__ = f"`{op.__name__}`, in place."
    return change


def set_data(x: Tensor, value: Tensor) -> None:
    """Points x at the memory of another tensor."""
    if (value.storage, value.shape, value.strides, value.offset) != (x.storage, x.shape, x.strides, x.offset):
        x.storage, x.dtype, x.shape, x.strides, x.offset = (getattr(value, name) for name in Tensor.__slots__[:5])
        x.storage.device.stream.cannot_replay("it assigns a tensor's .data; copy_ into it instead")
        renew_captures()
