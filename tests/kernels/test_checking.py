import numpy as np
import pytest

import gpulab as gl
import gpulab.nn.functional as F
from gpulab.kernels import check
from gpulab.kernels.verdicts import Verdict
from tests.kernels.sources import NAIVE, SAXPY, SCALE, TILED


def faults(result):
    assert not result
    return {problem.kind: str(problem) for _, problem in result.problems}


@pytest.mark.parametrize("source", [NAIVE, TILED])
def test_right_products_pass_at_awkward_sizes(source):
    result = check(gl.Kernel(source, "product"), np.matmul)
    assert result, result
    assert {"m=1 k=1 n=1", "m=65 k=63 n=47", "m=3 k=1031 n=1"} <= {case.label for case in result.cases}
    assert repr(result).startswith("product passes all 11 cases; the largest error is ")


@pytest.mark.parametrize(
    "reference",
    [lambda a, x: a * x, lambda v, gain: gain * v, lambda x, a: x.mul(a), gl.mul, lambda x, a: {"y": a * x}],
)
def test_a_reference_takes_arrays_or_tensors_by_name_or_in_order(reference):
    kernel = gl.Kernel(SCALE)
    assert check(kernel, reference, n=[1, 70], a=-3.0)
    assert not check(gl.Kernel(SCALE.replace("a * x[i]", "a * x[i] * 1.001")), reference, n=70)


def test_a_reference_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match=r"c has shape \(2, 3\), but the reference gives \(3, 2\)"):
        check(gl.Kernel(NAIVE), lambda a, b: (a @ b).T, m=2, n=3, k=4)
    with pytest.raises(ValueError, match="writes y, so the reference must return one array"):
        check(gl.Kernel(SCALE), lambda x: None)
    with pytest.raises(gl.ShaderError, match="has no argument size"):
        check(gl.Kernel(SCALE), size=3)


def test_whole_shaders_get_vectors_or_the_users_inputs():
    saxpy, y = gl.Kernel(SAXPY), gl.ones(5)
    assert len((result := check(saxpy, lambda x, y, a: a * x + y)).cases) == 11 and result
    assert check(saxpy, lambda x, y: 2 * x + y, x=np.ones(5), y=y, a=2, n=5, threads=5)
    assert y.tolist() == [1] * 5

    def too_few_threads(size):
        return {"x": np.ones(size), "y": np.ones(size), "n": size, "groups": 1}

    result = check(saxpy, lambda x, y, a: a * x + y, inputs=too_few_threads)
    assert [case.label for case in result.cases if case.passed] == [f"size={n}" for n in (1, 2, 3, 31, 64)]


def test_sizes_that_leave_a_tensor_empty_are_not_tried():
    kernel = gl.Kernel("""
        input float x[n], w[taps]; output float y[n - taps + 1];
        y[i] = 0;
        for (uint j = 0; j < taps; j++) y[i] += x[i + j] * w[j];
    """)
    assert (result := check(kernel, np.correlate)) and "n=33 taps=17" in [case.label for case in result.cases]


def test_no_bounds_guard():
    result = check(gl.Kernel(SAXPY.replace("if (i < n) ", "")), lambda x, y, a: a * x + y)
    assert [case.label for case in result.cases if case.passed] == ["n=64", "n=256", "n=1024"]
    assert "Is a bounds guard missing?\n>   8 |   y[i] = a * x[i] + y[i];" in faults(result)["out of bounds"]


@pytest.mark.parametrize("barrier", ["barrier();  // loaded", "barrier();  // used"])
def test_no_barrier(barrier):
    found = faults(check(gl.Kernel(TILED.replace(barrier, "")), np.matmul, m=9, n=9, k=20))
    assert "with no barrier() between them" in found["race"] and ">  14 |     for (uint j" in found["race"]
    assert ("a loop needs another before its next turn" in found["race"]) == ("used" in barrier)


@pytest.mark.skipif(not gl.device_info().is_software, reason="a barrier that some threads miss may hang a GPU")
def test_a_return_before_a_barrier():
    source = TILED.replace("float sum = 0;", "float sum = 0; if (row >= m || column >= n) return;")
    found = faults(check(gl.Kernel(source), np.matmul, m=9, n=9, k=20))
    assert "line 13 has a barrier, and some threads of workgroup 1 pass fewer" in found["uneven barrier"]


def test_threads_that_share_an_output_race_unless_they_use_atomics():
    count = "input float x[n]; inout int total[1]; threads n; if (x[i] > 0) {};"

    def reference(x, total):
        return total + (x > 0).sum()

    assert check(gl.Kernel(count.format("atomicAdd(total[0], 1)")), reference, n=1000)
    assert (
        "depends on their order" in faults(check(gl.Kernel(count.format("total[0] += 1")), reference, n=1000))["race"]
    )


def test_each_cell_gets_its_verdict():
    kernel = gl.Kernel("""
        input float x[r][c]; output float y[r][c];
        if (row == 1) y[i] = -x[i]; else if (row == 2) y[i] += x[i]; else if (column < c - 1) y[i] = x[i];
    """)
    result = check(kernel, lambda x: x, r=3, c=3)
    assert result.shown.outputs[0].verdicts.tolist() == [
        [0, 0, Verdict.UNWRITTEN],
        [Verdict.WRONG] * 3,
        [Verdict.STALE] * 3,
    ]
    assert faults(result)["never written"].startswith("1 of the 9 cells of y, from y[0][2] on")
    assert faults(check(kernel, r=3, c=3)).keys() == {"never written", "read before written"}


def test_results_that_change_between_runs():
    """No race shows on every device, so the input drifts instead."""
    kernel = gl.Kernel("input float x[n]; output float y[n]; y[i] = i == 1 ? x[i] : 0;")
    x, prepare = gl.zeros(3), kernel.prepare

    def drifting(given, **options):
        return prepare(given | {"x": x.add_(1)}, **options)

    kernel.prepare = drifting
    assert check(kernel, n=3).shown.outputs[0].verdicts.tolist() == [0, Verdict.CHANGING, 0]


def test_integers_must_be_exact_and_nan_must_match():
    kernel = gl.Kernel("input int x[n]; output int y[n]; y[i] = x[i] + 100000000;")
    assert check(kernel, lambda x: x + 100000000, n=9) and not check(kernel, lambda x: x + 100000001, n=9)
    same = gl.Kernel("input float x[n]; output float y[n]; y[i] = x[i];")
    special = np.array([np.nan, np.inf, -1504.0])
    assert check(same, lambda x: x, x=special) and not check(same, np.nan_to_num, x=special)


@pytest.mark.skipif(not gl.device_info().matrix_shape("float16"), reason="the device has no cooperative matrices")
def test_a_cooperative_matrix_that_hangs_over_the_end():
    rows, columns, _ = gl.device_info().matrix_shape("float16")
    kernel = gl.Kernel(f"""
        #extension GL_KHR_cooperative_matrix : require
        #extension GL_KHR_memory_scope_semantics : require
        #define Tile coopmat<float, gl_ScopeSubgroup, {rows}, {columns}, gl_MatrixUseAccumulator>
        layout(local_size_x = SUBGROUP_SIZE) in;
        output float y[m][{columns}];
        groups ceil_div(m, {rows});
        void main() {{
          // Without an ordinary store, the validation layer reports a hazard even across a barrier.
          if (m == 0) y[0] = 0;
          coopMatStore(Tile(1), y, gl_WorkGroupID.x * {rows * columns}, {columns}, gl_CooperativeMatrixLayoutRowMajor);
        }}
    """)
    result = check(kernel, m=[2 * rows, 2 * rows + 1])
    assert [case.passed for case in result.cases] == [True, False]
    assert f"writes y at index {3 * rows * columns - 1}" in faults(result)["out of bounds"]


def test_a_team_reduction_from_the_includes_is_clean():
    kernel = gl.Kernel("""
        #define THREADS 64
        #define TEAM 64
        layout(local_size_x = THREADS) in;
        #include "team.glsl"
        input float x[rows][d]; output float y[rows][d];
        groups rows;
        void main() {
          float total = 0;
          for (uint j = team_lane(); j < d; j += TEAM) total += exp(x(team_row(), j));
          total = team_sum(total);
          for (uint j = team_lane(); j < d; j += TEAM) y(team_row(), j) = exp(x(team_row(), j)) / total;
        }
    """)
    assert (result := check(kernel, lambda x: F.softmax(x, -1), rows=3, d=[1, 65, 300])), result
