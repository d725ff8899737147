"""The methods of Tensor that are ops, in one table that mypy and editors can read.

Ops need the Tensor class, so it cannot import them. To a type checker it derives from this class; when gpulab is
imported, the entries are copied onto it.
"""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gpulab import dtypes
from gpulab.autograd import engine
from gpulab.dtypes import DType
from gpulab.inspect.values import tensor_repr
from gpulab.ops import conversion, creation, joining, random, reductions, shapes
from gpulab.ops.elementwise import activations, inplace, operators
from gpulab.ops.indexing import gather_scatter, subscripts
from gpulab.ops.matmul import linear
from gpulab.ops.norm import normalising
from gpulab.ops.sort import sorting
from gpulab.tensors.tensor import Tensor

Operator = Callable[[Any, Any], Tensor]


def _operator(op: Callable[..., Tensor], reflected: bool = False) -> Operator:
    def call(x: Tensor, other: Any) -> Tensor:
        if not isinstance(other, (Tensor, int, float, np.ndarray, np.generic, list, tuple)):
            return NotImplemented
        return op(other, x) if reflected else op(x, other)

    call.__name__ = op.__name__
    return call


def _operators(op: Callable[..., Tensor]) -> tuple[Operator, Operator, Operator]:
    """For `x + y`, `y + x` and `x += y`."""
    return _operator(op), _operator(op, reflected=True), inplace.in_place(_operator(op))


class Methods:
    __slots__ = ()

    register_hook = engine.register_hook
    retain_grad = engine.retain_grad

    numpy = creation.numpy
    item = creation.item
    tolist = creation.tolist

    relu = activations.relu
    sigmoid = activations.sigmoid
    tanh = activations.tanh

    copy_ = inplace.copy_
    fill_ = inplace.fill_
    zero_ = inplace.zero_

    neg = operators.neg
    add = operators.add
    sub = operators.sub
    mul = operators.mul
    div = operators.div
    floor_divide = operators.floor_divide
    remainder = operators.remainder
    pow = operators.pow
    maximum = operators.maximum
    minimum = operators.minimum
    clamp = operators.clamp
    masked_fill = operators.masked_fill
    to = conversion.to
    clone = operators.clone
    exp = operators.exp
    expm1 = operators.expm1
    log = operators.log
    log1p = operators.log1p
    sqrt = operators.sqrt
    rsqrt = operators.rsqrt
    reciprocal = operators.reciprocal
    sin = operators.sin
    cos = operators.cos
    erf = operators.erf
    abs = operators.abs
    square = operators.square
    sign = operators.sign
    floor = operators.floor
    ceil = operators.ceil
    round = operators.round
    eq = operators.eq
    ne = operators.ne
    lt = operators.lt
    le = operators.le
    gt = operators.gt
    ge = operators.ge
    isnan = operators.isnan
    isinf = operators.isinf
    isfinite = operators.isfinite
    logical_and = operators.logical_and
    logical_or = operators.logical_or
    logical_xor = operators.logical_xor
    logical_not = operators.logical_not

    index_select = gather_scatter.index_select
    gather = gather_scatter.gather
    scatter = gather_scatter.scatter
    scatter_add = gather_scatter.scatter_add
    flip = gather_scatter.flip

    repeat = joining.repeat
    repeat_interleave = joining.repeat_interleave
    tril = joining.tril
    triu = joining.triu

    matmul = linear.matmul

    softmax = normalising.softmax
    log_softmax = normalising.log_softmax

    uniform_ = random.uniform_
    normal_ = random.normal_

    sum = reductions.sum
    sum_to_size = reductions.sum_to_size
    mean = reductions.mean
    var = reductions.var
    std = reductions.std
    norm = reductions.norm
    amax = reductions.amax
    amin = reductions.amin
    argmax = reductions.argmax
    argmin = reductions.argmin
    max = reductions.max
    min = reductions.min
    any = reductions.any
    all = reductions.all
    equal = reductions.equal
    allclose = reductions.allclose
    logsumexp = reductions.logsumexp

    refresh_view_history = shapes.refresh_view_history
    reshape = shapes.reshape
    view = shapes.view
    contiguous = shapes.contiguous
    flatten = shapes.flatten
    unflatten = shapes.unflatten
    squeeze = shapes.squeeze
    unsqueeze = shapes.unsqueeze
    permute = shapes.permute
    transpose = shapes.transpose
    movedim = shapes.movedim
    expand = shapes.expand
    narrow = shapes.narrow
    split = shapes.split
    chunk = shapes.chunk
    unbind = shapes.unbind

    argsort = sorting.argsort
    sort = sorting.sort
    topk = sorting.topk
    cumsum = sorting.cumsum
    nonzero = sorting.nonzero

    mm = bmm = dot = __matmul__ = linear.matmul

    add_ = inplace.in_place(operators.add)
    sub_ = inplace.in_place(operators.sub)
    mul_ = inplace.in_place(operators.mul)
    div_ = inplace.in_place(operators.div)
    pow_ = inplace.in_place(operators.pow)
    neg_ = inplace.in_place(operators.neg)
    abs_ = inplace.in_place(operators.abs)
    exp_ = inplace.in_place(operators.exp)
    log_ = inplace.in_place(operators.log)
    sqrt_ = inplace.in_place(operators.sqrt)
    clamp_ = inplace.in_place(operators.clamp)
    masked_fill_ = inplace.in_place(operators.masked_fill)
    relu_ = inplace.in_place(activations.relu)
    sigmoid_ = inplace.in_place(activations.sigmoid)
    tanh_ = inplace.in_place(activations.tanh)
    scatter_ = inplace.in_place(gather_scatter.scatter)
    scatter_add_ = inplace.in_place(gather_scatter.scatter_add)

    __add__, __radd__, __iadd__ = _operators(operators.add)
    __sub__, __rsub__, __isub__ = _operators(operators.sub)
    __mul__, __rmul__, __imul__ = _operators(operators.mul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(operators.div)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(operators.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(operators.remainder)
    __pow__, __rpow__, __ipow__ = _operators(operators.pow)
    __and__, __rand__, __iand__ = _operators(operators.bitwise_and)
    __or__, __ror__, __ior__ = _operators(operators.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(operators.bitwise_xor)
    __eq__ = _operator(operators.eq)  # type: ignore[assignment]
    __ne__ = _operator(operators.ne)  # type: ignore[assignment]
    __lt__ = _operator(operators.lt)
    __le__ = _operator(operators.le)
    __gt__ = _operator(operators.gt)
    __ge__ = _operator(operators.ge)
    __neg__ = operators.neg
    __abs__ = operators.abs
    __invert__ = operators.bitwise_not
    __getitem__ = subscripts.get_item
    __setitem__ = subscripts.set_item
    __iter__ = shapes.iterate
    __array__ = creation.to_array
    __deepcopy__ = creation.deep_copy
    __repr__ = tensor_repr.as_text
    _repr_html_ = tensor_repr.as_html
    _repr_mimebundle_ = tensor_repr.as_bundle

    def backward(
        self: Any,
        gradient: Any = None,
        retain_graph: builtins.bool | None = None,
        create_graph: builtins.bool = False,
        inputs: Any = None,
    ) -> None:
        """Adds this tensor's gradients to the `grad` of every leaf that it depends on."""
        engine.backward([self], [gradient], retain_graph, create_graph, inputs)

    @property
    def data(self: Any) -> Tensor:
        """The same memory, outside the autograd graph. Assigning to it points this tensor at other memory."""
        return self.detach()

    @data.setter
    def data(self: Any, value: Tensor) -> None:
        inplace.set_data(self, value)

    @property
    def T(self: Any) -> Tensor:
        return shapes.permute(self, *reversed(range(self.ndim)))

    @property
    def mT(self: Any) -> Tensor:
        return shapes.transpose(self, -1, -2)

    def t(self: Any) -> Tensor:
        return shapes.transpose(self, 0, -1)

    def expand_as(self: Any, other: Tensor) -> Tensor:
        return shapes.expand(self, other.shape)

    def reshape_as(self: Any, other: Tensor) -> Tensor:
        return shapes.reshape(self, other.shape)

    view_as = reshape_as

    def type_as(self: Any, other: Tensor) -> Tensor:
        return operators.to(self, other.dtype)

    def where(self: Any, condition: Tensor, other: operators.Operand) -> Tensor:
        """This tensor where the condition holds, and `other` elsewhere."""
        return operators.where(condition, self, other)

    def new_zeros(self: Any, *size: Any, dtype: DType | None = None) -> Tensor:
        return creation.zeros(*size, dtype=dtype or self.dtype)

    def new_ones(self: Any, *size: Any, dtype: DType | None = None) -> Tensor:
        return creation.ones(*size, dtype=dtype or self.dtype)

    def new_full(self: Any, size: Any, value: builtins.float, dtype: DType | None = None) -> Tensor:
        return creation.full(size, value, dtype or self.dtype)

    def float(self: Any) -> Tensor:
        return operators.to(self, dtypes.float32)

    def half(self: Any) -> Tensor:
        return operators.to(self, dtypes.float16)

    def bfloat16(self: Any) -> Tensor:
        return operators.to(self, dtypes.bfloat16)

    def long(self: Any) -> Tensor:
        return operators.to(self, dtypes.int64)

    def int(self: Any) -> Tensor:
        return operators.to(self, dtypes.int32)

    def byte(self: Any) -> Tensor:
        return operators.to(self, dtypes.uint8)

    def bool(self: Any) -> Tensor:
        return operators.to(self, dtypes.bool)

    def __pos__(self: Any) -> Tensor:
        return self

    def __rmatmul__(self: Any, other: Any) -> Tensor:
        return linear.matmul(other, self)

    def __float__(self: Any) -> builtins.float:
        return float(self.item())

    def __int__(self: Any) -> builtins.int:
        return int(self.item())

    def __bool__(self: Any) -> builtins.bool:
        return bool(self.item())

    def __index__(self: Any) -> builtins.int:
        return operator.index(self.item())

    def __format__(self: Any, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __reduce__(self: Any) -> tuple[Any, ...]:
        return creation._from_pickle, (self.numpy(), self.dtype, self.requires_grad, type(self))


for _name, _entry in vars(Methods).items():
    if callable(_entry) or isinstance(_entry, property):
        setattr(Tensor, _name, _entry)
