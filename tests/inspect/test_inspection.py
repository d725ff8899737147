import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn, optim
from gpulab.inspect.values.slicing import ROLES, Slicing
from tests.helpers import assert_close

NAN, INF = float("nan"), float("inf")


@settings(max_examples=25)
@given(st.lists(st.integers(1, 5), max_size=5), st.data())
def test_any_frame_cuts_what_its_indices_say(shape, data):
    values = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    slicing = Slicing.of(tuple(shape))
    for axis in data.draw(st.lists(st.integers(0, len(shape) - 1), max_size=4)) if shape else ():
        slicing = slicing.with_role(axis, data.draw(st.sampled_from(ROLES)))
        slicing = slicing.with_range(axis, data.draw(st.integers(-1, 6)), data.draw(st.integers(-1, 6)))
    cut = slicing.cut(gl.tensor(values))
    assert cut.numel() == eval(f"values{slicing}").size if shape else cut.shape == (1, 1)
    for *tile, row, column in np.ndindex(cut.shape):
        index = slicing.index(tile, row, column)
        assert values[index] == cut.offset + np.dot((*tile, row, column), cut.strides)
        assert slicing.position(index) == (*tile, row, column)


def test_filters_and_channels_start_as_grids():
    assert str(Slicing.of((64, 8, 3, 3))) == "[0:16, :, :, :]" and Slicing.of((64, 8, 3, 3)).grid == (16, 8)
    assert str(Slicing.of((64, 8, 4, 4), batched=True)) == "[0, :, :, :]"
    assert [axis.role for axis in Slicing.of((64, 8, 1, 1)).axes] == ["rows", "columns", "index", "index"]


def test_zooming_down_to_bits_downloads_little():
    x = gl.zeros(2, 600, 900)
    x[1, 400, 7], x[0, 3, 3] = -INF, 5
    look, before = gl.Inspection(x), gl.counters()
    assert look.panes(8, 8)[0].heat_map.negative_infinities[1, 5, 0] == 1
    look.zoom(0, slice(2, 5), slice(None, 4))
    (pane,) = look.panes()
    assert (pane.sliced.maximum, pane.sliced.non_finite, pane.whole.non_finite) == (5, 0, 1)
    look.find_worst()
    assert "[1, 400, 7] = -inf  0xFF800000" in str(look)
    assert (gl.counters() - before).downloaded_bytes < x.nbytes / 50
    with pytest.raises(IndexError, match="index 2 is out of range for axis 0"):
        look.zoom(2)
    assert "16777217" in str(gl.Inspection([2**24 + 1, 3]))


def test_a_difference_and_a_gradient():
    look = gl.Inspection([[1, -INF], [3, 4]], gl.tensor([[0.5, -INF], [3, 6]]).half())
    assert look.panes()[2].heat_map.mean.tolist() == [[0.5, 0], [0, -2]]
    with pytest.raises(ValueError, match=r"equal shapes, got \(2,\) and \(3,\)"):
        gl.Inspection(gl.ones(2), gl.ones(3))
    with pytest.raises(TypeError, match="not str"):
        gl.Inspection("weights")
    x = gl.tensor([1.0, 2.0], requires_grad=True)
    (x * x).sum().backward()
    look = gl.Inspection(x)
    look.show_gradient()
    assert look.panes()[1].heat_map.mean.tolist() == [[2, 4]]


def test_everything_in_a_network():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.BatchNorm1d(8))
    x, y, optimizer = gl.randn(32, 8), gl.randint(0, 8, (32,)), optim.AdamW(model.parameters())
    gl.fit(model, x, y, optimizer=optimizer)
    look = gl.Inspection(model, x, y, optimizer=optimizer)
    contents = look.contents
    assert_close(contents["activation", "0"], model[0](x))
    assert_close(contents["exp_avg_sq", "0.weight"], optimizer.state[model[0].weight]["exp_avg_sq"])
    assert_close(contents["buffer", "2.running_mean"], model[2].running_mean)
    (expected,) = gl.autograd.grad(F.cross_entropy(model(x), y), [model[0].weight])
    look.show_gradient()
    assert_close(look.panes()[1].heat_map.mean, expected)
    look.select("activation", "1")
    assert look.titles == ["1 activation", "1 activation gradient"]
    with pytest.raises(KeyError, match=r"no activation 'one'; there are: input, 0, 1, 2, output"):
        look.select("activation", "one")


def test_it_opens_where_the_nan_begins():
    class Log(nn.Module):
        def forward(self, x):
            return x.log()

    model = nn.Sequential(nn.Linear(8, 8), Log(), nn.Linear(8, 8))
    assert gl.Inspection(model, gl.randn(32, 8)).key == ("activation", "1")
    assert gl.Inspection(model, gl.full((32, 8), NAN)).key == ("activation", "input")
    assert "Give a batch" in str(gl.Inspection(model))
