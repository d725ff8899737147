import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpulab as gl
from gpulab.inspect.downsampling import MOST_POINTS, Downsampled
from gpulab.inspect.profiler import sampling
from gpulab.runtime import device as runtime


@pytest.fixture
def step():
    x = gl.ones(64)
    captured = gl.capture(lambda: (x.sin().sum(), x.cos()))
    captured()
    gl.synchronize()
    return captured


def test_updates_come_while_the_block_runs(step):
    seen, enough, steps = [], threading.Event(), 0

    def on_update(snapshot):
        seen.append(snapshot)
        if len(seen) == 2:
            enough.set()

    with gl.watch(on_update) as watched:
        while not enough.is_set():
            step()
            steps += 1
    last = watched.latest
    assert seen[0].counters.dispatches <= seen[1].counters.dispatches <= last.counters.dispatches
    assert last.counters.dispatches == steps * last.step.dispatches
    assert {row.name for row in last.rows} >= {"sum", "cos"}
    assert all(row.gpu_us > 0 for row in last.rows)


def test_only_a_burst_of_steps_is_observed_and_the_rest_are_counted(step):
    sampler, queue = sampling.Sampler(), runtime.current().queue
    for _ in range(3):
        for _ in range(5 * sampling.BURST):
            step()
        assert sampler not in queue.observers
        sampler.snapshot()
    assert sampler.stop().step.runs == 15 * sampling.BURST
    assert sampler not in queue.observers


def test_an_error_ends_the_watch_and_keeps_its_timings(step):
    threads = threading.active_count()
    with pytest.raises(ZeroDivisionError), gl.watch() as watched:
        step()
        raise ZeroDivisionError
    assert "cos" in str(watched)
    assert (threading.active_count(), runtime.current().queue.observers) == (threads, ())


def test_the_watch_follows_a_change_of_device():
    with gl.watch() as watched:
        gl.shutdown()
        gl.ones(4).numpy()
    assert watched.latest.counters.downloaded_bytes == 16


def test_no_rate_is_taken_over_a_moment(monkeypatch):
    sampler = sampling.Sampler()
    for seconds in (1, 2, 2.001):
        monkeypatch.setattr(sampling.time, "perf_counter", lambda seconds=seconds: sampler.started_at + seconds)
        readings = sampler.snapshot().readings
    monkeypatch.undo()
    sampler.stop()
    assert [reading.seconds for reading in readings] == pytest.approx([0, 1, 2.001])


def test_the_readings_of_a_long_run_are_bounded(monkeypatch):
    clock = iter(np.arange(10_000) * 0.25)
    sampler = sampling.Sampler()
    monkeypatch.setattr(sampling.time, "perf_counter", lambda: sampler.started_at + 0.25 + next(clock))
    snapshots = [sampler.snapshot() for _ in range(2000)]
    monkeypatch.undo()
    sampler.stop()
    seconds = [reading.seconds for reading in snapshots[-1].readings]
    assert 100 < len(seconds) <= 256
    assert (seconds[0], seconds[-1], sorted(seconds)) == (0, pytest.approx(500), seconds)


@given(st.lists(st.integers(0, 1500), min_size=1, max_size=5), st.integers(0, 10_000))
def test_a_downsampled_series_keeps_each_points_mean_and_extremes(gains, broken):
    values = np.random.default_rng(0).standard_normal(sum(gains) + 1)
    values[broken : broken + 1] = np.inf
    downsampled = Downsampled()
    for end in np.cumsum(gains) + 1:
        downsampled.follow(values[:end].tolist())
    assert len(downsampled.steps) <= MOST_POINTS
    assert downsampled.first_not_finite == (broken if broken < len(values) else None)
    padded = np.pad(values, (0, -len(values) % downsampled.width), constant_values=np.nan)
    points = np.ma.masked_invalid(padded).reshape(-1, downsampled.width)
    for ours, expected in [
        (downsampled.mean, points.mean(1)),
        (downsampled.low, points.min(1)),
        (downsampled.high, points.max(1)),
    ]:
        np.testing.assert_allclose(ours, expected.filled(np.nan), atol=1e-12)
