"""The first pass of a batch or group norm, inside the dispatch that makes its input."""

import numpy as np
import pytest
import torch

import gpulab as gl
from gpulab.bench.case import GPULAB, Library
from gpulab.ops.matmul import gemm
from gpulab.runtime.compiler import column_sums, shaders
from tests.helpers import assert_close, opened_as_a_gpu, recorded_steps

INFO = gl.device_info()
FIRST_PASSES = {"norm/channel_moments", "norm/channel_sums"}


@pytest.fixture(scope="module", autouse=True)
def as_a_gpu():
    """Only tiles that are at most four subgroups wide can sum their columns, and lavapipe's subgroups are narrow."""
    with opened_as_a_gpu(cores=8), pytest.MonkeyPatch.context() as patch:
        narrow = [tile for tile in gemm.TILES_IN_PARTS if tile.subgroup[1] <= 4 * INFO.subgroup_size]
        patch.setattr(gemm, "TILES_IN_PARTS", narrow)
        patch.setattr(gemm, "THREAD_TILES", [])
        yield


def two_layers(lib, first, second, norm):
    nn = lib.nn
    return nn.Sequential(first(nn), norm(nn), nn.ReLU(), second(nn))


def conv(*arguments, **options):
    return lambda nn: nn.Conv2d(*arguments, **{"bias": False} | options)


def batch_norm(channels):
    return lambda nn: nn.BatchNorm2d(channels)


NETWORKS = {
    "halo": ((3, 8, 9, 7), conv(8, 24, 3, padding=1), conv(24, 8, 3, padding=1), batch_norm(24)),
    "gemm": ((5, 8, 9, 7), conv(8, 32, 1, bias=True), conv(32, 8, 1), batch_norm(32)),
    "ragged": ((3, 8, 9, 7), conv(8, 14, 1), conv(14, 8, 1), batch_norm(14)),
    "strided": ((4, 8, 8, 8), conv(8, 8, 3, 2, 1), conv(8, 8, 3, 2, 1), batch_norm(8)),
    "transposed": ((3, 8, 5, 5), lambda nn: nn.ConvTranspose2d(8, 8, 2, 2, bias=False), conv(8, 8, 1), batch_norm(8)),
    "depthwise": ((3, 44, 9, 7), conv(44, 44, 3, padding=1, groups=44), conv(44, 44, 3, 2, groups=44), batch_norm(44)),
    "groups": ((3, 8, 16, 16), conv(8, 32, 1), conv(32, 8, 1), lambda nn: nn.GroupNorm(4, 32)),
}


def both(name, offset=0.0):
    """The steps that ran, and the pairs of results and gradients."""
    shape, *layers = NETWORKS[name]
    theirs, ours = two_layers(Library(torch), *layers).double(), two_layers(GPULAB, *layers)
    if offset:
        theirs[0].bias.data += offset
    ours.load_state_dict({key: gl.tensor(value.float().numpy()) for key, value in theirs.state_dict().items()})
    x = torch.randn(shape).contiguous(memory_format=torch.channels_last)
    given = gl.tensor(x.permute(0, 2, 3, 1).numpy()).permute(0, 3, 1, 2)
    expected = theirs(x.double())
    expected.sin().sum().backward()
    gl.synchronize()
    with recorded_steps() as steps:
        y = ours(given)
        y.sin().sum().backward()
    weights = [(ours[i].weight.grad, theirs[i].weight.grad) for i in (0, 1, 3)]
    return steps, [(y, expected.detach()), *weights, *zip(ours.buffers(), theirs.buffers(), strict=True)]


@pytest.mark.parametrize("most_read", [column_sums._MOST_READ, 32], ids=["direct", "merged"])
@pytest.mark.parametrize("name", NETWORKS)
def test_the_producers_take_over_both_first_passes(name, most_read, monkeypatch):
    monkeypatch.setattr(column_sums, "_MOST_READ", most_read)
    monkeypatch.setattr(column_sums, "_MERGED_AT_ONCE", 2)
    gl.runtime.device.current().stream.forget_plans()
    steps, pairs = both(name)
    assert not FIRST_PASSES & {step.shader for step in steps}
    assert sum(any(op.endswith(("_moments", "_grad_sums")) for op in step.fused) for step in steps) == 2
    for ours, theirs in pairs:
        assert_close(ours, theirs.numpy(), 5e-5)


def test_a_captured_step_learns_as_a_plain_one():
    shape, *layers = NETWORKS["gemm"]
    x, states = gl.randn(shape).contiguous(memory_format=gl.channels_last), []
    for wrap in (gl.capture, lambda step: step):
        gl.manual_seed(1)
        net = two_layers(GPULAB, *layers)
        optimizer = gl.optim.SGD(net.parameters(), 0.1)

        def step(net=net, optimizer=optimizer):
            optimizer.zero_grad()
            net(x).sin().mean().backward()
            optimizer.step()

        step = wrap(step)
        with recorded_steps() as steps:
            for _ in range(3):
                step()
        assert not FIRST_PASSES & {each.shader for each in steps}
        states.append(net.state_dict())
    for name, value in states[0].items():
        assert_close(value, states[1][name].numpy())


def test_an_offset_costs_the_variance_no_accuracy():
    steps, pairs = both("gemm", offset=1000)
    assert not FIRST_PASSES & {step.shader for step in steps}
    variance, expected = pairs[-2]
    np.testing.assert_allclose(variance.numpy(), expected.numpy(), rtol=1e-5)


def test_an_input_that_changes_in_between_is_read_again():
    layer, x = gl.nn.Conv2d(8, 16, 1, bias=False), gl.randn(4, 8, 6, 6)
    gl.synchronize()
    maps = layer(x).detach()
    maps[1:3] += 5
    y = gl.nn.functional.batch_norm(maps, None, None, training=True)
    assert_close(y, torch.nn.functional.batch_norm(torch.tensor(maps.numpy()), None, None, training=True).numpy())


def test_every_shader_that_offers_is_tested():
    offering = {name for name in shaders.names() if "sums_columns" in shaders.load(name).declared.patterns}
    assert offering == {"matmul/tiled", "conv/channels_last", "conv/halo", "conv/depthwise"}
