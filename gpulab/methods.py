"""The methods of Tensor that are ops, in one table that mypy and editors can read.

Ops need the Tensor class, so it cannot import them. To a type checker it derives from this class; when gpulab is
imported, the entries are copied onto it.
"""

from __future__ import annotations

import builtins
import inspect
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gpulab import advice, dtypes
from gpulab.autograd import engine
from gpulab.dtypes import DType
from gpulab.errors import MissingNameError
from gpulab.inspect.values import tensor_repr
from gpulab.ops import (
    arranging,
    conversion,
    creation,
    exchange,
    joining,
    products,
    random,
    reductions,
    sampling,
    shapes,
    statistics,
    strides,
)
from gpulab.ops.elementwise import activations, derived, inplace, operators, special
from gpulab.ops.elementwise.inplace import in_place
from gpulab.ops.indexing import gather_scatter, placing, subscripts
from gpulab.ops.matmul import linear
from gpulab.ops.norm import normalising
from gpulab.ops.sort import counting, scans, sorting
from gpulab.ops.spelling import lenient
from gpulab.tensors.tensor import Tensor

Operator = Callable[[Any, Any], Tensor]


def _operator(op: Callable[..., Tensor], reflected: bool = False) -> Operator:
    def call(x: Tensor, other: Any) -> Tensor:
        if not isinstance(other, (Tensor, int, float, np.generic, list, tuple)) and not creation.is_foreign_array(
            other
        ):
            return NotImplemented
        return op(other, x) if reflected else op(x, other)

    call.__name__ = op.__name__
    return call


def _operators(op: Callable[..., Tensor]) -> tuple[Operator, Operator, Operator]:
    """For `x + y`, `y + x` and `x += y`."""
    return _operator(op), _operator(op, reflected=True), in_place(_operator(op))


def _cast(dtype: DType) -> Callable[..., Tensor]:
    def cast(self: Tensor, *, memory_format: Any = None) -> Tensor:
        return operators.to(self, dtype) if memory_format is None else self.to(dtype, memory_format=memory_format)

    cast.__doc__ = f"The tensor as {dtype.name}."
    return cast


class Methods:
    __slots__ = ()

    register_hook = engine.register_hook
    retain_grad = engine.retain_grad

    numpy = exchange.numpy
    item = exchange.item
    tolist = exchange.tolist
    _from_sizes_or_values = staticmethod(creation.from_sizes_or_values)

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
    trunc = operators.trunc
    fmod = operators.fmod
    bitwise_and = operators.bitwise_and
    bitwise_or = operators.bitwise_or
    bitwise_xor = operators.bitwise_xor
    bitwise_not = operators.bitwise_not
    bitwise_left_shift = operators.bitwise_left_shift
    bitwise_right_shift = operators.bitwise_right_shift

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
    outer = linear.outer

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
    flatten = shapes.flatten
    unflatten = shapes.unflatten
    squeeze = shapes.squeeze
    unsqueeze = shapes.unsqueeze
    permute = shapes.permute
    transpose = shapes.transpose
    swapaxes = shapes.swapaxes
    movedim = shapes.movedim
    expand = shapes.expand
    narrow = shapes.narrow
    chunk = shapes.chunk
    unbind = shapes.unbind

    argsort = sorting.argsort
    sort = sorting.sort
    topk = sorting.topk

    tan = special.tan
    asin = special.asin
    acos = special.acos
    atan = special.atan
    atan2 = special.atan2
    sinh = special.sinh
    cosh = special.cosh
    asinh = special.asinh
    acosh = special.acosh
    atanh = special.atanh
    exp2 = special.exp2
    log2 = special.log2
    log10 = special.log10
    erfc = special.erfc
    erfinv = special.erfinv
    hypot = special.hypot
    logaddexp = special.logaddexp
    xlogy = special.xlogy
    logit = special.logit
    sinc = special.sinc
    deg2rad = special.deg2rad
    rad2deg = special.rad2deg

    lerp = derived.lerp
    addcmul = derived.addcmul
    addcdiv = derived.addcdiv
    clamp_min = derived.clamp_min
    clamp_max = derived.clamp_max
    fmax = derived.fmax
    fmin = derived.fmin
    frac = derived.frac
    signbit = derived.signbit
    copysign = derived.copysign
    heaviside = derived.heaviside
    isposinf = derived.isposinf
    isneginf = derived.isneginf
    nan_to_num = derived.nan_to_num
    isclose = derived.isclose

    t = arranging.t
    select = arranging.select
    broadcast_to = arranging.broadcast_to
    tensor_split = arranging.tensor_split
    tile = arranging.tile
    roll = arranging.roll
    rot90 = arranging.rot90
    diff = arranging.diff

    as_strided = strides.as_strided
    diagonal = strides.diagonal
    diag_embed = strides.diag_embed
    diag = strides.diag
    trace = strides.trace
    unfold = strides.unfold
    fill_diagonal_ = strides.fill_diagonal_

    mm = products.mm
    bmm = products.bmm
    mv = products.mv
    dot = products.dot
    inner = products.inner
    addmm = products.addmm
    baddbmm = products.baddbmm
    addmv = products.addmv
    kron = products.kron
    cross = products.cross

    prod = statistics.prod
    count_nonzero = statistics.count_nonzero
    nansum = statistics.nansum
    nanmean = statistics.nanmean
    aminmax = statistics.aminmax
    dist = statistics.dist
    kthvalue = statistics.kthvalue
    median = statistics.median
    quantile = statistics.quantile

    cumsum = scans.cumsum
    cumprod = scans.cumprod
    cummax = scans.cummax
    cummin = scans.cummin
    logcumsumexp = scans.logcumsumexp

    nonzero = counting.nonzero
    argwhere = counting.argwhere
    bincount = counting.bincount
    histc = counting.histc
    histogram = counting.histogram
    unique = counting.unique
    unique_consecutive = counting.unique_consecutive

    take = placing.take
    take_along_dim = placing.take_along_dim
    index_add = placing.index_add
    index_copy = placing.index_copy
    index_fill = placing.index_fill
    index_put = placing.index_put
    index_put_ = placing.index_put_
    scatter_reduce = placing.scatter_reduce
    masked_select = placing.masked_select
    masked_scatter = placing.masked_scatter

    bernoulli = sampling.bernoulli
    multinomial = sampling.multinomial
    bernoulli_ = sampling.bernoulli_
    exponential_ = sampling.exponential_
    log_normal_ = sampling.log_normal_
    random_ = sampling.random_

    clone = conversion.clone
    to = conversion.to
    contiguous = conversion.contiguous
    is_contiguous = conversion.is_contiguous

    type = conversion.typed
    clip, multiply, divide, true_divide, subtract, negative, absolute = clamp, mul, div, div, sub, neg, abs
    arcsin, arccos, arctan, arctan2 = asin, acos, atan, atan2
    greater, greater_equal, less, less_equal, not_equal = gt, ge, lt, le, ne
    moveaxis, ravel = movedim, flatten

    add_ = in_place(add)
    sub_ = in_place(sub)
    mul_ = in_place(mul)
    div_ = in_place(div)
    floor_divide_ = in_place(floor_divide)
    remainder_ = in_place(remainder)
    fmod_ = in_place(fmod)
    pow_ = in_place(pow)
    neg_ = in_place(neg)
    abs_ = in_place(abs)
    sign_ = in_place(sign)
    square_ = in_place(square)
    sqrt_ = in_place(sqrt)
    rsqrt_ = in_place(rsqrt)
    reciprocal_ = in_place(reciprocal)
    floor_ = in_place(floor)
    ceil_ = in_place(ceil)
    round_ = in_place(round)
    trunc_ = in_place(trunc)
    frac_ = in_place(frac)
    clamp_ = in_place(clamp)
    clamp_min_ = in_place(clamp_min)
    clamp_max_ = in_place(clamp_max)
    lerp_ = in_place(lerp)
    addcmul_ = in_place(addcmul)
    addcdiv_ = in_place(addcdiv)
    nan_to_num_ = in_place(nan_to_num)
    copysign_ = in_place(copysign)
    exp_ = in_place(exp)
    exp2_ = in_place(exp2)
    expm1_ = in_place(expm1)
    log_ = in_place(log)
    log2_ = in_place(log2)
    log10_ = in_place(log10)
    log1p_ = in_place(log1p)
    xlogy_ = in_place(xlogy)
    logit_ = in_place(logit)
    sin_ = in_place(sin)
    cos_ = in_place(cos)
    tan_ = in_place(tan)
    asin_ = in_place(asin)
    acos_ = in_place(acos)
    atan_ = in_place(atan)
    atan2_ = in_place(atan2)
    sinh_ = in_place(sinh)
    cosh_ = in_place(cosh)
    asinh_ = in_place(asinh)
    acosh_ = in_place(acosh)
    atanh_ = in_place(atanh)
    erf_ = in_place(erf)
    erfc_ = in_place(erfc)
    erfinv_ = in_place(erfinv)
    hypot_ = in_place(hypot)
    relu_ = in_place(relu)
    sigmoid_ = in_place(sigmoid)
    tanh_ = in_place(tanh)
    eq_ = in_place(eq)
    ne_ = in_place(ne)
    lt_ = in_place(lt)
    le_ = in_place(le)
    gt_ = in_place(gt)
    ge_ = in_place(ge)
    logical_and_ = in_place(logical_and)
    logical_or_ = in_place(logical_or)
    logical_xor_ = in_place(logical_xor)
    logical_not_ = in_place(logical_not)
    bitwise_and_ = in_place(bitwise_and)
    bitwise_or_ = in_place(bitwise_or)
    bitwise_xor_ = in_place(bitwise_xor)
    bitwise_not_ = in_place(bitwise_not)
    bitwise_left_shift_ = in_place(bitwise_left_shift)
    bitwise_right_shift_ = in_place(bitwise_right_shift)
    masked_fill_ = in_place(masked_fill)
    masked_scatter_ = in_place(masked_scatter)
    scatter_ = in_place(scatter)
    scatter_add_ = in_place(scatter_add)
    scatter_reduce_ = in_place(scatter_reduce)
    index_add_ = in_place(index_add)
    index_copy_ = in_place(index_copy)
    index_fill_ = in_place(index_fill)
    tril_ = in_place(tril)
    triu_ = in_place(triu)
    cumsum_ = in_place(cumsum)
    cumprod_ = in_place(cumprod)
    addmm_ = in_place(addmm)
    baddbmm_ = in_place(baddbmm)
    addmv_ = in_place(addmv)
    sinc_ = in_place(sinc)
    deg2rad_ = in_place(deg2rad)
    rad2deg_ = in_place(rad2deg)
    heaviside_ = in_place(heaviside)
    clip_, multiply_, divide_, true_divide_, subtract_, negative_, absolute_ = (
        clamp_,
        mul_,
        div_,
        div_,
        sub_,
        neg_,
        abs_,
    )
    arcsin_, arccos_, arctan_, arctan2_ = asin_, acos_, atan_, atan2_
    greater_, greater_equal_, less_, less_equal_, not_equal_ = gt_, ge_, lt_, le_, ne_
    swapaxes_ = inplace.view_in_place(swapaxes)
    squeeze_ = inplace.view_in_place(squeeze)
    unsqueeze_ = inplace.view_in_place(unsqueeze)
    transpose_ = inplace.view_in_place(transpose)
    t_ = inplace.view_in_place(t)

    __matmul__ = linear.matmul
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
    __lshift__, __rlshift__, __ilshift__ = _operators(operators.bitwise_left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(operators.bitwise_right_shift)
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
    __array__ = exchange.to_array
    __dlpack__ = exchange.to_dlpack
    __dlpack_device__ = exchange.dlpack_device
    __torch_function__: Any = classmethod(exchange.in_pytorch_function)
    __reduce__ = exchange.for_pickle
    __deepcopy__ = exchange.deep_copy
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

    def split(self: Any, split_size: Any, dim: builtins.int = 0) -> tuple[Tensor, ...]:
        """Views of consecutive parts of an axis: of one size, but for the last, or of the given sizes."""
        return shapes.split(self, split_size, dim)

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

    def new_zeros(self: Any, *size: Any, dtype: DType | None = None, **options: Any) -> Tensor:
        return creation.zeros(*size, dtype=dtype or self.dtype, **options)

    def new_ones(self: Any, *size: Any, dtype: DType | None = None, **options: Any) -> Tensor:
        return creation.ones(*size, dtype=dtype or self.dtype, **options)

    def new_empty(self: Any, *size: Any, dtype: DType | None = None, **options: Any) -> Tensor:
        return creation.empty(*size, dtype=dtype or self.dtype, **options)

    def new_full(self: Any, size: Any, fill_value: Any, dtype: DType | None = None, **options: Any) -> Tensor:
        return creation.full(size, fill_value, dtype or self.dtype, **options)

    def new_tensor(self: Any, data: Any, dtype: DType | None = None, **options: Any) -> Tensor:
        return creation.tensor(data, dtype or self.dtype, **options)

    def new(self: Any, *size: Any, device: Any = None) -> Tensor:
        """A tensor of this type: of these sizes and unset, or with the values in a list."""
        return creation.from_sizes_or_values(size, self.dtype)

    float, half, bfloat16 = _cast(dtypes.float32), _cast(dtypes.float16), _cast(dtypes.bfloat16)
    long, int, byte, bool = _cast(dtypes.int64), _cast(dtypes.int32), _cast(dtypes.uint8), _cast(dtypes.bool)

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
        return format(self.item(), spec) if spec or not self.ndim else repr(self)

    def __contains__(self: Any, value: Any) -> builtins.bool:
        return bool((self == value).any())

    def __reversed__(self: Any) -> Tensor:
        return gather_scatter.flip(self, 0)


def _refuse(x: Tensor, name: str) -> Any:
    raise MissingNameError(type(x).__name__, name, _ALL_NAMES, advice.FOR_TENSOR.get(name))


for _name, _entry in vars(Methods).items():
    if inspect.isfunction(_entry) and _name[0] != "_" and len(inspect.signature(_entry).parameters) > 1:
        _entry = lenient(_entry, "gpulab", f"Tensor.{_name}")
    if callable(_entry) or isinstance(_entry, (property, classmethod)):
        setattr(Tensor, _name, _entry)
_ALL_NAMES = dir(Tensor)
Tensor.__getattr__ = _refuse  # type: ignore[attr-defined]
