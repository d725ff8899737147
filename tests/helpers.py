"""What the tests share: comparing with a reference, and seeing what ran."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

import gpulab as gl
from gpulab.ops.matmul import precision
from gpulab.runtime import device as runtime
from gpulab.runtime.stream import Trace
from gpulab.runtime.vulkan import pipelines
from gpulab.tuning import chooser

# Relative to the largest reference value: a few roundings of each type.
ROLLED = "[[unroll]]", "[[dont_unroll]]"
TOLERANCE = {gl.float32: 2e-5, gl.float16: 4e-3, gl.bfloat16: 3e-2}


def values(x):
    return (x.detach().double() if isinstance(x, torch.Tensor) else x).numpy() if hasattr(x, "numpy") else np.asarray(x)


def assert_close(actual, expected, tolerance=TOLERANCE[gl.float32], what=""):
    """Shapes and non-finite values agree exactly; the rest, to `tolerance` times the largest expected value."""
    actual, expected = values(actual).astype(np.float64), values(expected).astype(np.float64)
    assert actual.shape == expected.shape, f"{what}: shape {actual.shape}, expected {expected.shape}"
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, err_msg=what)


def poison_free_memory():
    """Leaves NaN where the next tensors will lie, so that an element that no shader writes shows."""
    gl.synchronize()
    poison = [gl.full((1 << size,), float("nan")) for size in (22, 18, 14, 14, 10, 10, 10, 6, 6, 6, 6)]
    gl.synchronize()
    del poison


class _StepRecorder:
    def __init__(self):
        self.steps = []

    def wants_each_step(self, plan):
        return False

    def observe(self, execution):
        self.steps += execution.steps


@contextmanager
def recorded_steps():
    """The dispatches that run inside, as a list that is filled on leaving."""
    gl.synchronize()
    queue, recorder = runtime.current().queue, _StepRecorder()
    queue.observers += (recorder,)
    try:
        yield recorder.steps
        runtime.synchronize()
    finally:
        queue.observers = queue.observers[:-1]


def questions_of(work, kernel=None):
    """The kernels and problems that the chooser is asked about. Nothing runs."""
    with chooser.questions() as asked, runtime.current().stream.tracing(Trace()):
        work()
    return [question for question in asked if kernel in (None, question[0])]


@contextmanager
def opened_as_a_gpu(cores=132, **restrictions):
    """Takes the paths that are for GPUs, and splits float32 into parts that this device's matrices take."""
    info, compile_glsl = gl.device_info(), pipelines.compile_glsl
    with weaker_device(kind="discrete", cores=cores, **restrictions), pytest.MonkeyPatch.context() as patch:
        patch.setattr(precision, "PART", gl.bfloat16 if info.matrix_shape("bfloat16") else gl.float16)
        if info.is_software:  # unrolled cooperative matrices take it minutes to compile; the hint changes no result
            patch.setattr(pipelines, "compile_glsl", lambda text: compile_glsl(text.replace(*ROLLED)))
        yield


@contextmanager
def weaker_device(**restrictions):
    """Reopens the device with features off or limits lowered. Tensors do not cross the border."""
    try:
        yield gl.use_device(**restrictions)
    finally:
        gl.use_device()
