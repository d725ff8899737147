"""The Tensor class. Its operations are listed in `gpulab.methods`, since they need the layers above."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from gpulab.dtypes import DType, check_dtype, float32
from gpulab.errors import OutOfMemoryError
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler.views import Dims, collapse, extent
from gpulab.runtime.memory.pool import Buffer, format_bytes
from gpulab.tensors import devices
from gpulab.tensors.storage import Storage

if TYPE_CHECKING:
    from gpulab.graph import Node
    from gpulab.methods import Methods
else:
    Methods = object  # `gpulab.methods` puts them on the class itself

Shape = tuple[int, ...]


class Size(tuple[int, ...]):
    """A shape that can count its elements, as `x.size()` gives it."""

    __slots__ = ()

    def numel(self) -> int:
        return math.prod(self)

    def __getitem__(self, key: Any) -> Any:
        found = tuple.__getitem__(self, key)
        return Size(found) if isinstance(key, slice) else found


class Tensor(Methods):
    """An array on the GPU. Make one with `gl.tensor`, `gl.zeros`, `gl.randn` and the like.

    Operations return at once and run when a value is read, by `numpy()`, `item()` or `tolist()`.
    """

    __slots__ = (
        *("storage", "dtype", "shape", "strides", "offset"),
        *("_requires_grad", "_grad", "node", "output", "base", "base_node", "hooks", "loss_scaled"),
        *("__dict__", "__weakref__"),
    )
    __array_ufunc__ = None  # so that `array * tensor` is ours to answer
    is_sparse = False

    storage: Storage
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int

    def __init__(
        self, storage: Any = None, dtype: Any = None, shape: Any = None, strides: Any = None, offset: Any = None
    ) -> None:
        if type(storage) is not Storage:  # PyTorch's `Tensor([1, 2])` or `Tensor(2, 3)`
            given = tuple(each for each in (storage, dtype, shape, strides, offset) if each is not None)
            made = self._from_sizes_or_values(given, float32)
            storage, dtype, shape, strides, offset = made.storage, made.dtype, made.shape, made.strides, 0
        self.storage, self.dtype, self.shape, self.strides, self.offset = storage, dtype, shape, strides, offset or 0
        self._requires_grad = False
        self._grad: Tensor | None = None
        self.node: Node | None = None  # the op that made it, and which of that op's outputs it is
        self.output = 0
        self.base: Tensor | None = None  # what it is a view of, and the base's node when the view was taken
        self.base_node: Node | None = None
        self.hooks: dict[object, Callable[[Tensor], Tensor | None]] | None = None
        self.loss_scaled = False  # a gradient from a scaled loss, which may have overflowed

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> devices.device:
        return devices.CURRENT

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_leaf(self) -> bool:
        return self.node is None

    @property
    def grad_fn(self) -> Node | None:
        return self.node

    @property
    def requires_grad(self) -> bool:
        if self.base is not None and self.base.node is not self.base_node:
            self.refresh_view_history()
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted and not self.dtype.is_floating_point:
            raise TypeError(f"requires_grad: only floating-point tensors have gradients, not {self.dtype}")
        if self.node is not None and not wanted:
            raise RuntimeError("requires_grad: only a leaf can stop requiring gradients; use detach()")
        if self.node is None and wanted != self._requires_grad:
            self._requires_grad, self.base = bool(wanted), None

    @property
    def grad(self) -> Tensor | None:
        """The gradient that `backward()` has accumulated, or None."""
        if (trace := self.storage.device.stream.trace) is not None:
            trace.gradients.setdefault(id(self), (self, self._grad, True))
        return self._grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is not None and (value.shape, value.dtype) != (self.shape, self.dtype):
            raise ValueError(f"grad: expected {self.shape} {self.dtype}, got {value.shape} {value.dtype}")
        if (trace := self.storage.device.stream.trace) is not None:
            trace.gradients.setdefault(id(self), (self, None, False))
        self._grad = value

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self

    def numel(self) -> int:
        return math.prod(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    nelement, ndimension = numel, dim

    def storage_offset(self) -> int:
        return self.offset

    def size(self, dim: int | None = None) -> Any:
        return Size(self.shape) if dim is None else self.shape[axis_index("size", dim, self.shape)]

    def stride(self, dim: int | None = None) -> Any:
        self.storage.strides_asked = True
        return self.strides if dim is None else self.strides[axis_index("stride", dim, self.shape)]

    def element_size(self) -> int:
        return self.dtype.itemsize

    itemsize = property(element_size)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def detach(self) -> Tensor:
        """The same memory, outside the autograd graph."""
        return Tensor(self.storage, self.dtype, self.shape, self.strides, self.offset)

    def detach_(self) -> Tensor:
        """Takes this tensor out of the autograd graph."""
        self.node, self.output, self.base, self._requires_grad = None, 0, None, False
        return self

    def cpu(self, device: Any = None, non_blocking: bool = False) -> Tensor:
        """The tensor itself, so that PyTorch's `x.cpu().numpy()` works. Only `numpy()` and its like download."""
        return self

    cuda = pin_memory = cpu

    def free(self) -> None:
        """Releases the memory now, for this tensor and all its views. Using any of them afterwards is an error."""
        with self.storage.device.lock:
            self.storage.free()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len: a zero-dimensional tensor has no length")
        return self.shape[0]

    __hash__ = object.__hash__  # by identity, although == compares elements


@functools.lru_cache(maxsize=8192)
def collapsed(shape: Shape, strides: Shape) -> Dims:
    return collapse(zip(shape, strides, strict=True))


@functools.lru_cache(maxsize=8192)
def contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@functools.lru_cache(maxsize=8192)
def lies_in_order(shape: Shape, strides: Shape) -> bool:
    dims = collapsed(shape, strides)
    return not dims or (len(dims) == 1 and dims[0][1] == 1) or 0 in shape


@functools.lru_cache(maxsize=8192)
def _footprint(shape: Shape, strides: Shape | None) -> tuple[Shape, int]:
    """The strides, by default contiguous, and how many elements lie from the first to the last."""
    strides = contiguous_strides(shape) if strides is None else strides
    return strides, 0 if 0 in shape else extent(zip(shape, strides, strict=True))


def dense_strides(shape: Shape, like: Shape) -> Shape:
    """Strides without gaps that keep the axes in the memory order of `like`."""
    strides, step = [1] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda axis: (like[axis] or math.inf, -axis)):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def has_channels_last(x: Tensor) -> bool:
    """Whether it is a batch of signals or images whose channels are neighbours in memory."""
    return x.ndim > 2 and (x.strides[1] == 1 or x.shape[1] == 1)


def axis_index(op: str, dim: int, shape: Sequence[int]) -> int:
    """An axis counted from the front. A zero-dimensional tensor answers to 0 and -1."""
    rank = len(shape) or 1
    if not -rank <= dim < rank:
        raise IndexError(f"{op}: there is no axis {dim} in shape {tuple(shape)}")
    return dim % rank


def allocate(shape: Shape, dtype: DType, strides: Shape | None = None, host: bool = False) -> Tensor:
    """A tensor whose values are not set. It takes no memory until a dispatch needs it."""
    check_dtype(dtype)
    strides, count = _footprint(shape, strides)
    device, nbytes = runtime.current(), count * dtype.itemsize
    if nbytes > device.info.allocation_bytes:
        device.counters.refused_bytes += nbytes
        limit = format_bytes(device.info.allocation_bytes)
        raise OutOfMemoryError(f"a tensor of {format_bytes(nbytes)} is too large: {device.info.name} allows {limit}")
    buffer = Buffer(device.staging if host else device.pool, nbytes)
    buffer.layout = shape, strides
    return Tensor(Storage(device, buffer, 0, nbytes), dtype, shape, strides)


def strided(x: Tensor, shape: Shape, strides: Shape, shift: int = 0) -> Tensor:
    """Another look at x's memory, `shift` elements further on, outside the autograd graph."""
    return Tensor(x.storage, x.dtype, shape, strides, x.offset + shift)


def narrowed(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    """A slice along one axis, outside the autograd graph."""
    return strided(x, (*x.shape[:axis], length, *x.shape[axis + 1 :]), x.strides, start * x.strides[axis])


def permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    """The axes in another order, outside the autograd graph."""
    return strided(x, tuple([x.shape[axis] for axis in order]), tuple([x.strides[axis] for axis in order]))


def expanded(x: Tensor, shape: Shape) -> Tensor:
    """x broadcast to a shape that it is known to fit, outside the autograd graph."""
    own = [stride if size != 1 else 0 for size, stride in zip(x.shape, x.strides, strict=True)]
    return strided(x, shape, (0,) * (len(shape) - len(own)) + tuple(own))


def span_bytes(x: Tensor) -> int:
    """From the first element to the last: what a binding of x must cover."""
    return _footprint(x.shape, x.strides)[1] * x.dtype.itemsize
