import itertools

import numpy as np
import pytest

import gpulab as gl
from gpulab import nn
from tests.helpers import weaker_device


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.flatten, self.stem, self.norm = nn.Flatten(), nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8)
        self.drop, self.shared, self.unused = nn.Dropout(), nn.Linear(8, 8, bias=False), nn.Linear(1, 1)

    def forward(self, x):
        x = self.drop(self.norm(self.stem(self.flatten(x))))
        return x + self.shared(self.shared(x))


X = np.linspace(-1, 1, 30, dtype=np.float32).reshape(5, 2, 3)


def edges(summary):
    return {(summary.graph[source].label, node.label) for node in summary.graph for source in node.after}


def test_shapes_parameters_flops_and_memory_of_any_module():
    before = gl.counters()
    summary = gl.summary(Branching(), X, timed=False)
    assert (gl.counters() - before).dispatches == 0
    rows = {layer.name: layer for layer in summary.layers}
    assert list(rows) == ["flatten", "stem", "norm", "drop", "shared", "shared#2"]
    stem = rows["stem"]
    assert (stem.shapes, stem.parameters, stem.flops, stem.output_bytes) == (((5, 8),), 48, 2 * 5 * 6 * 8, 160)
    assert (rows["flatten"].output_bytes, stem.forward_us) == (0, None)
    assert summary.whole.parameters == 48 + 16 + 64 + 2
    assert summary.whole.flops == sum(layer.flops for layer in summary.layers) + 5 * 8
    assert "[5, 8]" in repr(summary)


def test_the_graph_follows_the_data():
    path = ["input", "flatten", "stem", "norm", "drop", "shared", "shared#2", "add"]
    assert edges(gl.summary(Branching(), X, timed=False)) == {*itertools.pairwise(path), ("drop", "add")}


def test_depth_folds_layers_into_their_containers():
    net = gl.Net(4)
    net.block("a", "Parallel(Linear(2), Linear(3))")
    net.block("b", "Linear(1)")
    branches = {("input", "a.0.0"), ("input", "a.0.1"), ("a.0.0", "cat"), ("a.0.1", "cat"), ("cat", "b.0")}
    assert edges(gl.summary(net, timed=False)) == branches
    folded = gl.summary(net, depth=1, timed=False)
    assert edges(folded) == {("input", "a"), ("a", "b")}
    assert [layer.parameters for layer in folded.layers] == [25, 6]


def test_timing_changes_nothing():
    model = Branching()
    model(gl.tensor(X)).sum().backward()

    def state():
        gradients = [p.grad.tolist() for p in model.parameters() if p.grad is not None]
        return {key: x.tolist() for key, x in model.state_dict().items()}, gradients, gl.get_rng_state()

    before = state()
    summary = gl.summary(model, X)
    assert state() == before
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())
    stem = summary.layers[1]
    assert 0 < stem.forward_us < summary.whole.forward_us
    assert 0 < stem.backward_us < summary.whole.backward_us


def test_without_an_input_there_are_only_parameters():
    summary = gl.summary(Branching().requires_grad_(False))
    assert (summary.layers[-1].name, summary.layers[-1].parameters) == ("unused", 2)
    assert (summary.trainable, summary.graph) == (0, [])


def test_a_device_without_timestamps_has_no_times():
    with weaker_device(without=["timestamps"]):
        assert gl.summary(nn.Linear(3, 2), X).whole.forward_us is None


def test_a_wrong_input_is_the_layers_own_error():
    with pytest.raises(ValueError, match="in layer stem"):
        gl.summary(Branching(), X[:, :1])
