"""gpulab: build a neural network on any Vulkan GPU, and see inside it."""

from math import e, inf, nan, pi
from typing import TYPE_CHECKING

from gpulab import advice, autograd, distributions, errors, func, kernels, linalg, methods, models, nn, optim, utils
from gpulab.building.export import export
from gpulab.building.net import Net
from gpulab.building.source import BlockError
from gpulab.capturing import capture
from gpulab.dtypes import (
    DType,
    bfloat16,
    bool,
    finfo,
    float16,
    float32,
    get_default_dtype,
    iinfo,
    int32,
    int64,
    promote_types,
    uint8,
)
from gpulab.errors import CaptureError, DeviceError, LimitError, OutOfMemoryError, ReleasedError, ShaderError
from gpulab.extension import load_ipython_extension
from gpulab.graph import autocast, enable_grad, inference_mode, is_grad_enabled, no_grad, set_grad_enabled
from gpulab.importing import FromTorchError, from_torch
from gpulab.inspect.anomaly.detection import detect_anomaly
from gpulab.inspect.anomaly.report import AnomalyError
from gpulab.inspect.devices import device_report
from gpulab.inspect.health.gradients import GradientRecorder, gradient_report
from gpulab.inspect.model.comparison import compare
from gpulab.inspect.model.summary import summary
from gpulab.inspect.profiler.memory import memory_report, memory_stats, reset_peak_memory_stats
from gpulab.inspect.profiler.profile import profile
from gpulab.inspect.profiler.roofline import ceilings
from gpulab.inspect.profiler.watching import watch
from gpulab.inspect.values import op_functions
from gpulab.inspect.values.inspection import Inspection
from gpulab.inspect.values.keeping import values
from gpulab.inspect.values.patching import patch
from gpulab.inspect.values.statistics import describe
from gpulab.kernels import Kernel, differentiable
from gpulab.kernels.network_tuning import tune
from gpulab.ops import spelling
from gpulab.ops.arranging import (
    atleast_1d,
    atleast_2d,
    block_diag,
    broadcast_shapes,
    broadcast_tensors,
    broadcast_to,
    cartesian_prod,
    column_stack,
    diff,
    dstack,
    hstack,
    meshgrid,
    roll,
    rot90,
    select,
    t,
    tensor_split,
    tile,
    vstack,
)
from gpulab.ops.conversion import (
    BFloat16Tensor,
    BoolTensor,
    ByteTensor,
    FloatTensor,
    HalfTensor,
    IntTensor,
    LongTensor,
    clone,
    is_floating_point,
    is_tensor,
    memory_format,
    numel,
    result_type,
)
from gpulab.ops.creation import (
    arange,
    as_tensor,
    empty,
    empty_like,
    eye,
    from_numpy,
    full,
    full_like,
    linspace,
    logspace,
    ones,
    ones_like,
    tensor,
    tril_indices,
    triu_indices,
    zeros,
    zeros_like,
)
from gpulab.ops.einsum import einsum, tensordot
from gpulab.ops.elementwise.activations import relu, sigmoid, tanh
from gpulab.ops.elementwise.derived import (
    addcdiv,
    addcmul,
    clamp_max,
    clamp_min,
    copysign,
    fmax,
    fmin,
    frac,
    heaviside,
    isclose,
    isneginf,
    isposinf,
    lerp,
    nan_to_num,
    signbit,
)
from gpulab.ops.elementwise.operators import (
    abs,
    add,
    bitwise_and,
    bitwise_left_shift,
    bitwise_not,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    ceil,
    clamp,
    cos,
    div,
    eq,
    erf,
    exp,
    expm1,
    floor,
    floor_divide,
    fmod,
    ge,
    gt,
    isfinite,
    isinf,
    isnan,
    le,
    log,
    log1p,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    lt,
    masked_fill,
    maximum,
    minimum,
    mul,
    ne,
    neg,
    pow,
    reciprocal,
    remainder,
    round,
    rsqrt,
    sign,
    sin,
    sqrt,
    square,
    sub,
    trunc,
)
from gpulab.ops.elementwise.special import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    cosh,
    deg2rad,
    erfc,
    erfinv,
    exp2,
    hypot,
    log2,
    log10,
    logaddexp,
    logit,
    rad2deg,
    sinc,
    sinh,
    tan,
    xlogy,
)
from gpulab.ops.exchange import from_dlpack
from gpulab.ops.indexing.gather_scatter import flip, gather, index_select, scatter, scatter_add
from gpulab.ops.indexing.placing import (
    index_add,
    index_copy,
    index_fill,
    index_put,
    index_put_,
    masked_scatter,
    masked_select,
    scatter_reduce,
    take,
    take_along_dim,
)
from gpulab.ops.joining import cat, repeat_interleave, stack, tril, triu
from gpulab.ops.matmul.linear import matmul, outer
from gpulab.ops.matmul.precision import (
    get_float32_convolution_precision,
    get_float32_matmul_precision,
    set_float32_convolution_precision,
    set_float32_matmul_precision,
)
from gpulab.ops.norm.normalising import log_softmax, softmax
from gpulab.ops.products import addmm, addmv, baddbmm, bmm, cdist, cross, dot, inner, kron, mm, mv
from gpulab.ops.random import (
    fork_rng,
    get_rng_state,
    initial_seed,
    manual_seed,
    rand,
    rand_like,
    randint,
    randint_like,
    randn,
    randn_like,
    randperm,
    seed,
    set_rng_state,
)
from gpulab.ops.reductions import (
    all,
    allclose,
    amax,
    amin,
    any,
    argmax,
    argmin,
    equal,
    logsumexp,
    max,
    mean,
    min,
    norm,
    std,
    sum,
    var,
)
from gpulab.ops.sampling import bernoulli, multinomial, normal
from gpulab.ops.shapes import (
    chunk,
    flatten,
    movedim,
    narrow,
    permute,
    reshape,
    split,
    squeeze,
    swapaxes,
    transpose,
    unbind,
    unflatten,
    unsqueeze,
)
from gpulab.ops.sort.counting import (
    argwhere,
    bincount,
    bucketize,
    histc,
    histogram,
    isin,
    nonzero,
    searchsorted,
    unique,
    unique_consecutive,
    where,
)
from gpulab.ops.sort.scans import cummax, cummin, cumprod, cumsum, logcumsumexp
from gpulab.ops.sort.sorting import argsort, sort, topk
from gpulab.ops.statistics import (
    aminmax,
    count_nonzero,
    dist,
    kthvalue,
    median,
    nanmean,
    nansum,
    prod,
    quantile,
    std_mean,
    var_mean,
)
from gpulab.ops.strides import as_strided, diag, diag_embed, diagonal, trace
from gpulab.runs.comparing import open_runs
from gpulab.runs.record import open_run
from gpulab.runs.recorder import record, run_folder
from gpulab.runs.sweeps import sweep
from gpulab.runtime.device import counters, device_info, devices, empty_cache, fusion, shutdown, use_device
from gpulab.tensors.devices import device
from gpulab.tensors.generator import Generator, default_generator
from gpulab.tensors.tensor import Size, Tensor
from gpulab.tensors.transfer import synchronize
from gpulab.training.callbacks import Callback
from gpulab.training.checkpoints import CheckpointError
from gpulab.training.files import FormatError, load, save
from gpulab.training.fit import fit
from gpulab.training.history import History
from gpulab.training.inference import evaluate, predict

__version__ = "0.1.0"

# PyTorch's other names for these.
float, half, int, long, dtype = float32, float16, int32, int64, DType
contiguous_format, channels_last, channels_last_3d, preserve_format = memory_format
concat = concatenate = cat
clip, multiply, divide, true_divide, subtract, negative, absolute = clamp, mul, div, div, sub, neg, abs
arcsin, arccos, arctan, arctan2 = asin, acos, atan, atan2
greater, greater_equal, less, less_equal, not_equal = gt, ge, lt, le, ne
moveaxis, ravel = movedim, flatten
newaxis = None

if not TYPE_CHECKING:
    spelling.accept_spellings(globals())
    op_functions.register(globals(), Kernel, kernels.KernelOp)
    __getattr__ = errors.missing_names(globals(), advice.FOR_MODULE)
