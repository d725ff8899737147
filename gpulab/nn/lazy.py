"""Layers that take their input size from their first batch or from a state dict, and then become the plain layer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpulab.dtypes import DType
from gpulab.nn.batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d
from gpulab.nn.convolution import Conv1d, Conv2d, Conv3d
from gpulab.nn.linear import Linear
from gpulab.nn.module import Module
from gpulab.nn.parameter import Parameter, UninitializedParameter
from gpulab.ops.creation import as_tensor, empty
from gpulab.ops.windows import Sizes
from gpulab.tensors.tensor import Tensor


class _Lazy(Module):
    """Starts as the plain layer with an input size of 0. Its tensors grow in place, so whoever holds one keeps it."""

    cls_to_become: type[Module]
    _size_name: str
    _weight_axis = 1  # that has the input size

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for parameter in self.parameters():
            parameter.__class__ = UninitializedParameter
            parameter.strides = (1,) * parameter.ndim  # an optimiser refuses zeros, as those of an expanded tensor

    def _input_axis(self) -> int:
        raise NotImplementedError

    def reset_parameters(self) -> None:
        """There is nothing to fill yet."""

    def forward(self, input: Tensor) -> Tensor:
        x, axis = as_tensor(input), self._input_axis()
        if not -x.ndim <= axis < x.ndim:
            raise ValueError(f"{type(self).__name__}: an input of shape {x.shape} has too few axes")
        self._materialise(x.shape[axis])
        return self.forward(x)

    def _gl_take_sizes(self, state: Mapping[str, Any], prefix: str) -> None:
        shape = np.shape(state.get(f"{prefix}weight", state.get(f"{prefix}running_mean", ())))
        if len(shape) > self._weight_axis and shape[self._weight_axis]:
            self._materialise(shape[self._weight_axis] * getattr(self, "groups", 1))

    def _materialise(self, size: int) -> None:
        groups = getattr(self, "groups", 1)
        if size % groups:
            raise ValueError(f"{type(self).__name__}: groups={groups} must divide {size} inputs")
        for x in (*self.parameters(), *self.buffers()):
            if isinstance(x, UninitializedParameter):
                x.__class__ = Parameter  # type: ignore[assignment]
            x.data = empty([own or size // groups for own in x.shape], dtype=x.dtype)
        setattr(self, self._size_name, size)
        self.__class__ = self.cls_to_become  # type: ignore[assignment]
        self.reset_parameters()


class LazyLinear(_Lazy, Linear):
    """`Linear`, with `in_features` from the first batch."""

    cls_to_become, _size_name = Linear, "in_features"

    def __init__(
        self,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: DType | None = None,
        *,
        activation: str | None = None,
    ) -> None:
        super().__init__(0, out_features, bias, device, dtype, activation=activation)

    def _input_axis(self) -> int:
        return -1


class _LazyConv(_Lazy):
    _size_name = "in_channels"

    def __init__(
        self,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: DType | None = None,
        *,
        activation: str | None = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        super().__init__(0, out_channels, *window, groups, bias, padding_mode, device, dtype, activation=activation)

    def _input_axis(self) -> int:
        return -1 - len(self.kernel_size)  # from the end, since there may be no batch


class LazyConv1d(_LazyConv, Conv1d):
    """`Conv1d`, with `in_channels` from the first batch."""

    cls_to_become = Conv1d


class LazyConv2d(_LazyConv, Conv2d):
    """`Conv2d`, with `in_channels` from the first batch."""

    cls_to_become = Conv2d


class LazyConv3d(_LazyConv, Conv3d):
    """`Conv3d`, with `in_channels` from the first batch."""

    cls_to_become = Conv3d


class _LazyBatchNorm(_Lazy):
    _size_name, _weight_axis = "num_features", 0

    def __init__(
        self,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(0, eps, momentum, affine, track_running_stats, device, dtype)

    def _input_axis(self) -> int:
        return 1


class LazyBatchNorm1d(_LazyBatchNorm, BatchNorm1d):
    """`BatchNorm1d`, with `num_features` from the first batch."""

    cls_to_become = BatchNorm1d


class LazyBatchNorm2d(_LazyBatchNorm, BatchNorm2d):
    """`BatchNorm2d`, with `num_features` from the first batch."""

    cls_to_become = BatchNorm2d


class LazyBatchNorm3d(_LazyBatchNorm, BatchNorm3d):
    """`BatchNorm3d`, with `num_features` from the first batch."""

    cls_to_become = BatchNorm3d
