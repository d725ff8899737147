import gc

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpulab as gl
from gpulab import nn, optim
from gpulab.runtime.memory.usage import UsageLog

MIB = 1 << 20


@pytest.fixture
def baseline():
    gc.collect()
    gl.reset_peak_memory_stats()
    return gl.memory_stats()


def test_use_since_a_baseline(baseline):
    kept, dropped = gl.ones(MIB // 4), gl.ones(MIB // 2)
    assert (gl.memory_stats() - baseline).live == 3 * MIB
    del dropped
    stats = gl.memory_stats()
    assert ((stats - baseline).live, (stats - baseline).peak) == (kept.nbytes, 3 * MIB)
    assert stats.pooled >= 2 * MIB
    assert 0 < stats.device_free < stats.device_total


def test_the_peak_since_a_baseline_ignores_a_higher_one_before(baseline):
    gl.ones(MIB).numpy()
    later = gl.memory_stats()
    x = gl.ones(MIB // 4)
    gl.synchronize()
    del x
    assert gl.memory_report(later).peak_since_baseline == MIB
    assert gl.memory_report(baseline).peak_since_baseline >= 4 * MIB


def test_buffers_are_listed_by_line_with_their_holders():
    leak = [gl.ones(MIB // 4) for _ in range(3)]
    model = nn.Linear(64, 64)
    optimizer = optim.Adam(model.parameters())
    model(gl.ones(2, 64)).sum().backward()
    optimizer.step()
    report = gl.memory_report(variables=locals())
    place = next(place for place in report.places if place.holders == ("leak[…]",))
    assert (place.bytes, place.buffers, place.largest) == (3 * MIB, 3, MIB)
    assert place.cells()[-1] == "leak = [gl.ones(MIB // 4) for _ in range(3)]"
    assert {name for place in report.places for name in place.holders} >= {"model", "gradients of model", "optimizer"}
    assert sum(place.bytes for place in report.places) == report.stats.live


@given(st.lists(st.integers(0, 10**9), min_size=1, max_size=20), st.integers(1, 100))
def test_the_history_is_bounded_and_loses_no_peak(sizes, repeats):
    log = UsageLog()
    for live in [*sizes, *[0] * 10 * repeats]:
        log.begin_span(0.0)
        log.note(live, 10**9)
    assert len(log.spans()) <= 600
    assert max(span.peak for span in log.spans()) == max(sizes)
