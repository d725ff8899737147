"""gpulab: build a neural network on any Vulkan GPU, and see inside it."""

from gpulab import autograd, kernels, methods, models, nn, optim
from gpulab.building.export import export
from gpulab.building.net import Net
from gpulab.building.source import BlockError
from gpulab.capturing import capture
from gpulab.dtypes import DType, bfloat16, bool, float16, float32, int32, int64, uint8
from gpulab.errors import CaptureError, DeviceError, LimitError, OutOfMemoryError, ReleasedError, ShaderError
from gpulab.extension import load_ipython_extension
from gpulab.graph import autocast, enable_grad, is_grad_enabled, no_grad, set_grad_enabled
from gpulab.inspect.anomaly.detection import detect_anomaly
from gpulab.inspect.anomaly.report import AnomalyError
from gpulab.inspect.devices import device_report
from gpulab.inspect.health.gradients import GradientRecorder, gradient_report
from gpulab.inspect.model.summary import summary
from gpulab.inspect.profiler.memory import memory_report, memory_stats, reset_peak_memory_stats
from gpulab.inspect.profiler.profile import profile
from gpulab.inspect.profiler.roofline import ceilings
from gpulab.inspect.profiler.watching import watch
from gpulab.inspect.values.inspection import Inspection
from gpulab.inspect.values.statistics import describe
from gpulab.kernels import Kernel, differentiable
from gpulab.kernels.network_tuning import tune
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
    ones,
    ones_like,
    tensor,
    zeros,
    zeros_like,
)
from gpulab.ops.elementwise.activations import relu, sigmoid, tanh
from gpulab.ops.elementwise.operators import (
    abs,
    add,
    ceil,
    clamp,
    clone,
    cos,
    div,
    eq,
    erf,
    exp,
    expm1,
    floor,
    floor_divide,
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
    where,
)
from gpulab.ops.indexing.gather_scatter import flip, gather, index_select, scatter, scatter_add
from gpulab.ops.joining import cat, repeat_interleave, stack, tril, triu
from gpulab.ops.matmul.linear import matmul, outer
from gpulab.ops.norm.normalising import log_softmax, softmax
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
from gpulab.ops.shapes import (
    chunk,
    flatten,
    movedim,
    narrow,
    permute,
    reshape,
    split,
    squeeze,
    transpose,
    unbind,
    unflatten,
    unsqueeze,
)
from gpulab.ops.sort.sorting import argsort, cumsum, nonzero, sort, topk
from gpulab.runs.comparing import open_runs
from gpulab.runs.record import open_run
from gpulab.runs.recorder import record, run_folder
from gpulab.runs.sweeps import sweep
from gpulab.runtime.device import counters, device_info, devices, empty_cache, fusion, shutdown, use_device
from gpulab.tensors.devices import device
from gpulab.tensors.tensor import Tensor
from gpulab.tensors.transfer import synchronize
from gpulab.training.callbacks import Callback
from gpulab.training.checkpoints import CheckpointError
from gpulab.training.files import FormatError, load, save
from gpulab.training.fit import fit
from gpulab.training.history import History
from gpulab.training.inference import evaluate, predict

# PyTorch's other names for these.
float, half, int, long = float32, float16, int32, int64
bmm = mm = matmul
inference_mode = no_grad
