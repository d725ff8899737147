"""The arithmetic of views and free ranges, against plain enumeration."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from gpulab.dtypes import float32
from gpulab.runtime.compiler.views import View, collapse, extent, positions_within, regroup, select
from gpulab.runtime.memory.ranges import FreeRanges

DIMS = st.lists(st.tuples(st.integers(1, 6), st.sampled_from([0, 1, 2, 3, 4, 6, 12, 24])), max_size=3).map(collapse)


def visited(offset, dims):
    return [offset + sum(steps) for steps in itertools.product(*([i * s for i in range(n)] for n, s in dims))]


@settings(max_examples=1500)
@given(DIMS, DIMS, st.integers(0, 5))
def test_select_and_positions_within(outer, inner, offset):
    view, elements = View(0, float32, 2, outer), visited(2, outer)
    if offset + extent(inner) <= view.count and (picked := select(view, offset, inner)):
        assert visited(picked.offset, picked.dims) == [elements[i] for i in visited(offset, inner)]
    if order := positions_within(View(0, float32, offset, inner), view):
        assert [elements[i] for i in visited(order.offset, order.dims)] == visited(offset, inner)


@settings(max_examples=1500)
@given(DIMS, DIMS, st.integers(0, 12), st.integers(0, 12))
def test_views_that_share_elements_say_so(one, other, offset, other_offset):
    if set(visited(offset, one)) & set(visited(other_offset, other)):
        assert View(0, float32, offset, one).shares_elements(View(0, float32, other_offset, other))


def test_interleaved_columns_share_nothing():
    q, k = (View(0, float32, first, ((5, 24), (8, 1))) for first in (0, 8))
    assert q.overlaps(k) and not q.shares_elements(k)


@given(DIMS, st.integers(1, 12))
def test_regroup(dims, rows):
    count = View(0, float32, 0, dims).count
    if count % rows == 0 and (groups := regroup(dims, (rows, count // rows))):
        assert [a + b for a in visited(0, groups[0]) for b in visited(0, groups[1])] == visited(0, dims)
        assert len(visited(0, groups[0])) == rows


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 3)), max_size=40))
def test_ranges_never_overlap_and_join_again(requests):
    free, taken = FreeRanges(), []
    free.give(0, 0, 100)
    for size, release in requests:
        if place := free.take(size):
            taken.append((place[1], size))
        used = [byte for start, size in taken for byte in range(start, start + size)]
        assert len(set(used)) == len(used) and max(used, default=0) < 100
        if release < len(taken):
            free.give(0, *taken.pop(release))
    for block in taken:
        free.give(0, *block)
    assert free.take_region(0, 100)
