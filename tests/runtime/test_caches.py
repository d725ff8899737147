"""What is remembered stays bounded, and what is in use stays remembered."""

from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

import gpulab as gl
from gpulab import nn
from gpulab.runtime import device as runtime
from gpulab.runtime.cache import WeighedCache


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 12))))
def test_a_cache_keeps_the_most_recently_used_that_fit(uses):
    cache, expected = WeighedCache(10), {}
    for key, weight in uses:
        assert cache.get(key) == expected.get(key)
        expected[key] = expected.pop(key, None) or cache.add(key, weight, weight)
        while sum(expected.values()) > 10 and len(expected) > 1:
            del expected[next(iter(expected))]
        assert (cache.newest_first(), cache.weight) == (list(expected)[::-1], sum(expected.values()))


def test_long_programs_of_ever_new_lengths_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(runtime.current().queue._idle, "capacity", 1000)
    x, maps = gl.zeros(1), []
    with gl.fusion(False):
        for length in range(200, 230):
            for _ in range(length):
                x = x + 1
            gl.synchronize()
            maps.append(Path("/proc/self/maps").read_text().count("\n"))
    assert x.item() == sum(range(200, 230))
    assert runtime.current().queue._idle.weight <= 1000
    assert maps[-1] - maps[9] < 1000


def test_a_number_that_keeps_changing_needs_no_new_plans():
    x, stream, plans = gl.ones(3), runtime.current().stream, []
    for i in range(40):
        assert (x * (i / 8)).tolist() == [i / 8] * 3
        plans.append(stream.plan(stream.recent_signatures()[0]))
    assert len(set(plans[20:])) == 1


def test_indexing_a_module_list_does_not_search_it():
    layers = nn.ModuleList(nn.Identity() for _ in range(3))
    assert layers._gl_entries() is layers._gl_entries()
    layers[1] = new = nn.ReLU()
    assert layers[1] is new and layers.append(new)[-1] is new
