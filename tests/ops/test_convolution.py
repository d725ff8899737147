"""Each method of convolution against PyTorch, and the geometry that they share."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn
from gpulab.bench.case import Case, normal
from gpulab.bench.cases import all_cases
from gpulab.bench.cases.windows import sliding
from gpulab.ops.conv import bilinear, direct, implicit, methods, winograd
from gpulab.ops.conv import channels_last as gemm_on_pixels
from gpulab.ops.matmul import precision
from gpulab.runtime.compiler.views import extent
from tests.helpers import assert_close, recorded_steps, weaker_device
from tests.ops.test_table import check


def conv(images, weight, **options):
    return sliding(f"conv{len(weight) - 2}d", [images, weight, weight[:1]], **options)


def pooled(images, weight):
    def run(lib, *tensors):
        return lib.F.max_pool2d(lib.F.conv2d(*tensors, padding=1).relu(), 2)

    return Case("conv2d", run, [normal(*images), normal(*weight), normal(weight[0])])


def convolutions_in(steps):
    return {step.shader.removeprefix("conv/") for step in steps if step.shader.startswith("conv/")}


@pytest.fixture
def force(monkeypatch):
    def only(method):
        monkeypatch.setattr(methods, "_method", lambda *_, **__: method)

    return only


@pytest.mark.parametrize(
    ("method", "case", "shaders"),
    [
        (direct, conv((3, 10, 9, 8), (18, 5, 3, 2), stride=(1, 2), groups=2), {"direct", "direct_weights"}),
        (implicit, conv((2, 2, 6, 7), (3, 2, 2, 3), padding=2), {"tiled"}),
        (winograd, pooled((5, 13, 8, 6), (35, 13, 3, 3)), {"winograd", "winograd_filters", "winograd_weights"}),
        (
            winograd,
            conv((4, 70, 7, 9), (10, 35, 3, 3), padding=(0, 3), groups=2),
            {"winograd", "winograd_filters", "winograd_weights"},
        ),
    ],
    ids=["direct", "implicit", "winograd-even", "winograd-odd"],
)
def test_methods_in_float32(force, method, case, shaders):
    force(method)
    with recorded_steps() as steps:
        check(case)
    assert convolutions_in(steps) == shaders


@pytest.mark.parametrize(
    "case",
    [
        conv((3, 13, 8, 6), (19, 13, 3, 3), padding=1),
        conv((3, 16, 5, 71), (20, 8, 5, 2), groups=2),
        conv((1, 200, 4, 4), (9, 200, 3, 3)),
    ],
    ids=["even", "odd", "deep"],
)
def test_half_precision_takes_cooperative_matrices_where_there_are_any(case):
    with recorded_steps() as steps:
        check(case, gl.float16)
    assert ({"halo", "halo_weights"} <= convolutions_in(steps)) == bool(gl.device_info().matrix_shape("float16"))


@pytest.mark.parametrize("size", [(4, 6), (5, 3)], ids=["in_packs", "copied"])
def test_pointwise_convolutions_are_plain_products(size):
    with weaker_device(without=["cooperative_matrix"]), recorded_steps() as steps:
        check(conv((2, 70, *size), (66, 35, 1, 1), stride=size[0] - 3, groups=2))
    assert convolutions_in(steps) == set()


@pytest.fixture
def in_parts(monkeypatch):
    """lavapipe's cooperative matrices take only float16, whose two parts serve for numbers near one."""
    if not gl.device_info().matrix_shape("bfloat16"):
        monkeypatch.setattr(precision, "PART", gl.float16)


def channels_last(case):
    """The case on images that lie as NHWC."""

    def run(lib, x, *others):
        return case.run(lib, x.movedim(1, -1).contiguous().movedim(-1, 1), *others)

    return Case(case.name, run, case.small)


def transposed(images, weight, **options):
    return sliding("conv_transpose2d", [images, weight, (weight[1] * options.get("groups", 1),)], **options)


CHANNELS_LAST = {
    "plain": conv((3, 16, 5, 6), (24, 16, 3, 3), padding=1),
    "strided": conv((2, 8, 7, 6), (16, 8, 3, 3), stride=2, padding=1),
    "shortcut": conv((2, 16, 6, 5), (8, 16, 1, 1), stride=2),
    "odd": conv((2, 22, 6, 7), (14, 11, 2, 3), stride=(1, 3), dilation=(2, 1), padding=(2, 1), groups=2),
    "first_layer": conv((2, 3, 9, 8), (5, 3, 5, 5), stride=2, padding=2),
    "sequence": conv((2, 16, 19), (8, 16, 3), dilation=4, padding=4),
    "transposed": transposed((2, 16, 3, 4), (16, 8, 4, 4), stride=2, padding=1, groups=2),
}


@pytest.mark.parametrize("dtype", [gl.float16, gl.float32], ids=repr)
@pytest.mark.parametrize("name", CHANNELS_LAST)
def test_channels_last_on_cooperative_matrices(name, dtype, in_parts, force):
    if has_matrices := bool(gl.device_info().matrix_shape("float16")):
        force(gemm_on_pixels)
    with recorded_steps() as steps:
        check(channels_last(CHANNELS_LAST[name]), dtype)
    assert (convolutions_in(steps) == {"channels_last"}) == has_matrices


@pytest.mark.parametrize("dtype", [gl.float16, gl.float32], ids=repr)
@pytest.mark.parametrize(
    ("case", "shaders"),
    [
        (
            channels_last(conv((2, 22, 6, 7), (14, 11, 2, 3), dilation=(2, 1), padding=(2, 1), groups=2)),
            {"halo_weights"},
        ),
        (channels_last(CHANNELS_LAST["strided"]), {"channels_last"}),
        (sliding("conv2d", [(2, 3, 9, 8), (12, 3, 3, 3)], padding=1), {"halo_weights"}),
    ],
    ids=["odd", "strided", "first_layer_in_planes"],
)
def test_few_channels_last_are_staged_once_for_all_taps(case, shaders, dtype, in_parts):
    with recorded_steps() as steps:
        check(case, dtype)
    has_matrices = bool(gl.device_info().matrix_shape("float16"))
    assert (convolutions_in(steps) == {"halo", "halo_filters", *shaders}) == has_matrices


@pytest.mark.parametrize(
    "case",
    [
        conv((2, 12, 6, 7), (12, 1, 3, 3), padding=1, groups=12),
        conv((3, 38, 9, 10), (38, 1, 5, 4), stride=(2, 3), padding=(2, 1), dilation=(1, 2), groups=38),
        conv((2, 5, 40), (5, 1, 19), padding=9, groups=5),
        transposed((2, 6, 3, 5), (6, 1, 4, 4), stride=2, padding=1, output_padding=1, groups=6),
    ],
    ids=["plain", "every_option", "long", "transposed"],
)
@pytest.mark.parametrize("device", [{}, {"kind": "discrete", "cores": 132}], ids=["as_it_is", "as_a_gpu"])
def test_depthwise_channels_last(case, device):
    with weaker_device(**device), recorded_steps() as steps:
        check(channels_last(case))
    assert convolutions_in(steps) == {"depthwise", "depthwise_weights"}


@pytest.mark.parametrize(
    "case",
    [case for case in all_cases() if "pool" in case.op or case.op in ("batch_norm", "group_norm", "instance_norm")],
    ids=lambda case: case.name,
)
def test_pooling_and_norms_channels_last(case):
    check(channels_last(case))


@pytest.mark.parametrize("groups", [1, 8], ids=["dense", "depthwise"])
def test_large_images_that_lie_the_other_way_are_copied_once(groups, monkeypatch):
    monkeypatch.setattr(bilinear, "TILED_COUNT", 1)
    monkeypatch.setattr(bilinear, "_suits_channels_last", lambda *_: groups == 1)
    case = conv((2, 8, 6, 5), (8, 8 // groups, 3, 3), stride=2, groups=groups)
    check(case if groups == 1 else channels_last(case))
    x, weight = gl.randn(2, 8, 6, 5), gl.randn(8, 8 // groups, 3, 3, requires_grad=True)
    g = gl.randn(2, 8, 4, 3).contiguous(memory_format=None if groups == 1 else gl.channels_last)
    with gl.fusion(False), recorded_steps() as steps:
        F.conv2d(x, weight, groups=groups).backward(g)
    names = [step.name for step in steps]
    assert "channels_last" not in names
    assert names.count("copy") == (2 if groups == 1 else 1)


def test_a_strided_first_layer_gives_channels_last():
    with gl.autocast(dtype=gl.float16):
        strided, plain = (nn.Conv2d(3, 16, 2, stride)(gl.randn(2, 3, 8, 8)) for stride in (2, 1))
    has_matrices = gl.device_info().matrix_shape("float16") is not None
    assert plain.is_contiguous()
    assert strided.is_contiguous(memory_format=gl.channels_last) == has_matrices


@pytest.mark.parametrize("last", [False, True], ids=["planar", "channels_last"])
def test_a_norm_does_not_scatter_its_stores_for_a_change_of_layout(last):
    x = gl.randn(16, 64, 32, 32).contiguous(memory_format=gl.channels_last if last else None)
    gl.synchronize()
    with gl.no_grad(), recorded_steps() as steps:
        y = F.batch_norm(x, None, None, training=True).contiguous(memory_format=None if last else gl.channels_last)
    assert steps[-1].shader == "elementwise/map"
    assert_close(y, torch.nn.functional.batch_norm(torch.tensor(x.numpy()), None, None, training=True))


def test_bias_activation_and_pooling_share_the_convolutions_dispatches():
    net = nn.Sequential(nn.Conv2d(1, 5, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
    x, g = gl.randn(3, 1, 8, 6), gl.randn(3, 5, 4, 3)
    with recorded_steps() as steps:
        net(x).backward(g)
    fused = {step.name: set(step.fused) for step in steps if not step.name.endswith("_sum")}
    assert fused == {"conv2d": {"bias", "relu", "max_pool2d"}, "conv2d_grad_weight": {"max_pool2d_grad", "relu_grad"}}
    stored = [extent(binding.view.dims) for binding in steps[0].assembly.bindings if binding.writes]
    assert stored == [g.numel(), g.numel()], "only the maxima and their places, never the whole image"
    check(pooled((3, 1, 8, 6), (5, 1, 3, 3)))


def test_autocast_gives_halves_and_float32_gradients():
    layer, twin, x = nn.Conv2d(2, 3, 3), torch.nn.Conv2d(2, 3, 3), torch.randn(2, 2, 6, 5)
    layer.load_state_dict(twin.state_dict())
    with gl.autocast(dtype=gl.bfloat16):
        out = layer(gl.tensor(x))
    out.backward(gl.ones_like(out))
    twin(x).sum().backward()
    assert (out.dtype, layer.weight.grad.dtype) == (gl.bfloat16, gl.float32)
    assert_close(out, twin(x), 1e-2)
    assert_close(layer.weight.grad, twin.weight.grad)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=10)
@given(pairs(1, 9), pairs(1, 4), pairs(1, 3), pairs(0, 3), pairs(1, 2), pairs(1, 6), st.integers(1, 2))
def test_any_geometry(size, kernel, stride, padding, dilation, planes, groups):
    assume(all(n + 2 * p > (k - 1) * d for n, p, k, d in zip(size, padding, kernel, dilation, strict=True)))
    images, weight = (2, planes[0] * groups, *size), (planes[1] * groups, planes[0], *kernel)
    check(conv(images, weight, stride=stride, padding=padding, dilation=dilation, groups=groups))


@settings(max_examples=10)
@given(pairs(1, 5), pairs(1, 4), pairs(1, 3), pairs(0, 2), pairs(1, 2), pairs(0, 2), pairs(1, 5), st.integers(1, 2))
def test_any_transposed_geometry(size, kernel, stride, padding, dilation, extra, planes, groups):
    extra = [e % max(s, d) for e, s, d in zip(extra, stride, dilation, strict=True)]
    sides = zip(size, stride, kernel, dilation, padding, strict=True)
    assume(all((n - 1) * s + (k - 1) * d >= 2 * p for n, s, k, d, p in sides))
    shapes = (2, planes[0] * groups, *size), (planes[0] * groups, planes[1], *kernel), (planes[1] * groups,)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "output_padding": extra, "groups": groups}
    check(sliding("conv_transpose2d", shapes, **options))


def test_a_transposed_layer_loads_its_twin_and_takes_an_output_size():
    layer, twin = (lib.ConvTranspose2d(4, 6, 3, 2, 1, groups=2) for lib in (nn, torch.nn))
    layer.load_state_dict(twin.state_dict())
    x = torch.randn(2, 4, 3, 5)
    assert_close(layer(gl.tensor(x), output_size=(2, 6, 6, 9)), twin(x, output_size=(2, 6, 6, 9)))
    with pytest.raises(ValueError, match=r"between \[5, 9\] and \[6, 10\]"):
        layer(gl.tensor(x), output_size=(7, 9))


def test_a_batch_larger_than_a_binding():
    with weaker_device(binding_bytes=1 << 14), recorded_steps() as steps:
        arrays = [np.random.default_rng(0).standard_normal(shape) for shape in [(9, 2, 20, 20), (3, 2, 3, 3), (3,)]]
        results = []
        for lib in (gl, torch):
            tensors = [lib.tensor(array, requires_grad=True) for array in arrays]
            out = lib.nn.functional.max_pool2d(lib.nn.functional.conv2d(*tensors), 2)
            out.square().sum().backward()
            results.append([out, *(x.grad for x in tensors)])
        for actual, expected in zip(*results, strict=True):
            assert_close(actual, expected)
    assert sum(step.name == "conv2d" for step in steps) > 1


def test_a_nan_reaches_only_the_windows_over_it(force):
    force(winograd)
    x, weight = torch.randn(5, 13, 8, 6), torch.randn(35, 13, 3, 3)
    x[1, 4, 3, 2] = torch.nan
    assert_close(F.conv2d(gl.tensor(x), gl.tensor(weight), padding=1), torch.conv2d(x, weight, padding=1))


def test_an_empty_batch_has_zero_gradients():
    layer, x = nn.Conv2d(3, 4, 3, stride=2), gl.zeros(0, 3, 7, 7, requires_grad=True)
    out = layer(x)
    out.sum().backward()
    assert (out.shape, x.grad.shape) == ((0, 4, 3, 3), x.shape)
    assert not layer.weight.grad.numpy().any() and not layer.bias.grad.numpy().any()


def test_a_frozen_weight_leaves_the_bias_its_gradient():
    layer = nn.Conv1d(2, 3, 2)
    layer.weight.requires_grad_(False)
    layer(gl.randn(4, 2, 6)).sum().backward()
    assert layer.weight.grad is None and layer.bias.grad.tolist() == [20, 20, 20]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Conv2d(3, 4, 3)(gl.zeros(2, 5, 8, 8)), r"conv2d: .* \(2, 5, 8, 8\) has 5 channels.* needs 3"),
        (lambda: nn.Conv2d(3, 4, 3)(gl.zeros(8, 8)), r"\[batch, channels, height, width\].* got \(8, 8\)"),
        (lambda: nn.Conv1d(3, 4, 5, dilation=2)(gl.zeros(3, 8)), r"spans \(9,\) does not fit .* \(3, 8\)"),
        (lambda: nn.Conv2d(3, 4, 3)(gl.zeros(3, 8, 8, dtype=gl.int32)), "floating-point tensors, got .*int32"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "groups=2 must divide 3 inputs"),
        (lambda: nn.Conv2d(3, 4, (3, 3, 3)), "kernel_size must be a whole number"),
        (lambda: nn.Conv2d(3, 4, 3, stride=0), "stride must be a whole number of at least 1"),
        (lambda: nn.Conv2d(3, 4, 3, stride=2, padding="same"), "'same' needs a stride of 1"),
        (lambda: nn.Conv2d(3, 4, 3, padding_mode="mirror"), "padding_mode must be"),
        (lambda: F.conv1d(gl.zeros(2, 8), gl.zeros(3, 2, 2), gl.zeros(2)), r"bias of shape \(2,\)"),
        (lambda: F.conv2d(gl.zeros(2, 8, 8), gl.zeros(3, 2, 2)), "weight with 4 axes"),
    ],
)
def test_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
