"""The benchmark's networks and ops, and the pipelines that a captured step needs. Nothing is allocated or run."""

import functools

import gpulab as gl
from gpulab.bench.architectures import ARCHITECTURES
from gpulab.bench.case import GPULAB, draw, outputs_of
from gpulab.bench.cases import all_cases
from gpulab.bench.training import plain_step
from gpulab.bench.workloads import HEADLINE, WIDE
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler.plan import Plan, describe
from gpulab.runtime.stream import Trace


def training(workload):
    x, y = (
        gl.zeros(array.shape, dtype=gl.float32 if array.dtype.kind == "f" else gl.int64) for array in workload.batch()
    )
    return functools.partial(plain_step(workload, workload.build(GPULAB)), x, y)


def layer(make, shape, mixed):
    model, x = make(), gl.zeros(shape, requires_grad=True)

    def step():
        with gl.autocast(mixed):
            y = model(x)
        y.float().square().mean().backward()

    return step


def row(case, inputs):
    """A row of the op table, forward and backward."""
    dtypes = [gl.tensor(array).dtype for array in draw(case.small)]
    tensors = [
        gl.zeros(each.shape, dtype=dtype, requires_grad=dtype.is_floating_point and not each.fixed)
        for each, dtype in zip(inputs, dtypes, strict=False)
    ]

    def step():
        outputs = outputs_of(case.run(GPULAB, *tensors))
        differentiable = [y for y in outputs if y.requires_grad]
        gl.autograd.backward(differentiable, [gl.zeros_like(y) for y in differentiable])
        return outputs

    return step


def greedy():
    """A kernel that keeps 300 floats through a loop, to prove that a spill is seen."""
    kernel = gl.Kernel(
        """
        input float x[count];
        output float y[count];
        void main() {
          float kept[300], total = 0;
          [[unroll]] for (uint i = 0; i < 300; i++) kept[i] = x[thread + i];
          for (uint turn = 0; turn < uint(x[0]); turn++)
            [[unroll]] for (uint i = 0; i < 300; i++) kept[i] *= kept[(i + 1) % 300];
          [[unroll]] for (uint i = 0; i < 300; i++) total += kept[i];
          y[thread] = total;
        }
        """,
        name="greedy",
    )
    return functools.partial(kernel, gl.zeros(1024))


@functools.cache
def networks():
    """For each name, a function that builds the network and returns its step."""
    found = {each.name: functools.partial(training, each) for each in HEADLINE + WIDE + ARCHITECTURES}
    layers = {
        "matmul_1024": (lambda: gl.nn.Linear(1024, 1024), (1024, 1024)),
        "matmul_4096": (lambda: gl.nn.Linear(4096, 4096), (4096, 4096)),
        "attention_64": (lambda: gl.nn.SelfAttention(512, 8, causal=True), (8, 2048, 512)),
        "attention_128": (lambda: gl.nn.SelfAttention(512, 4, causal=True), (2, 1000, 512)),
        "delta_64": (lambda: gl.nn.GatedDeltaNet2(256, 4), (8, 512, 256)),
        "delta_128": (lambda: gl.nn.GatedDeltaNet2(512, 4), (8, 512, 512)),
    }
    for name, (make, shape) in layers.items():
        found |= {name + "_mixed" * mixed: functools.partial(layer, make, shape, mixed) for mixed in (False, True)}
    return found | {f"op/{case.name}": functools.partial(row, case, case.large) for case in all_cases() if case.large}


class _Planned(Exception):
    pass


class _Collector:
    def get(self, wanted):
        raise _Planned(wanted)


def pipelines_of(build):
    device = runtime.current()
    with device.stream.tracing(Trace()):
        step = build()
    with device.stream.tracing(trace := Trace()):
        kept = step()  # noqa: F841  (or its dispatches would be dropped)
    try:
        Plan(describe(trace.dispatches, fuse=True, specialise=True)[0], device.info, _Collector())
    except _Planned as planned:
        return planned.args[0]
    raise AssertionError("the plan asked for no pipelines")
