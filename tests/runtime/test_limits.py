"""Devices that are weaker than the one at hand."""

import numpy as np
import pytest

import gpulab as gl
from gpulab import nn
from gpulab.bench.cases import all_cases
from gpulab.nn import functional as F
from tests.helpers import assert_close, weaker_device
from tests.ops.test_table import check

CASES = {case.name: case for case in all_cases()}
EVERY_KIND = [CASES[name] for name in ("linear", "softmax/long_rows", "layer_norm", "sum/tall", "embedding", "sort")]


def test_more_than_65535_workgroups():
    with weaker_device(groups=65535):
        a = gl.arange(70_000).float().reshape(-1, 1, 1).expand(-1, 5, 5) % 7
        assert_close((a @ a)[:, 2, 3], 5 * (np.arange(70_000) % 7) ** 2)


def test_grids_fold_on_every_axis():
    with weaker_device(groups=6):
        for case in (*EVERY_KIND, CASES["matmul/deep"], CASES["matmul/batched"]):
            check(case)


@pytest.mark.parametrize("size", gl.device_info().subgroup_sizes)
def test_each_subgroup_size(size):
    with weaker_device(subgroup_size=size):
        for case in EVERY_KIND:
            check(case)


def test_ops_split_what_a_binding_cannot_hold():
    rng = np.random.default_rng(0)
    table, x, picks = rng.standard_normal((700, 48)), rng.standard_normal((9, 48)), [699, 0, 350, 0]
    with weaker_device(binding_bytes=1 << 15):
        weight = gl.tensor(table, requires_grad=True)
        assert_close(F.embedding(gl.tensor(picks), weight), table[picks])
        assert_close(weight * 2 + 1, table * 2 + 1)
        assert_close(weight.sum(0), table.sum(0))
        assert_close(weight.softmax(-1), np.exp(table) / np.exp(table).sum(1, keepdims=True))
        logits = F.linear(gl.tensor(x), weight)
        logits.backward(logits.detach())
        assert_close(logits, x @ table.T)
        assert_close(weight.grad, table @ x.T @ x)


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.int64])
def test_reductions_over_a_short_axis_of_more_than_a_binding(dtype):
    values = np.random.default_rng(0).integers(-9, 9, (3, 7000)).astype(dtype)
    with weaker_device(binding_bytes=1 << 15):
        x = gl.tensor(values)
        for name in ("sum", "prod", "amax", "amin"):
            assert_close(getattr(x, name)(0), getattr(np, name)(values, 0), 0, name)
        assert (x > 7).any(0).tolist() == (values > 7).any(0).tolist() and x.sum().item() == values.sum()


def test_an_op_that_cannot_split_names_the_size_and_the_limit():
    with weaker_device(binding_bytes=1 << 15):
        x = gl.arange(20_000)
        with pytest.raises(gl.LimitError, match=r"sort.* 78\.1 KiB .* 32\.0 KiB"):
            x.sort()[0].numpy()
        assert x.sum().item() == 19_999 * 10_000


def test_running_out_of_memory_loses_only_what_did_not_fit():
    with weaker_device(memory_bytes=8 << 20):
        kept = gl.arange(5)
        gl.synchronize()
        before, large, after = kept + 1, gl.ones(3 << 20), kept * 2
        dependent = large.sum()
        with pytest.raises(gl.OutOfMemoryError, match=r"no room for 12\.0 MiB.* 8\.0 MiB"):
            gl.synchronize()
        assert (before.tolist(), after.tolist()) == ([1, 2, 3, 4, 5], [0, 2, 4, 6, 8])
        with pytest.raises(gl.ReleasedError, match="never computed"):
            dependent.item()
        assert gl.counters().refused_bytes >= 12 << 20


def test_a_tensor_past_the_allocation_limit_is_refused_at_once():
    with pytest.raises(gl.OutOfMemoryError, match=r"4096\.0 GiB is too large"):
        gl.zeros(1 << 20, 1 << 20)


def test_a_loop_of_independent_work_does_not_hold_all_its_results(monkeypatch):
    monkeypatch.setattr("gpulab.runtime.compiler.fusion._MOST_OVERTAKEN", 4 << 20)
    x = gl.ones(512, 512)
    gl.reset_peak_memory_stats()
    baseline = gl.memory_stats().live
    total = sum((x + i).softmax(-1)[0].sum() for i in range(60))
    assert total.item() == pytest.approx(60)
    assert gl.memory_stats().peak - baseline < 12 << 20


@pytest.mark.parametrize("bits", [None, 24])
def test_timestamps_that_are_absent_or_wrap(bits):
    with weaker_device(**({"timestamp_bits": bits} if bits else {"without": ["timestamps"]})):
        layer, x = nn.Linear(64, 64), gl.randn(64, 64)
        with gl.profile() as profile:
            for _ in range(300):
                layer(x).numpy()
        times = [dispatch.gpu_us for dispatch in profile.dispatches]
        longest = bits and (1 << bits) * gl.device_info().timestamp_ns / 1e3
        assert len(times) >= 300
        assert all(0 <= time < longest if bits else time is None for time in times)


def test_unknown_devices_features_and_limits_are_named():
    with pytest.raises(gl.DeviceError, match="no device matches 'abacus'"):
        gl.use_device("abacus")
    with pytest.raises(ValueError, match="float17"):
        gl.use_device(without=["float17"])
    assert gl.use_device(gl.device_info().name[1:6].swapcase()) == gl.device_info()
