"""A tensor's values for Python, NumPy, PyTorch, DLPack, pickle and `copy`. Each gets a copy from the GPU."""

from __future__ import annotations

import copy as copying
import sys
from typing import Any

import numpy as np

from gpulab import dtypes
from gpulab.ops.creation import _from_pickle, tensor
from gpulab.tensors import transfer
from gpulab.tensors.tensor import Tensor

_DLPACK_HOST = 1, 0


def numpy(input: Tensor, *, force: bool = False) -> np.ndarray:
    """A copy of the values, once everything that they depend on has run. bfloat16 comes as float32."""
    values = transfer.download(input)
    return values.astype(np.float32) if input.dtype is dtypes.bfloat16 else values


def item(input: Tensor) -> Any:
    """The one element, as a Python number."""
    if input.numel() != 1:
        raise ValueError(f"item: needs exactly one element, but the shape is {input.shape}")
    return numpy(input).item()


def tolist(input: Tensor) -> Any:
    """The values as nested lists."""
    return numpy(input).tolist()


def _refuse_sharing(copy: bool | None, error: type[Exception]) -> None:
    if copy is False:
        raise error("a tensor's values are on the GPU, so another library can only have a copy")


def to_array(x: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    _refuse_sharing(copy, ValueError)
    return np.asarray(numpy(x), dtype)


def to_dlpack(x: Tensor, *, copy: bool | None = None, **options: Any) -> Any:
    _refuse_sharing(copy, BufferError)
    return numpy(x).__dlpack__(**options)


def dlpack_device(x: Tensor) -> tuple[int, int]:
    return _DLPACK_HOST


def from_dlpack(ext_tensor: Any) -> Tensor:
    """A copy of any library's array that speaks DLPack."""
    has_own_way = isinstance(ext_tensor, Tensor) or hasattr(ext_tensor, "detach")  # which also serves bfloat16
    return tensor(ext_tensor if has_own_way else np.from_dlpack(ext_tensor))


def in_pytorch_function(kind: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """PyTorch calls this when it is given our tensor. To compute on a copy would silently lose the gradient."""
    name = getattr(function, "__name__", "function")
    if name == "copy_" and args[1:]:  # as `load_state_dict` calls it
        return function(args[0], sys.modules["torch"].from_numpy(numpy(args[1])), *args[2:], **kwargs or {})
    # PyTorch's operators take a TypeError as their cue to try our reflected ones.
    raise TypeError(
        f"PyTorch's {name} was given a gpulab tensor. Use the function, layer or loss from gl, gl.nn or "
        "gl.nn.functional; torch.as_tensor(x) makes a copy with no gradient"
    )


def for_pickle(x: Tensor) -> tuple[Any, ...]:
    return _from_pickle, (numpy(x), x.dtype, x.requires_grad, type(x)), vars(x) or None


def deep_copy(x: Tensor, memo: dict[int, Any]) -> Tensor:
    out = memo[id(x)] = tensor(x, requires_grad=x.requires_grad)
    out.__class__ = type(x)
    vars(out).update(copying.deepcopy(vars(x), memo))
    return out
