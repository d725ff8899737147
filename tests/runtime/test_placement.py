"""Where a plan's temporaries lie."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpulab as gl
import gpulab.nn.functional as F
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler import plan, reuse
from gpulab.runtime.memory.placement import Lifetime, Vacancy, inherit, lodge, place
from tests.helpers import assert_close

LIVES = st.lists(st.tuples(st.integers(1, 8), st.integers(0, 6), st.integers(0, 4)), max_size=14).map(
    lambda drawn: {i: Lifetime(size, first, first + length) for i, (size, first, length) in enumerate(drawn)}
)


@given(LIVES)
def test_temporaries_that_live_together_never_share_memory(lives):
    sizes, places = place(lives, 10)
    for level in range(11):
        used = [
            (places[i][0], places[i][1] + byte)
            for i, life in lives.items()
            if life.first_level <= level <= life.last_level
            for byte in range(life.nbytes)
        ]
        assert len(set(used)) == len(used)
        assert all(byte < sizes[block] <= 10 for block, byte in used)


@given(LIVES, st.lists(st.tuples(st.integers(0, 1), st.integers(0, 1), st.integers(1, 9), st.integers(0, 12))))
def test_lodgers_get_bytes_of_their_own_that_stay_vacant(lives, drawn):
    vacancies, ends = [], [0, 0]
    for buffer, gap, size, until in drawn:
        vacancies.append(Vacancy(buffer, ends[buffer] + gap, ends[buffer] + gap + size, until))
        ends[buffer] += gap + size
    vacant = {(each.buffer, byte): each.until for each in vacancies for byte in range(each.start, each.end)}
    for lodger, (buffer, start) in lodge(lives, vacancies).items():
        for byte in range(start, start + lives[lodger].nbytes):
            assert vacant.pop((buffer, byte)) > lives[lodger].last_level


@pytest.mark.parametrize("use", ["overwritten", "read first", "added to", "every other row"])
def test_a_tensor_takes_lodgers_only_while_its_values_do_not_count(use, monkeypatch):
    lodgers = {}
    monkeypatch.setattr(plan, "lodge", lambda *arguments: lodgers.update(found := lodge(*arguments)) or found)
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) / 8 for shape in [(64, 64), (64, 8), (256, 8), (256, 64)]]

    def work(square, narrow, tall, kept):
        small = (square @ square @ square @ square @ narrow).T
        if use == "read first":
            small = small @ kept[:64]
        if use == "added to":
            kept += tall @ small
        elif use == "every other row":
            kept[::2] = tall[::2] @ small
        else:
            kept[:] = tall @ small

    tensors = [gl.tensor(array) for array in arrays]
    captured = gl.capture(lambda: work(*tensors))
    for _ in range(3):
        captured()
        work(*arrays)
    assert_close(tensors[-1], arrays[-1])
    assert bool(lodgers) == (use == "overwritten")


def test_an_heir_takes_over_only_what_ends_where_it_begins():
    lives = {0: Lifetime(8, 0, 1), 1: Lifetime(8, 1, 2), 2: Lifetime(8, 2, 4), 3: Lifetime(8, 3, 5)}
    remaining, owners = inherit(lives, [(1, 0, 1), (2, 1, 2), (3, 2, 3), (5, 3, 9)])
    assert (remaining, owners) == ({0: Lifetime(8, 0, 4), 3: lives[3]}, {1: 0, 2: 0})


@pytest.mark.parametrize("dtype", [gl.float32, gl.bfloat16])
@pytest.mark.parametrize("use", ["none", "read beside", "read later", "returned"])
def test_the_gradient_overwrites_logits_that_nothing_else_needs(use, dtype, monkeypatch):
    gl.manual_seed(0)
    x, weight, labels = gl.randn(67, 16), gl.randn(1001, 16, requires_grad=True), gl.randint(1001, (67,))
    labels[5] = -100

    def step():
        with gl.autocast(dtype=dtype):
            logits = F.linear(x, weight)
            loss = F.cross_entropy(logits, labels, label_smoothing=0.1)
        (gradient,) = gl.autograd.grad(loss, weight)
        logits = logits.detach()
        if use == "read beside":
            return gradient, logits.argmax(1)
        if use == "read later":
            return gradient, logits @ gradient.to(dtype)
        return gradient, logits if use == "returned" else loss.detach()

    def run():
        runtime.current().stream.forget_plans()
        captured = gl.capture(step)
        results = [each.float().numpy() for each in captured()]
        ((recording,),) = captured._recordings.values()
        (loss,) = (each for part in recording.plan.parts for each in part.steps if each.name == "cross_entropy")
        assert not re.search(r"restrict buffer \w+_(logits|gradient) ", loss.assembly.source)
        assert re.search(r"restrict buffer \w+_losses ", loss.assembly.source)
        return results, sum(recording.plan.scratch_bytes)

    monkeypatch.setattr(plan, "lodge", lambda *arguments: {})
    results, scratch = run()
    monkeypatch.setattr(reuse, "successions", lambda nodes: [])
    expected, scratch_apart = run()
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)
    assert scratch < 0.7 * scratch_apart if use == "none" else scratch == scratch_apart
