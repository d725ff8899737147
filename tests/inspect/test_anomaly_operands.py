"""A report speaks of the shapes, indices and names in the user's code, whatever layout the shaders work in."""

import numpy as np
import pytest

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn, optim
from tests.helpers import weaker_device
from tests.inspect.test_anomaly import NAN, caught

LAYERS = {
    "thin conv": (lambda: nn.Conv2d(3, 16, 3, padding=1), (2, 3, 9, 7)),
    "wide conv": (lambda: nn.Conv2d(32, 16, 3, 2, 1), (2, 32, 9, 7)),
    "depthwise conv": (lambda: nn.Conv2d(8, 8, 3, groups=8), (2, 8, 6, 5)),
    "conv1d": (lambda: nn.Conv1d(16, 8, 3), (2, 16, 11)),
    "transposed conv": (lambda: nn.ConvTranspose2d(16, 8, 4, 2, 1), (2, 16, 3, 5)),
    "batch norm": (lambda: nn.BatchNorm2d(8), (2, 8, 3, 5)),
    "layer norm": (lambda: nn.LayerNorm(6), (2, 5, 6)),
    "linear": (lambda: nn.Linear(6, 4), (2, 5, 6)),
    "lstm": (lambda: nn.LSTM(4, 6, batch_first=True), (2, 5, 4)),
}


@pytest.fixture(params=[{}, {"kind": "discrete", "cores": 132}], ids=["as_it_is", "as_a_gpu"], scope="module")
def device(request):
    with weaker_device(**request.param):
        yield


def spoiled(shape):
    """A tensor with one NaN, and its index."""
    generator = np.random.default_rng(len(shape))
    array, index = generator.standard_normal(shape, np.float32), tuple(map(int, generator.integers(shape)))
    array[index] = NAN
    return gl.tensor(array), index


def broken_inputs(report):
    return [(x.statistics.shape, x.worst.index) for x in report.inputs if x.statistics.nans]


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_a_nan_in_the_batch_is_found_at_its_index(device, name, is_mixed):
    make, shape = LAYERS[name]
    layer, (x, index) = make(), spoiled(shape)
    if len(shape) == 4:
        x = x.to(memory_format=gl.channels_last if is_mixed else gl.contiguous_format)
    with gl.autocast("cuda", gl.float16, enabled=is_mixed):
        assert broken_inputs(caught(lambda: layer(x))) == [(shape, index)]


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "lstm"])
def test_a_nan_in_a_weight_is_found_by_its_name(device, name):
    make, shape = LAYERS[name]
    model = nn.Sequential(nn.Identity(), make())
    model[1].weight.data, index = spoiled(model[1].weight.shape)
    report = caught(lambda: model(gl.randn(shape)))
    assert broken_inputs(report) == [(model[1].weight.shape, index)]
    assert f"[1.weight] already held NaN, first at {list(index)}" in report.hint


def test_the_result_of_a_convolution_keeps_its_channels_second(device):
    x = gl.ones(2, 32, 9, 7)
    x[1, :, 5, 4] = -1
    report = caught(lambda: F.conv2d(x, gl.ones(16, 32, 1, 1)).sqrt())
    assert (report.output.statistics.shape, report.output.worst.index) == ((2, 16, 9, 7), (1, 0, 5, 4))
    assert (report.trail[0].name, report.trail[0].statistics.shape) == ("conv2d", (2, 16, 9, 7))


def test_the_trail_ends_at_the_input_with_the_nan():
    (q, index), k = spoiled((2, 3, 5, 8)), gl.full((2, 3, 5, 8), 9.0)
    report = caught(lambda: F.scaled_dot_product_attention(q, k * 1, k))
    assert (report.op, report.trail[-1].worst.index) == ("scaled_dot_product_attention", index)


def test_an_update_of_many_weights_shows_the_one_that_failed():
    model = nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 3))
    optimizer = optim.Adam(model.parameters())
    report = caught(lambda: ((model(gl.ones(2, 6)).sum() + 1e30 * model[1].weight[2, 1]).backward(), optimizer.step()))
    owners = {x.name: x.owner for x in report.inputs}
    assert [owners[name] for name in ("gradients", "weights", "exp_avg")] == ["1.weight.grad", "1.weight", "1.weight"]
    assert (report.output.statistics.shape, report.output.worst.index) == ((3, 4), (2, 1))
