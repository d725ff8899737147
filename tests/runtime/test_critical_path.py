"""A recurrent cell costs one level a time step each way, and gives the bits that it gave in more levels."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
from gpulab.bench.case import GPULAB, Library
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler import critical_path, fusion
from gpulab.runtime.compiler.dispatch import make_node
from gpulab.runtime.compiler.expressions import is_costly, terms
from gpulab.runtime.compiler.plan import describe
from gpulab.runtime.stream import Trace
from tests.helpers import assert_close, poison_free_memory, recorded_steps, weaker_device


def gru(lib, x, h, c, weight):
    reset, update, new = zip(x.chunk(3, 1), lib.F.linear(h, weight).chunk(3, 1), strict=True)
    kept = lib.sigmoid(update[0] + update[1])
    return (1 - kept) * lib.tanh(new[0] + lib.sigmoid(reset[0] + reset[1]) * new[1]) + kept * h, c


def lstm_gates(lib, gates, c):
    i, f, g, o = gates.chunk(4, 1)
    c = lib.sigmoid(f) * c + lib.sigmoid(i) * lib.tanh(g)
    return lib.sigmoid(o) * lib.tanh(c), c


def lstm(lib, x, h, c, weight):
    return lstm_gates(lib, x + lib.F.linear(h, weight), c)


def lstm_on_a_cat(lib, x, h, c, weight):
    return lstm_gates(lib, lib.F.linear(lib.cat([x, h], 1), weight), c)


# The widths of x and of the weight's two axes, in hidden sizes.
CELLS = {gru: (3, 3, 1), lstm: (4, 4, 1), lstm_on_a_cat: (1, 4, 2)}


def arrays_for(cell, batch, hidden, steps):
    x, rows, columns = (count * hidden for count in CELLS[cell])
    rng = np.random.default_rng(0)
    shapes = (batch, steps, x), (batch, hidden), (batch, hidden), (rows, columns)
    *others, weight = (rng.standard_normal(shape, np.float32) for shape in shapes)
    return [*others, weight / np.float32(columns**0.5)]


def leaves(lib, arrays):
    return [lib.tensor(array, requires_grad=True) for array in arrays]


def unrolled(lib, cell, inputs, forward=nullcontext):
    """The states, and the gradients of the inputs."""
    xs, h, c, weight = inputs
    states = []
    with forward():
        for x in xs.unbind(1):
            h, c = cell(lib, x, h, c, weight)
            states.append(h)
    out = lib.stack(states, 1)
    return [out, *lib.autograd.grad((out * out).sum(), [xs, inputs[1], weight])]


def without_the_pass():
    runtime.current().stream.forget_plans()
    return mock.patch.object(critical_path, "shorten", lambda nodes, *_: nodes)


def assert_the_pass_keeps_bits(work):
    """Returns the results, and how many levels the pass took out."""
    runs = []
    for mode in (nullcontext, without_the_pass):
        poison_free_memory()
        with mode(), recorded_steps() as steps:
            results = work()
        runs.append((results, len({step.level for step in steps})))
    runtime.current().stream.forget_plans()
    (results, levels), (expected, old_levels) = runs
    for ours, theirs in zip(results, expected, strict=True):
        assert_close(ours.float(), theirs.float(), 0)
    return results, old_levels - levels


def scheduled(work):
    """The nodes that some work would run as. Nothing runs."""
    with runtime.current().stream.tracing(trace := Trace()):
        held = work()
    signature, _ = describe(trace.dispatches, fuse=True, specialise=True)
    del held
    nodes = [make_node(position, *call) for position, call in enumerate(signature.calls)]
    kept = {buffer for buffer, state in enumerate(signature.buffers) if state < 0}
    return fusion.schedule(nodes, kept, set(), gl.device_info().bindings, fuse=True)


def scheduled_cell(cell, batch, hidden, steps):
    inputs = leaves(GPULAB, arrays_for(cell, batch, hidden, steps))
    return scheduled(lambda: unrolled(GPULAB, cell, inputs))


def levels(nodes):
    return len({node.level for node in nodes})


def longest_load(nodes, name):
    ports = (port for node in nodes if node.call.name == name for port in node.ports if port.slot.name == "a")
    return max(len(terms(port.expressions())) for port in ports)


@pytest.fixture
def large_gpu():
    with weaker_device(kind="discrete", cores=132):
        yield


@pytest.mark.parametrize("cell", CELLS)
def test_a_time_step_costs_one_level_each_way_and_formulas_do_not_grow(cell, large_gpu):
    for batch, hidden in (32, 64), (1, 128), (13, 75):
        short, long = (scheduled_cell(cell, batch, hidden, steps) for steps in (6, 18))
        assert levels(long) - levels(short) == 2 * 12, (batch, hidden)
        for name in "linear", "linear_grad_input":
            assert longest_load(long, name) == longest_load(short, name) > 1


def test_only_small_matmuls_on_the_critical_path_recompute(large_gpu):
    small, large = scheduled_cell(gru, 32, 128, 8), scheduled_cell(gru, 1024, 256, 4)
    assert longest_load(small, "linear_grad_weight") == 1 < longest_load(small, "linear_grad_input")
    assert longest_load(large, "linear") == longest_load(large, "linear_grad_input") == 1


def test_a_large_matmul_reads_the_copy_that_was_made_for_it(large_gpu):
    x, weight = gl.empty(256, 256), gl.empty(256, 8192)
    copy, product = scheduled(lambda: x.T.contiguous() @ weight)
    assert copy.writes()[0] in product.reads()


def test_the_gradient_of_an_unbind_is_gathered_while_the_loop_runs():
    xs, h, weight = leaves(GPULAB, [np.ones(shape, np.float32) for shape in [(4, 48, 8), (4, 8), (8, 8)]])

    def gradient():
        state = h
        for x in xs.unbind(1):
            state = (x + state @ weight).tanh()
        return gl.autograd.grad(state, xs, h.detach())

    nodes = scheduled(gradient)
    cats = [node.level for node in nodes if node.call.name == "cat"]
    assert len(set(cats)) == len(cats) > 2
    assert nodes[-1].level <= 1 + max(node.level for node in nodes if node.call.name != "cat")


def test_a_matmul_names_the_ops_that_it_recomputes():
    x, weight = gl.randn(4, 16), gl.randn(8, 8)
    with recorded_steps() as steps:
        a, b = x.chunk(2, 1)
        out = gl.cat([(a[:, :4].sigmoid() * b[:, 4:]).tanh(), b[:, :4].exp()], 1) @ weight
    (step,) = steps
    assert (step.name, sorted(step.fused)) == ("matmul", ["cat", "cat", "exp", "mul", "sigmoid", "tanh"])
    assert out.isfinite().all()


def test_random_numbers_are_drawn_in_one_dispatch():
    x, weight = gl.randn(4, 8), gl.randn(8, 8)
    nodes = scheduled(lambda: ((dropped := gl.nn.functional.dropout(x, 0.5)), dropped @ weight))
    assert sum(any(map(is_costly, terms(port.expressions()))) for node in nodes for port in node.ports) == 1


def overwritten_input(lib, x, weight):
    source = x.softmax(1)
    early = source[:8].exp()
    joined = lib.empty(16, 8)
    joined[:8] = early
    source.mul_(2)
    joined[8:] = (x @ weight @ weight @ weight @ weight)[8:] * x[8:]
    return [joined @ weight, source]


def overwritten_piece(lib, x, weight):
    joined, flat = lib.empty(1, 128), x.reshape(1, -1)
    joined[:, :96] = flat[:, :96].sin()
    joined[:, 92:96] = 5
    joined[:, 96:] = flat[:, 96:].cos()
    return [joined @ flat.T]


def missing_piece(lib, x, weight):
    joined = x @ weight
    joined[:, :2], joined[:, 4:] = x[:, :2].sin(), x[:, 4:].cos()
    return [joined @ weight]


def interleaved_and_overwritten(lib, x, weight):
    out, late = lib.zeros(16, 8), x @ weight @ weight @ weight @ weight
    out[:, :3], out[:, 3:5], out[:8, 2:4] = late[:, :3], x[:, :2], x[:8, 6:]
    return [out]


@pytest.mark.parametrize("program", [overwritten_input, overwritten_piece, missing_piece, interleaved_and_overwritten])
def test_changes_in_place_keep_their_order(program):
    x, weight = torch.randn(16, 8), torch.randn(8, 8)
    inputs = gl.tensor(x), gl.tensor(weight)
    results, _ = assert_the_pass_keeps_bits(lambda: program(gl, *inputs))
    for ours, theirs in zip(results, program(torch, x, weight), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("cell", "batch", "hidden", "device"),
    [
        (gru, 3, 8, {"kind": "discrete"}),
        (gru, 3, 5, {"bindings": 12}),
        (lstm, 1, 6, {}),
        (lstm_on_a_cat, 5, 3, {}),
    ],
)
def test_cells_agree_with_pytorch(cell, batch, hidden, device):
    arrays = arrays_for(cell, batch, hidden, 3)
    expected = unrolled(Library(torch), cell, leaves(torch, arrays))
    with weaker_device(**device):
        inputs = leaves(GPULAB, arrays)
        results, saved = assert_the_pass_keeps_bits(lambda: unrolled(GPULAB, cell, inputs))
        assert saved >= 2
        for ours, theirs in zip(results, expected, strict=True):
            assert_close(ours, theirs)


def test_half_precision_keeps_its_bits_without_16_bit_storage():
    with weaker_device(without=["storage16", "storage8"]):
        inputs = leaves(GPULAB, arrays_for(gru, 3, 5, 3))
        _, saved = assert_the_pass_keeps_bits(lambda: unrolled(GPULAB, gru, inputs, gl.autocast))
        assert saved >= 2


FORMULAS = [
    lambda lib, a, b: a,
    lambda lib, a, b: lib.tanh(a) * lib.sigmoid(b),
    lambda lib, a, b: a * b[:1] + 1,
    lambda lib, a, b: lib.softmax(a, 1),
]


@settings(max_examples=15)
@given(
    pieces=st.lists(st.tuples(st.sampled_from([1, 2, 4, 6]), st.sampled_from(FORMULAS)), min_size=2, max_size=4),
    rows=st.sampled_from([1, 3, 8]),
    axis=st.sampled_from([0, 1]),
    on_the_left=st.booleans(),
)
def test_products_of_random_cats_agree_with_pytorch(pieces, rows, axis, on_the_left):
    widths = [width for width, _ in pieces]
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in [(rows, sum(widths)), (sum(widths),) * 2]]

    def run(lib, x, weight):
        h = x
        for _ in range(2):
            parts = zip(pieces, h.split(widths, 1), x.split(widths, 1), strict=True)
            made = [formula(lib, a, b) for (_, formula), a, b in parts]
            joined = lib.cat(made, 1) if axis else lib.cat([part.T for part in made]).T
            h = (joined @ weight if on_the_left else (weight @ joined.T).T) / sum(widths)
        return [h, *lib.autograd.grad(h, [x, weight], x.detach())]

    inputs = leaves(GPULAB, arrays)
    results, saved = assert_the_pass_keeps_bits(lambda: run(GPULAB, *inputs))
    assert saved >= 0
    for ours, theirs in zip(results, run(Library(torch), *leaves(torch, arrays)), strict=True):
        assert_close(ours, theirs)
