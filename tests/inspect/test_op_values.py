"""`gl.values` and `gl.patch`."""

import gc
import inspect
import threading
import weakref

import numpy as np
import pytest
import torch

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn
from gpulab.inspect.values.op_functions import op_functions
from gpulab.utils.checkpoint import checkpoint
from tests.helpers import assert_close


def attend(lib, x, weight, change=lambda weights: weights):
    q, k, v = (x @ weight).reshape(2, 3, 3, 2, 2).permute(2, 0, 3, 1, 4)
    scores = q @ k.mT / 2
    weights = lib.softmax(scores, -1)
    return change(weights) @ v, scores, weights


def pair(*shape, seed=0):
    array = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return gl.tensor(array, requires_grad=True), torch.tensor(array, requires_grad=True)


def names(seen):
    return [op.name for op in seen.ops]


def small_net():
    gl.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4)), gl.randn(3, 4)


def test_values_and_gradients_are_those_of_pytorch():
    (x, their_x), (w, their_w) = pair(2, 3, 4), pair(4, 12, seed=1)
    with gl.values() as seen:
        out = attend(gl, x, w)[0]
    out.square().sum().backward()
    theirs, scores, weights = attend(torch, their_x, their_w)
    gradients = torch.autograd.grad(theirs.square().sum(), [scores, weights])
    for label, value, gradient in zip(["div", "softmax"], [scores, weights], gradients, strict=True):
        assert_close(seen[label].value, value)
        assert_close(seen[label].grad, gradient)
    assert seen.attention == [seen["softmax"]]
    assert (seen["softmax"].code, seen["softmax"].file) == ("weights = lib.softmax(scores, -1)", __file__)
    assert [op.name for op in seen.ops if op.line == seen["div"].line] == ["mT", "matmul", "div"]


@pytest.mark.parametrize("recording", [True, False])
def test_an_op_is_what_was_called(recording):
    x, held = gl.randn(3, 4, requires_grad=True), F.normalize
    with gl.values() as seen, gl.set_grad_enabled(recording):
        y = held(x).contiguous().T
        (y.max(0).values > 0).sum()
        y.softmax(-1)
    assert [op.label for op in seen.ops] == ["normalize", "T", "max[0]", "max[1]", "gt", "sum", "softmax"]
    assert not seen.attention
    assert_close(seen["T"].value, y)
    assert seen["max[1]"].value.tolist() == y.argmax(0).tolist()


def test_a_kept_value_never_changes():
    with gl.values() as seen:
        x = gl.ones(2, 2)
        row = x[0]
        x += 1
        row[1] = 5
    x.zero_()
    expected = [[[1, 1], [1, 1]], [1, 1], [[2, 2], [2, 2]], [2, 5]]
    assert [op.value.tolist() for op in seen.ops] == expected
    assert names(seen) == ["ones", "get_item", "add_", "set_item"]


def test_filters():
    net = nn.Sequential({"blocks": nn.Sequential(*[small_net()[0] for _ in range(11)]), "last": nn.Tanh()})
    x = gl.randn(3, 4)
    with gl.values() as everything:
        net(x)
    for options, layers in [
        ({"layer": "blocks.1"}, ["blocks.1.0", "blocks.1.1", "blocks.1.2"]),
        ({"layer": [net.blocks[2], "last"], "name": ["relu", "tan*"]}, ["blocks.2.1", "last"]),
        ({"layer": "blocks.1*.2"}, ["blocks.1.2", "blocks.10.2"]),
    ]:
        with gl.values(**options) as seen:
            net(x)
        assert [op.layer for op in seen.ops] == [op.layer for op in everything.select(**options)] == layers
    with pytest.warns(UserWarning, match="No op fits the filter. Names: linear, relu, tanh"), gl.values(name="Tanh"):
        net(x)


def test_the_budget_bounds_what_is_held():
    x = gl.randn(256, requires_grad=True)
    with pytest.warns(UserWarning, match="2 of 5 values did not fit"), gl.values(budget=4 * 1024) as seen:
        (x * 2).reshape(16, 16).exp().sin().sum().backward()
    assert [op.is_kept for op in seen.ops] == [True, True, False, False, True]
    held = {x.storage for op in seen.ops if op.is_kept for x in (op.value, op.grad)}
    assert sum(storage.nbytes for storage in held) == seen.nbytes <= seen.budget
    with pytest.raises(LookupError, match="exp did not fit the budget"):
        _ = seen["exp"].value


def test_a_patch_is_differentiated_twice_as_in_pytorch():
    (x, their_x), (w, their_w), (gate, their_gate) = pair(2, 3, 4), pair(4, 12, seed=1), pair(2, 1, 1, seed=2)
    with gl.values(name="softmax") as seen, gl.no_grad():
        attend(gl, x, w)
    with gl.patch(seen.ops[0], lambda weights: weights.mul_(gate)) as patch:
        attend(gl, x, w)
        ours = attend(gl, x, w)[0]
        (slope,) = gl.autograd.grad(ours.square().sum(), x, create_graph=True)
    theirs = attend(torch, their_x, their_w, lambda weights: weights * their_gate)[0]
    (their_slope,) = torch.autograd.grad(theirs.square().sum(), their_x, create_graph=True)
    slope.square().sum().backward()
    their_slope.square().sum().backward()
    assert patch.calls == 2
    assert_close(ours, theirs)
    assert_close(gate.grad, their_gate.grad)


class Doubling(nn.Module):
    def forward(self, x, times):
        for _ in range(times):
            x = x * 2
        return x


def test_a_patch_finds_the_same_turn_of_a_loop_in_the_same_module():
    net, other, x = Doubling(), Doubling(), gl.ones(1)
    with gl.values() as seen:
        net(x, 3)
    with gl.patch(seen.ops[1], lambda value: value + 1):
        assert [net(x, 3).item(), net(x, 2).item(), other(x, 3).item(), net(x, 4).item()] == [10, 5, 8, 20]
    with gl.values() as seen:
        net.forward(x, 3)
    with gl.patch(seen.ops[1], lambda value: value + 1):
        assert [net.forward(x, 3).item(), net.forward(x, 3).item()] == [10, 10]


def test_patches_combine_and_values_shows_their_result():
    net, x = small_net()
    with gl.values() as clean:
        expected = net(x)
    first, relu, _ = clean.ops
    before = first.value.numpy()
    with gl.values() as seen, gl.patch(first, lambda _: first.value), gl.patch(relu, lambda value: value * 2):
        out = net(-x)
    assert_close(out, 2 * expected - net[2].bias)
    assert_close(seen["1:relu"].value, 2 * relu.value)
    np.testing.assert_array_equal(first.value.numpy(), before)  # the ReLU after it works in place


def test_backward_goes_through_a_patched_op_that_works_in_place():
    net, x = small_net()
    with gl.values(name="relu") as seen:
        expected = gl.autograd.grad(net(x).sum(), net[0].weight)[0]
    with gl.patch(seen.ops[0], lambda value: -3 * value):
        loss = checkpoint(net, x).sum()
    assert_close(gl.autograd.grad(loss, net[0].weight)[0], -3 * expected)


def test_a_patched_view_leaves_its_base_alone_but_can_be_written_through():
    def run(x):
        y = x * 1
        row = y[0]
        before = y.sum() + 100 * row.sum()
        F.relu(row, inplace=True)
        return before, y

    x = gl.tensor([[1.0, -2.0], [-3.0, 4.0]], requires_grad=True)
    with gl.values(name="get_item") as seen:
        run(x)
    with gl.patch(seen.ops[0], lambda row: 2 * row):
        before, y = run(x)
    assert (before.item(), y.tolist()) == (-200, [[2, 0], [-3, 4]])
    assert gl.autograd.grad(y.sum(), x)[0].tolist() == [[2, 0], [1, 1]]


def test_the_nan_hunt_works_under_a_patch():
    net, x = small_net()
    with gl.values() as seen:
        net(x)
    with pytest.raises(gl.AnomalyError) as error, gl.patch(seen.ops[0], gl.sqrt), gl.detect_anomaly():
        net(x).sum().item()
    assert (error.value.report.name, error.value.report.layer) == ("sqrt", "0")


def test_captured_steps_follow_both():
    net, x = small_net()
    step = gl.capture(gl.no_grad(net.__call__))
    expected = [step(x).numpy() for _ in range(3)][-1]
    with gl.values() as seen:
        step(x)
    with gl.patch(seen["2:linear"], gl.zeros_like):
        assert not step(x).numpy().any()
    replays = step.replays
    assert_close(step(x), expected)
    assert step.replays == replays + 1

    @gl.capture
    def inside(x):
        with gl.patch(seen["1:relu"], gl.zeros_like), gl.values(name="linear") as kept:
            return net(x), kept.ops[0].value

    with pytest.warns(UserWarning, match="it calls gl.values or gl.patch"):
        for scale in (1, 2, 3):
            out, hidden = inside(x * scale)
            assert_close(out, net[2].bias.expand(3, 4))
            assert_close(hidden, net[0](x * scale))


@pytest.mark.parametrize("half", [False, True])
def test_fused_attention_shows_its_weights_and_takes_others(half):
    (q, their_q), (k, their_k), (v, their_v) = pair(1, 4, 3, 8), pair(1, 2, 5, 8, seed=1), pair(1, 2, 5, 8, seed=2)

    def run():
        with gl.autocast(half, gl.float16):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    with gl.values() as seen:
        out = run()
    out.float().sum().backward()
    scores = their_q @ their_k.repeat_interleave(2, 1).mT / 8**0.5
    weights = scores.masked_fill(torch.ones(3, 5).triu(1).bool(), -torch.inf).softmax(-1)
    spread, tolerance = their_v.repeat_interleave(2, 1), 3e-3 if half else 1e-5
    assert names(seen) == ["attention_weights", "scaled_dot_product_attention"] and out.dtype is run().dtype
    assert_close(out, run(), tolerance)
    assert_close(seen.attention[0].value, weights, tolerance)
    if not half:  # the first steps in float16 overflow, until the loss scale has come down
        assert_close(seen.attention[0].grad, torch.autograd.grad((weights @ spread).sum(), weights)[0])
    with gl.patch(seen.attention[0], lambda weights: weights.flip(1)):
        assert_close(run(), weights.flip(1) @ spread, tolerance)


def test_attention_stays_fused_where_its_weights_do_not_fit():
    layer, x = nn.SelfAttention(16, 2), gl.randn(1, 5, 16)
    with pytest.warns(UserWarning, match="did not fit"), gl.values(name="attention_weights", budget=0) as seen:
        out = layer(x)
    np.testing.assert_array_equal(out.numpy(), layer(x).numpy())
    assert [op.shape for op in seen.ops] == [(1, 2, 5, 5)]


@gl.no_grad()
def test_a_patch_of_attention_holds_with_a_cache():
    layer, x = nn.SelfAttention(16, 2, num_kv_heads=1), gl.randn(2, 5, 16)
    with gl.values() as seen:
        layer(x)
    keep = gl.tensor([1.0, 0.0])
    with gl.patch(seen["attention"], lambda heads: heads * keep[:, None]):
        expected = layer(x)
    assert not gl.allclose(expected, layer(x))
    with gl.patch(seen["attention_weights"], lambda weights: weights * keep[:, None, None]):
        cache = layer.new_cache(2, 8)
        assert_close(gl.cat([layer(part, cache) for part in x.split([2, 2, 1], 1)], 1), expected)


class Theirs(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.change = torch.nn.Parameter(pair(4, 12)[1]), lambda weights: weights
        self.encoder = torch.nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True)

    def forward(self, x):
        x = self.encoder(x + torch.arange(4))
        return attend(torch, x, self.weight, self.change)[0]


def test_an_imported_model_shows_the_ops_of_its_source():
    torch.manual_seed(0)
    theirs, (x, their_x) = Theirs(), pair(2, 3, 4)
    ours = gl.from_torch(theirs, (their_x,))
    passes = []
    for _ in range(2):
        with gl.values() as seen:
            ours(x).sum().backward()
        passes.append([op.label for op in seen.ops])
    assert passes[0] == passes[1]
    fused, by_hand = seen.attention
    assert (fused.layer, fused.shape) == ("encoder.self_attn", (2, 2, 3, 3))
    assert by_hand.code == "weights = lib.softmax(scores, -1)" and by_hand.grad is not None
    assert_close(by_hand.value, attend(torch, theirs.encoder(their_x + torch.arange(4)), theirs.weight)[2])
    theirs.change = torch.tril
    with gl.patch(by_hand, gl.tril):
        assert_close(ours(x), theirs(their_x))


class Cube(gl.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * x * x


def test_layers_functions_and_kernels_are_one_op_each():
    x = gl.randn(2, 4, 4)
    twice = gl.Kernel("input float x[n]; output float y[n]; y[i] = 2 * x[i];", name="twice")
    layers = nn.Conv1d(4, 2, 3), nn.BatchNorm1d(4), nn.Dropout(), nn.GRU(4, 4), Cube.apply, twice
    with gl.values() as seen:
        for layer in layers:
            layer(x)
    expected = ["conv1d", "batch_norm", "dropout", "gru[0]", "gru[1]", "Cube", "twice"]
    assert [op.label.lower() for op in seen.ops if op.dtype is gl.float32] == [label.lower() for label in expected]


def test_nothing_is_left_behind_and_other_threads_are_not_seen():
    codes = {function: function.__code__ for function in op_functions()}
    signature, (net, x) = inspect.signature(F.linear), small_net()
    with pytest.raises(ValueError, match="linear"), gl.values() as seen:
        assert inspect.signature(F.linear) == signature
        thread = threading.Thread(target=net, args=(x,))
        thread.start()
        thread.join()
        result = weakref.ref(net(x))
        net(x.T)
    assert names(seen) == ["linear", "relu", "linear", "T"]
    assert all(function.__code__ is code for function, code in codes.items())
    model, net = weakref.ref(net), None
    del thread
    gc.collect()
    assert result() is None and model() is None


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda value: None, TypeError, "0:linear must return a tensor, not None"),
        (lambda value: value[0], ValueError, r"was given shape \(3, 4\), but returned \(4,\)"),
        (0.0, TypeError, "expected a function of the value"),
    ],
)
def test_a_bad_patch_says_so(function, error, message):
    net, x = small_net()
    with gl.values() as seen:
        net(x)
    with pytest.raises(error, match=message), gl.patch(seen.ops[0], function):
        net(x)
    with pytest.raises(RuntimeError, match="did not run in this block"), gl.patch(seen.ops[0], gl.zeros_like):
        small_net()[0](x)
