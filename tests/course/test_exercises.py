"""Model solutions pass, and starters and typical mistakes fail for the right reason."""

import re

import numpy as np
import pytest

import gpulab as gl
from gpulab.course import Budget, Exercise, mark, open_lessons

LESSONS = open_lessons()
EXERCISES = {each.name: each for lesson in LESSONS for each in lesson.exercises}
SOLUTIONS = {each.name: lesson.solution(each) for lesson in LESSONS for each in lesson.exercises}
STARTERS = {
    "soft_sign": (0, r"y\[0\] is .* Thread 0 of workgroup 0 writes it, after reading x\[0\]"),
    "blend": (0, "Is a bounds guard missing"),
    "scale_rows": (2, "neighbouring threads are 1,024 bytes apart"),
    "moving_average": (2, "An element of x is read 7.97 times"),
    "histogram": (0, r"(reads|writes) counts\[\d+\] in thread \d+, which thread \d+ writes"),
    "row_argmax": (0, "No thread ever reads x"),
    "running_total": (2, "1,024 accesses by the busiest thread.* It is thread 0 of workgroup 0"),
    "tiled_transpose": (2, "writes y in 32 transactions a subgroup where 4 would do"),
    "tiled_matmul": (2, "98,304 reads .* An element of a is read 32 times"),
}


def changed(name, old, new):
    assert SOLUTIONS[name].count(old) == 1
    return mark(EXERCISES[name], SOLUTIONS[name].replace(old, new))


@pytest.mark.parametrize("name", EXERCISES)
def test_the_solution_passes_and_the_starter_does_not(name):
    solved = mark(EXERCISES[name], SOLUTIONS[name])
    assert solved and solved.hint is None, solved
    assert len(solved.cases) > 10
    assert EXERCISES[name].budget.label in [case.label for case in solved.cases]
    marks, hint = STARTERS.get(name, (0, "no thread writes to"))
    starter = mark(EXERCISES[name], EXERCISES[name].starter)
    assert starter.marks == marks and re.search(hint, starter.hint.message), starter


MISTAKES = {
    "no barrier after the copy": ("moving_average", "  barrier();\n", "", "race", "with no barrier"),
    "no barrier before the next tile": ("tiled_matmul", "barrier();  // all are", "//", "race", "_tile"),
    "no barrier between a scan's read and write": (
        "running_total",
        "barrier();  // all have read",
        "//",
        "race",
        "chunk",
    ),
    "return before a barrier": (
        *("moving_average", "  barrier();\n", "  if (first + t >= n) return;\n  barrier();\n"),
        *("uneven barrier", "let it stay"),
    ),
    "an empty grid": ("row_energy", "groups rows;", "groups 0 * rows;", "does not run", "starts no workgroup"),
    "a bound that is off by one": ("blend", "i >= n", "i >= n - 1", "never written", r"n=2, no thread writes y\[1\]"),
    "no bounds check": ("blend", "if (i >= n) return;", "", "out of bounds", "writes y at index 1"),
    "only rows are checked": ("squared_gaps", " || c >= columns", "", "out of bounds", "gap"),
    "bins start unset": ("histogram", "if (t < BINS) votes[t] = 0;", "", "unset shared memory", "votes"),
    "hard-coded": ("soft_sign", "float value = x[i];", "float value = 0.5;", "input not read", "ever reads x"),
    "one turn of a long row": ("scale_rows", "c += THREADS", "c += d", "never written", r"writes y\(0, 64\)"),
    "the end of a row is left out": ("row_energy", "c += THREADS", "c += d", "wrong", r"No thread reads x\(0, 128\)"),
    "the last of equals": ("row_argmax", "rival_place < place", "rival_place > place", "wrong", "should be"),
    "a maximum from zero": ("online_softmax", "top = LOWEST,", "top = 0,", "wrong|read before", "exp that overflows"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_faulty_answer_is_told_its_fault(mistake):
    name, old, new, kind, words = MISTAKES[mistake]
    result = changed(name, old, new)
    assert result.marks < 2 and result.within_budget is None
    assert re.match(kind, result.hint.kind) and re.search(words, result.hint.message), result


SLOW = {
    "read twice": ("row_energy", "value * value", "x(r, c) * x(r, c)", "has just read. Read it once"),
    "no padding": ("padded_transpose", "[TILE + 1]", "[TILE]", "32-way bank conflicts"),
    "three passes": (
        *("online_softmax", "float top = LOWEST, sum = 0;"),
        "float top = LOWEST, sum = 0;\nfor (uint c = t; c < d; c += THREADS) top = max(top, x(r, c));",
        "x is read 3 times",
    ),
    "one thread joins all pairs": (
        *("online_softmax", "if (t < gap) {\n      join(top, sum, tops[t + gap], sums[t + gap]);"),
        "if (t == 0) {\n for (uint j = gap; j < 2 * gap; j++) join(top, sum, tops[j], sums[j]);",
        "with 254 of them on line",
    ),
    "atomics on global memory": (
        *("histogram", "atomicAdd(votes[labels[i]], 1)", "atomicAdd(counts[labels[i]], 1)"),
        "counts is written 136 times",
    ),
}


@pytest.mark.parametrize("mistake", SLOW)
def test_a_right_but_wasteful_answer_loses_only_the_budget(mistake):
    name, old, new, words = SLOW[mistake]
    result = changed(name, old, new)
    assert (result.marks, result.hint.kind) == (2, "over budget") and words in result.hint.message, result
    assert result.hint.excerpt


def test_right_values_with_a_stray_read_get_one_mark():
    result = changed("soft_sign", "x[i];  //", "x[i]; if (x[i + 1] == 1e30) value = 0;  //")
    assert (result.marks, result.hint.kind) == (1, "out of bounds")


def test_the_budgets_own_size_cannot_be_skipped():
    assert changed("squared_gaps", "r >= rows ||", "rows == 30 || r >= rows ||").marks == 0


def test_results_that_were_seen_once_cannot_be_written_into_an_answer():
    exercise = Exercise(
        "double",
        "Double it",
        starter="input float x[n]; output float y[n]; y[i] = 0;",
        reference=lambda x: 2 * x,
        budget=Budget({"n": 1}, reads=1),
        sizes={"n": 1},
    )
    first, again = (mark(exercise, exercise.starter).cases[0].outputs[0].wanted.item() for _ in range(2))
    assert first == again
    assert mark(exercise, exercise.starter.replace("= 0", f"= {first}")).marks == 0


@pytest.mark.parametrize(
    "declarations",
    [
        "input float x[n]; output float16_t y[n];",
        "input float x[n]; output coherent float y[n];",
        "input float x[1]; output float y[1];",
        "input float x[n]; output float y[n], spare[n];",
    ],
)
def test_other_tensors_are_refused(declarations):
    result = mark(EXERCISES["soft_sign"], f"{declarations} float v = x[0];")
    assert (result.marks, result.hint.excerpt) == (0, "input float x[n];\noutput float y[n];")


def test_a_work_efficient_scan_fits_the_budget():
    main = """
        void main() {
          uint r = workgroup.x, t = thread;
          float carry = 0;
          for (uint first = 0; first < d; first += THREADS) {
            float value = first + t < d ? x(r, first + t) : 0;
            chunk[t] = value;
            for (uint k = 1; k < THREADS; k *= 2) {
              barrier();
              uint j = 2 * k * (t + 1) - 1;
              if (j < THREADS) chunk[j] += chunk[j - k];
            }
            barrier();
            float total = chunk[THREADS - 1];
            barrier();
            if (t == 0) chunk[THREADS - 1] = 0;
            for (uint k = THREADS / 2; k > 0; k /= 2) {
              barrier();
              uint j = 2 * k * (t + 1) - 1;
              if (j < THREADS) { float left = chunk[j - k]; chunk[j - k] = chunk[j]; chunk[j] += left; }
            }
            barrier();
            if (first + t < d) y(r, first + t) = carry + chunk[t] + value;
            carry += total;
          }
        }
    """
    exercise = EXERCISES["running_total"]
    assert (result := mark(exercise, exercise.starter.partition("void main")[0] + main)), result


def test_a_softmax_may_keep_its_pairs_in_shared_memory():
    main = """
        void main() {
          uint r = workgroup.x, t = thread;
          tops[t] = LOWEST;
          sums[t] = 0;
          for (uint c = t; c < d; c += THREADS) {
            float value = x(r, c), top = max(value, tops[t]);
            sums[t] = sums[t] * exp(tops[t] - top) + exp(value - top);
            tops[t] = top;
          }
          for (uint gap = THREADS / 2; gap > 0; gap /= 2) {
            barrier();
            if (t < gap) {
              float top = max(tops[t], tops[t + gap]);
              sums[t] = sums[t] * exp(tops[t] - top) + sums[t + gap] * exp(tops[t + gap] - top);
              tops[t] = top;
            }
          }
          barrier();
          for (uint c = t; c < d; c += THREADS) y(r, c) = exp(x(r, c) - tops[0]) / sums[0];
        }
    """
    exercise = EXERCISES["online_softmax"]
    assert (result := mark(exercise, exercise.starter.partition("void main")[0] + main)), result


def test_another_way_to_the_answer_passes():
    source = """
        #define THREADS 64
        #define TEAM 64
        #include "team.glsl"
        layout(local_size_x = THREADS) in;
        input float x[rows][d];
        output float energy[rows];
        groups rows;
        void main() {
          float sum = 0;
          for (uint c = 4 * thread; c < d; c += 4 * THREADS) { vec4 v = load4_x(workgroup.x, c); sum += dot(v, v); }
          sum = team_sum(sum);
          if (thread == 0) energy[workgroup.x] = sum;
        }
    """
    assert (result := mark(EXERCISES["row_energy"], source)), result


def test_the_last_two_solutions_are_a_layer_with_pytorchs_gradients():
    import torch

    arrays = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((2, 3, 9), (2, 3, 9), (9,))]
    ours = [gl.tensor(each + i, requires_grad=True) for i, each in enumerate(arrays)]
    x, gate, weight = theirs = [torch.tensor(each + i, requires_grad=True) for i, each in enumerate(arrays)]
    layer = gl.differentiable(*(gl.Kernel(SOLUTIONS[name], name) for name in ("gated_norm", "gated_norm_backward")))
    layer(*ours).square().sum().backward()
    (torch.rms_norm(x, [9], weight, 0.01) * torch.nn.functional.silu(gate)).square().sum().backward()
    for own, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(own.grad.numpy(), other.grad.numpy(), rtol=1e-4, atol=1e-4)
