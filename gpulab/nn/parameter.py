"""The tensors that a module takes as its own when they are assigned to it."""

from __future__ import annotations

from typing import Any, NoReturn

from gpulab.ops.creation import as_tensor
from gpulab.tensors.mapping import copy
from gpulab.tensors.packing import owns_storage
from gpulab.tensors.tensor import Tensor


class Parameter(Tensor):
    """A tensor that a module learns."""

    __slots__ = ()

    def __init__(self, data: Any = (), requires_grad: bool = True) -> None:
        data = as_tensor(data)
        data = data if owns_storage(data) else copy(data)
        super().__init__(data.storage, data.dtype, data.shape, data.strides, data.offset)
        self.requires_grad = requires_grad


class UninitializedParameter(Parameter):
    """A lazy layer's parameter, until the layer knows its input size."""

    __slots__ = ()

    def detach(self) -> NoReturn:
        """Initialising and saving both begin here, and would silently do nothing."""
        raise ValueError("a lazy layer has no parameters yet; first call the model on a batch, or load a state dict")


class Buffer(Tensor):
    """State that a module does not learn. Assigning it to an attribute does what `register_buffer` does."""

    __slots__ = ("persistent",)

    def __init__(self, data: Any = (), *, persistent: bool = True) -> None:
        data = as_tensor(data)
        super().__init__(data.storage, data.dtype, data.shape, data.strides, data.offset)
        self.persistent = persistent
