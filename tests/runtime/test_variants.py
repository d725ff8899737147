"""The estimate of dispatches that run side by side, and the pick that follows from it."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpulab.runtime.compiler.variants import Load, Variant, Variants, microseconds, pick, with_epilogue

TIME = st.floats(0, 50)
LOADS = st.lists(st.builds(Load, st.integers(1, 40), TIME, TIME, TIME, TIME), min_size=1, max_size=4)


@given(LOADS, st.integers(1, 12))
def test_the_estimate_is_that_of_the_busiest_core(loads, cores):
    groups = [load for load in loads for _ in range(load.groups)]
    times = [
        sum(load.serial for load in own) + math.hypot(sum(load.busy for load in own), max(load.latency for load in own))
        for core in range(cores)
        if (own := groups[core::cores])
    ]
    assert microseconds(loads, cores) == pytest.approx(max(load.start for load in loads) + max(times))


@given(st.lists(LOADS, min_size=1, max_size=4), st.integers(1, 12))
def test_a_pick_is_on_offer_and_no_slower_than_the_first_choices(offers, cores):
    level = tuple(Variants(tuple(Variant((load.groups, 1, 1), (), load) for load in loads)) for loads in offers)
    picked = [variant.load for variant in pick(level, cores)]
    assert all(load in loads for load, loads in zip(picked, offers, strict=True))
    assert microseconds(picked, cores) <= microseconds([loads[0] for loads in offers], cores)


def test_dispatches_side_by_side_take_fewer_and_larger_workgroups():
    small, large = Variant((8, 1, 1), (), Load(8, 2, 1, 1, 0)), Variant((2, 1, 1), (), Load(2, 2, 2, 3, 0))
    offer = Variants((small, large))
    assert pick((offer,), cores=8) == (small,)
    assert pick((offer,) * 4, cores=8) == (large,) * 4
    assert pick((offer,) * 100, cores=8) == (large,) * 100


def test_a_long_epilogue_takes_the_variant_with_more_threads():
    few, many = (Variant((8, 1, 1), (("THREADS", n),), Load(8, 2, t, 1, 1), 4096 / n) for n, t in [(32, 1), (128, 1.5)])
    offer = Variants((few, many))
    assert [pick((with_epilogue(offer, terms),), cores=8)[0].defines for terms in (0, 5)] == [few.defines, many.defines]
