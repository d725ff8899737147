"""Layers that pad the last one, two or three axes."""

from __future__ import annotations

from gpulab.nn.module import Module
from gpulab.ops.creation import integers
from gpulab.ops.images.padding import pad
from gpulab.ops.windows import Sizes
from gpulab.tensors.tensor import Tensor


class _Pad(Module):
    _rank: int
    _mode = "constant"

    def __init__(self, padding: Sizes) -> None:
        """`padding` is one amount for all sides, or before and after each axis, from the last: left, right, top, ..."""
        super().__init__()
        amounts, sides = integers(type(self).__name__, (padding,)), 2 * self._rank
        if len(amounts) not in (1, sides):
            raise ValueError(f"{type(self).__name__}: padding must be one number or {sides}, got {padding!r}")
        self.padding = amounts * (sides // len(amounts))

    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, self._mode)


class _ConstantPad(_Pad):
    def __init__(self, padding: Sizes, value: float) -> None:
        super().__init__(padding)
        self.value = value

    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, value=self.value)


class ZeroPad1d(_Pad):
    """Pads the last axis with zeros."""

    _rank = 1


class ZeroPad2d(_Pad):
    """Pads the last two axes with zeros."""

    _rank = 2


class ZeroPad3d(_Pad):
    """Pads the last three axes with zeros."""

    _rank = 3


class ConstantPad1d(_ConstantPad):
    """Pads the last axis with `value`."""

    _rank = 1


class ConstantPad2d(_ConstantPad):
    """Pads the last two axes with `value`."""

    _rank = 2


class ConstantPad3d(_ConstantPad):
    """Pads the last three axes with `value`."""

    _rank = 3


class ReflectionPad1d(_Pad):
    """Pads the last axis with a mirror image, whose edge is not repeated."""

    _rank, _mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    """Pads the last two axes with a mirror image, whose edge is not repeated."""

    _rank, _mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    """Pads the last three axes with a mirror image, whose edge is not repeated."""

    _rank, _mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    """Pads the last axis with copies of the edge."""

    _rank, _mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    """Pads the last two axes with copies of the edge."""

    _rank, _mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    """Pads the last three axes with copies of the edge."""

    _rank, _mode = 3, "replicate"


class CircularPad1d(_Pad):
    """Pads the last axis with what lies at the other end."""

    _rank, _mode = 1, "circular"


class CircularPad2d(_Pad):
    """Pads the last two axes with what lies at the other end."""

    _rank, _mode = 2, "circular"


class CircularPad3d(_Pad):
    """Pads the last three axes with what lies at the other end."""

    _rank, _mode = 3, "circular"
