"""Long work is cut between dispatches and inside them, and gives the same bits."""

import dataclasses
import functools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpulab as gl
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler import plan, watchdog
from gpulab.runtime.vulkan.queue import Queue
from tests.helpers import assert_close, weaker_device


@pytest.fixture
def budget(monkeypatch):
    """Sets the FLOPs of a submission."""

    def set_to(flops):
        gl.synchronize()
        monkeypatch.setattr(watchdog, "_FLOPS_PER_CORE", flops / gl.device_info().cores)
        monkeypatch.setattr(watchdog, "_DISCRETE_BUDGETS", 1)
        runtime.current().stream.forget_plans()

    with weaker_device(cores=1):
        yield set_to


def most_pieces():
    stream = runtime.current().stream
    return max(len(part.recipes) for each in stream.recent_signatures() for part in stream.plan(each).parts)


@given(st.tuples(*[st.integers(1, 40)] * 3), st.integers(1, 300), st.integers(1, 50))
def test_pieces_cover_the_grid_once_and_keep_to_the_budget(grid, budgets, cores):
    info = dataclasses.replace(gl.device_info(), kind="integrated", cores=cores)
    pieces = watchdog.pieces(grid, budgets * cores * 10**10, info)
    assert [n for piece in pieces for n in piece] == list(range(math.prod(grid)))
    assert all(len(piece) <= max(math.prod(grid) / budgets, cores) for piece in pieces)
    assert grid[0] > cores or all(piece.start % grid[0] == 0 for piece in pieces)
    assert len(pieces) <= 4 * budgets


def test_a_laptop_cuts_a_large_matmul_and_a_large_gpu_does_not():
    grid, cost = (96 * 96, 1, 1), watchdog.cost(2 * 12288**3, 12 * 12288**2)
    laptop = dataclasses.replace(gl.device_info(), kind="integrated", cores=7)
    assert len(watchdog.pieces(grid, cost, laptop)) == 54
    assert len(watchdog.pieces(grid, cost, dataclasses.replace(laptop, kind="discrete", cores=132))) == 1


def test_long_work_is_cut_into_submissions(budget):
    x, shift = gl.eye(33), gl.tensor(np.roll(np.eye(33), 1, 0))
    budget(1e5)
    before = gl.counters()
    for _ in range(7):
        x = x @ shift
    assert_close(x, np.roll(np.eye(33), 7, 0))
    assert (gl.counters() - before).submissions >= 7


def test_ops_give_the_same_bits_in_pieces(budget):
    x, weight = gl.randn(2, 2, 70, 16, requires_grad=True), gl.randn(16, 16)

    def run():
        y = gl.nn.functional.scaled_dot_product_attention(x @ weight, x, x, is_causal=True)
        return y, *gl.autograd.grad(y, x, y.detach())

    whole = [each.numpy() for each in run()]
    budget(1)
    for actual, expected in zip(run(), whole, strict=True):
        np.testing.assert_array_equal(actual.numpy(), expected)
    assert most_pieces() > 3


def test_a_folded_grid_runs_in_pieces(budget):
    gl.use_device(cores=1, groups=3)
    x = gl.arange(20_000)
    budget(1)
    assert (x * 2).tolist() == list(range(0, 40_000, 2))
    assert most_pieces() > 3


def test_a_kernel_in_pieces_sees_its_whole_grid(budget):
    kernel = gl.Kernel(
        """
        layout(local_size_x = 1) in;
        output int y[count];
        groups count;
        flops 100 * count;
        void main() {
          uvec3 whole = gl_NumWorkGroups;
          y[gl_GlobalInvocationID.x] = int(100 * gl_NumWorkGroups.x + 10 * whole.y + gl_WorkGroupID.x);
        }
        """
    )
    budget(1)
    assert kernel(count=5).tolist() == [510, 511, 512, 513, 514]
    assert most_pieces() == 5


def test_the_profiler_shows_one_dispatch_for_all_its_pieces(budget):
    a = gl.ones(130, 130)
    budget(1e5)
    with gl.profile() as profile:
        product = a @ a
    (row,) = profile.rows
    assert most_pieces() > 1 and row.flops == 2 * 130**3 and row.gpu_us > 0
    assert (product.numpy() == 130).all()


def interrupt(self):
    raise KeyboardInterrupt


def test_an_interrupt_between_submissions_loses_nothing(budget, monkeypatch):
    x, shift = gl.eye(33), gl.tensor(np.roll(np.eye(33), 1, 0))
    budget(1e5)
    for _ in range(12):
        x = x @ shift
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Queue, "_finish_oldest", interrupt)
        gl.synchronize()
    assert_close(x, np.roll(np.eye(33), 12, 0))


def test_an_interrupt_leaves_no_temporary_in_a_tensor(budget, monkeypatch):
    lodgers, lodge = {}, plan.lodge
    monkeypatch.setattr(plan, "lodge", lambda *arguments: lodgers.update(found := lodge(*arguments)) or found)
    shift, tall, kept = gl.tensor(np.roll(np.eye(64), 1, 0)), gl.eye(256, 8), gl.zeros(256, 64)
    budget(1e5)

    @gl.capture
    def step():
        kept[:] = tall @ functools.reduce(gl.matmul, [shift] * 40 + [shift[:, :8]]).T

    step(), step(), kept.zero_(), gl.synchronize()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Queue, "_finish_oldest", interrupt)
        step()
    assert lodgers
    assert_close(kept, np.eye(256, 8) @ np.roll(np.eye(64), 41, 0)[:, :8].T)


def test_steps_are_timed_apart_where_timestamps_cannot_lie_between_them():
    with weaker_device(without=["inner_timestamps"]):
        a = gl.full((40, 40), 0.5)
        gl.synchronize()
        with gl.profile() as profile:
            result = (a @ a).softmax(-1) @ a
        assert len(profile.dispatches) >= 3 and all(each.stamped and each.gpu_us > 0 for each in profile.dispatches)
        assert_close(result, np.full((40, 40), 0.5))
