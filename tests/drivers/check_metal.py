"""Every shader translates to Metal with SPIRV-Cross, as MoltenVK would translate it. Nothing compiles the result."""

import contextlib
import functools
import re
import subprocess

import pytest

import gpulab as gl
from gpulab import nn
from gpulab.bench.cases import all_cases
from gpulab.inspect.profiler import roofline
from gpulab.inspect.values import heatmaps, statistics
from gpulab.ops.elementwise.integers import narrow_checked
from gpulab.runtime.compiler import shaders
from gpulab.runtime.vulkan.pipelines import Pipelines, compile_glsl
from tests.drivers import mesa
from tests.drivers.compiling import describe
from tests.drivers.networks import networks, pipelines_of, row
from tests.helpers import weaker_device

# MoltenVK offers no cooperative matrices, and only devices with them take these.
NEEDS_MATRICES = {
    *("attention/layout", "conv/channels_last", "conv/halo", "conv/halo_filters", "conv/halo_weights"),
    *("delta/blocks_on_cooperative_matrices", "roofline/cooperative_matrices"),
}


def tools():
    """What neither the op table nor a network launches."""
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), gl.randn(300, 4)
    gl.fit(model, x, x[:, :1], steps=2, batch_size=8)
    with gl.detect_anomaly():
        model(x).sum().backward()
    for name in ("SGD", "Adadelta", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop"):
        getattr(gl.optim, name)(model.parameters(), 0.1).step()
    statistics.describe(x), heatmaps.heat_map(x), roofline.ceilings(), narrow_checked(gl.arange(3), "")
    gl.Kernel("input uint x[count]; output uint y[count]; y[i] = x[i];")(gl.arange(3))

    gl.models.Llama(40, 16, 1, 2, 1, hidden=16, max_tokens=16).generate([3, 1], 3, temperature=1.0)
    nn.functional.scaled_dot_product_attention(gl.ones(1, 1, 8), *[gl.ones(1, 2000, 8)] * 2).numpy()
    depthwise = nn.Conv2d(8, 8, 3, groups=8)
    depthwise(gl.ones(1, 5, 5, 8).permute(0, 3, 1, 2)).sum().backward()
    depthwise.weight.grad.numpy()


def separable():
    """On a large GPU its convolution makes more partial sums than its norm can merge."""
    net, x = nn.Sequential(nn.Conv2d(32, 32, 3, groups=32), nn.BatchNorm2d(32)), gl.zeros(64, 66, 66, 32)
    return lambda: net(x.permute(0, 3, 1, 2))


@pytest.fixture(scope="module")
def pipelines():
    found, get = [], Pipelines.get
    for registers in (51, 255):
        with weaker_device(without=["cooperative_matrix", "round_float16"], kind="integrated", registers=registers):
            for build in [*networks().values(), *(functools.partial(row, case, case.small) for case in all_cases())]:
                # Some rows read a value or outgrow this device. The first test says if a shader is missed by that.
                with contextlib.suppress(gl.CaptureError, gl.LimitError):
                    found += pipelines_of(build)
    with weaker_device(without=["cooperative_matrix"], kind="integrated", cores=256):
        found += pipelines_of(separable)
    with weaker_device(without=["cooperative_matrix"]), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Pipelines, "get", lambda self, wanted: found.extend(wanted) or get(self, wanted))
        tools()
        gl.synchronize()
    return sorted(found, key=lambda wanted: len(wanted.assembly.source))


def test_every_shader_is_among_them(pipelines):
    assert not (missing := set(shaders.names()) - {wanted.shader.name for wanted in pipelines} - NEEDS_MATRICES), (
        missing
    )


def test_they_translate(pipelines):
    """The longest form of each shader and tile, and one with each element-wise function."""
    chosen = {describe(wanted): wanted for wanted in pipelines}
    chosen |= {name: each for each in pipelines for name in re.findall(r"(?:= |, )op_(\w+)", each.assembly.source)}
    command = mesa.unpacked_command(mesa.ROOT / "usr/bin/spirv-cross")
    command += ["-", "--msl", "--msl-version", "30000", "--msl-argument-buffers"]
    sources, refused = {wanted.assembly.source: wanted for wanted in chosen.values()}, []
    for source, wanted in sources.items():
        ended = subprocess.run(command, input=wanted.shader.spirv or compile_glsl(source), capture_output=True)
        if ended.returncode or b"kernel void main0" not in ended.stdout or b"unimplemented op" in ended.stdout:
            refused.append((describe(wanted), ended.stderr.decode()))
    print(f"{len(sources)} shaders were translated")
    assert refused == []
