import re

import pytest

import gpulab as gl
from gpulab.kernels import check

HEAD = """layout(local_size_x = 32) in;
input float x[n]; output float y[n]; shared float s[32];
void wait() { barrier(); }
void main() {
  uint t = gl_LocalInvocationID.x, i = gl_GlobalInvocationID.x;
"""
on_a_cpu = pytest.mark.skipif(not gl.device_info().is_software, reason="an uneven barrier may hang a GPU")


def found(*lines, n=32):
    """The one problem that is about lines, and those lines, numbered as in `lines`."""
    result = check(gl.Kernel(HEAD + "\n".join([*lines, "}"])), n=n)
    (problem,) = [problem for _, problem in result.problems if problem.excerpt]
    named = [int(number) - 6 for number in re.findall(r"line (\d+)", problem.message)]
    assert {int(number) - 6 for number in re.findall(r"> +(\d+) \|", problem.excerpt)} == set(named)
    return problem, named


@on_a_cpu
@pytest.mark.parametrize(
    ("uneven", "words"),
    [
        ("if (t < 16) barrier();", "thread 0 gets here once, and thread 16 never"),
        ("for (uint j = t; j < 40; j += 32) barrier();", "thread 0 gets here twice, and thread 8 once"),
        ("if (t == 3) wait();", "calls wait, which has a barrier"),
        ("if (t < 16) barrier(); else barrier();", "thread 16 never"),
    ],
)
def test_an_uneven_barrier_is_blamed_and_not_the_first(uneven, words):
    problem, lines = found("s[t] = x[i];", "barrier();", "wait();", uneven, "barrier();", "y[i] = s[31 - t];")
    assert problem.kind == "uneven barrier" and lines == [3] and words in problem.message


@on_a_cpu
def test_the_return_before_a_barrier_is_named():
    lines = ["s[t] = 1;", "barrier();", "if (n == 0) return;", "if (i >= n) return;", "barrier();", "y[i] = s[0];"]
    problem, named = found(*lines, n=40)
    assert named == [4, 3] and "workgroup 1" in problem.message and "thread 8 never" in problem.message


def test_a_race_is_blamed_on_the_line_that_reaches_for_another_threads_cell():
    problem, lines = found(
        *("s[t] = x[i];", "barrier();", "float own = s[t];", "float next = s[(t + 1) % 32];", "own += s[t];"),
        *("s[t] = own + next;", "barrier();", "y[i] = s[t];"),
    )
    cell, reader, writer = map(
        int, re.search(r"s\[(\d+)\] in thread (\d+), which thread (\d+)", problem.message).groups()
    )
    assert lines == [3, 5] and cell == writer == (reader + 1) % 32


def test_a_reduction_without_its_barrier_is_blamed_in_its_loop():
    lines = ["s[t] = x[i];", "s[t] *= 2;", "barrier();", "for (uint gap = 16; gap > 0; gap /= 2)"]
    problem, named = found(*lines, "if (t < gap) s[t] += s[t + gap];", "float own = s[t];", "y[i] = own;")
    assert named == [4] and "writes on the same line" in problem.message


def test_workgroups_race_on_a_buffer():
    problem, lines = found("barrier();", "y[i] = 0;", "if (i == 40) y[3] = 1;", n=64)
    assert lines == [2, 1] and "writes y[3] in workgroup 1, which workgroup 0 writes" in problem.message
