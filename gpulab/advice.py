"""What to write in place of PyTorch's names that gpulab lacks. Any other missing name is given the nearest ones."""

from gpulab import dtypes

_HALF = "use `with gl.autocast():`, which needs no GradScaler"
_COMPLEX = "there are no complex tensors; keep real and imaginary parts in two"

FOR_LINALG = dict.fromkeys(
    ("cholesky", "det", "eig", "eigh", "eigvalsh", "inv", "inverse", "logdet", "lstsq", "pinv", "qr", "solve", "svd"),
    "there are no factorisations; use numpy.linalg on x.numpy(), which has no gradient",
)

FOR_MODULE = {
    **FOR_LINALG,
    "special": "gl itself has erf, erfc, erfinv, expm1, logit, xlogy and sinc, and expit is gl.sigmoid",
    "set_printoptions": "delete that line; for other digits, print x.numpy() under numpy.set_printoptions",
    **dtypes.LACKING,
    "DoubleTensor": dtypes.LACKING["double"],
    **dict.fromkeys(
        ("cuda", "mps", "xpu", "accelerator"),
        'every tensor is on the current Vulkan device, so write device = gl.device("cuda") with no test; for the rest '
        "there are gl.synchronize, gl.manual_seed, gl.empty_cache, gl.memory_stats and gl.device_info",
    ),
    **dict.fromkeys(
        ("backends", "use_deterministic_algorithms"),
        "delete that line: ops are always deterministic; gl.set_float32_matmul_precision and gl.tune add speed",
    ),
    **dict.fromkeys(
        ("distributed", "multiprocessing"),
        "a process trains on one device, so drop the distributed branch; gl.sweep runs many trainings side by side",
    ),
    **dict.fromkeys(("compile", "jit"), "put @gl.capture on the function that makes a step"),
    **dict.fromkeys(("complex", "polar", "view_as_complex", "view_as_real", "fft", "stft"), _COMPLEX),
    "amp": _HALF,
    "GradScaler": _HALF,
    "profiler": "use gl.profile",
    "set_default_device": "delete that line, or choose the device with gl.use_device",
    "set_default_dtype": "new tensors are float32; convert a model with half() or bfloat16()",
    "set_num_threads": "delete that line: the work runs on the device",
}

FOR_TENSOR = {
    **FOR_LINALG,
    **{name: dtypes.LACKING[name] for name in ("double", "short")},
    **dict.fromkeys(("real", "imag", "conj"), _COMPLEX),
    "is_cuda": "every tensor is on the current device, so drop the test",
    "data_ptr": "two tensors share memory if `a.storage is b.storage`",
    "resize_": "use reshape, or make a new tensor",
}
