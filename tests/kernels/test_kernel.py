import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
from gpulab.inspect.profiler.sources import source_files
from gpulab.runtime.compiler.formulas import Formula
from tests.helpers import assert_close, weaker_device
from tests.kernels.sources import NAIVE, SAXPY, SCALE, TILED

STRAY = """layout(local_size_x = 64) in;
layout(binding = 0) buffer Y { float y[]; };
layout(push_constant) uniform Constants { int reach; };
shared float near[4];
void main() {
  int i = int(gl_GlobalInvocationID.x) * reach;
  float own[4] = float[](1, 1, 1, 1);
  own[i] = 7;
  near[i] = 7;
  y[i] = min(7 + abs(own[i + 1]) + abs(y[i + 5]), 7);
}
"""


@pytest.fixture(scope="module")
def saxpy():
    return gl.Kernel(SAXPY, "saxpy")


def test_a_whole_shader_is_called_by_its_own_names(saxpy):
    x, y = gl.arange(1000).float(), gl.ones(1000)
    assert saxpy(x=x, y=y, a=2.0, n=1000, threads=1000) is y
    assert_close(y, 2 * np.arange(1000) + 1)
    saxpy(x, y, -2.0, 1000, groups=1)
    assert y.tolist()[62:66] == [1, 1, 129, 131]


def test_a_repeated_call_follows_its_arguments():
    kernel, x = gl.Kernel(SCALE), gl.ones(2)
    results = [kernel(each, a=a) for each, a in [(x, 0.0), (x, -0.0), (x, 3), (x + 1, 3), (x[:1], 3), (x.half(), 3)]]
    assert str([y.tolist() for y in results]) == "[[0.0, 0.0], [-0.0, -0.0], [3.0, 3.0], [6.0, 6.0], [3.0], [3.0, 3.0]]"
    with pytest.raises(gl.ShaderError, match="x is a buffer of float"):
        kernel(x.int(), a=3)


def test_an_int_passed_for_a_float_means_that_number(saxpy):
    assert saxpy(gl.ones(3), gl.zeros(3), a=2, n=3, threads=3).tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": None}, "saxpy: missing a; it takes x, y, a, n, threads, groups"),
        ({"thread": 4}, r"has no argument thread \(did you mean threads\?\)"),
        ({"n": 4.0}, "n is a uint constant, but got the float 4.0"),
        ({"n": -1}, "n is a uint constant, which cannot hold -1"),
        ({"a": "2"}, "a is a float constant, but got the str '2'"),
        ({"x": np.arange(4)}, r"x is a buffer of float, but got a tensor of int64 .* \.to\(gl.float32\)"),
        ({"x": 3}, "x is a buffer of float and needs a tensor, but got the int 3"),
        ({"y": np.zeros(4)}, "y is a buffer of float and needs a tensor"),
        ({"threads": None}, "needs either threads= or groups="),
        ({"threads": 2.5}, "threads is one to three whole numbers"),
    ],
)
def test_a_wrong_argument_is_named(saxpy, change, message):
    arguments = {"x": gl.ones(4), "y": gl.ones(4), "a": 1.0, "n": 4, "threads": 4} | change
    with pytest.raises(gl.ShaderError, match=message):
        saxpy(**{name: value for name, value in arguments.items() if value is not None})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (SAXPY.replace("ID.x;", "ID.x"), r"line 8: syntax error.*semicolon.*\n +7 \|.*\n> +8 \|   if \(i < n\)"),
        (NAIVE.replace("c[i] = sum", "c[i] = total"), "line 6: 'total' : undeclared identifier"),
        (TILED.replace("float sum = 0", "int sum = 0.5"), "line 9: .*cannot convert"),
        ("output float out[n];", "line 1: .*that word is GLSL's own"),
        ("output float y[n][n];\ny[row][column] = 1;", r"line 2: .*write x\(row, column\)"),
        ("output float y[n];\ny[threadIdx.x] = 1;", "in GLSL it is gl_LocalInvocationID"),
        ("output float y[n]; y[i] = 1; barrier();", "would miss its barrier; write `void main"),
        ("input float x[;\noutput float y[n];", "line 1: expected a declaration like"),
        ("output float y[n];\ninput double x[n];", "line 2: the type of x must be one of"),
        ("output float y[n];\nthreads q;", "line 2: q is neither a size nor a constant"),
        ("input float x[n];\nx[i] = 1;", "needs either `void main"),
        ("input float x[n]; output float y[n];\nx[i] = 1;", "line 2: .*readonly"),
        ('#include "nothing.glsl"\noutput float y[n]; y[i] = 1;', "no shader file 'include/nothing.glsl'"),
        ("output float y[n]; y[i] = float(sqrt(double(i)));", "uses double"),
    ],
)
def test_a_compile_error_shows_its_line(source, message):
    with pytest.raises(gl.ShaderError, match=message):
        gl.Kernel(source)


def test_what_the_device_cannot_run_is_refused():
    with pytest.raises(gl.LimitError, match="a workgroup has 64 x 64 x 1 threads"):
        gl.Kernel(TILED).specialise(TILE=64)
    with pytest.raises(gl.LimitError, match="MiB of variables"):
        gl.Kernel("output float y[n]; float own[1 << 20]; own[i] = 1; y[i] = own[0];")
    with pytest.raises(gl.LimitError, match="MiB of shared memory"):
        gl.Kernel("output float y[n]; shared float s[1 << 20]; s[i] = 1; y[i] = s[0];")


def test_shared_memory_is_counted_with_its_padding():
    kernel = gl.Kernel("""
        struct Pair { float a; vec2 b; };
        output float y[n]; shared vec3 points[10]; shared Pair pairs[2][3];
        points[0] = vec3(1); pairs[0][0].a = 1; y[i] = points[0].x + pairs[0][0].a;
    """)
    assert kernel.interface.shared_bytes == 10 * 16 + 6 * 16


def test_sizes_come_from_the_tensors_and_leading_axes_are_kept():
    matmul, a, b = gl.Kernel(NAIVE, "naive"), gl.randn(2, 3, 5), gl.randn(5, 7)
    assert_close(matmul(a, b), a.numpy() @ b.numpy())
    assert matmul(gl.zeros(0, 5), b).shape == (0, 7)
    assert matmul(gl.zeros(2, 0), gl.zeros(0, 2)).tolist() == [[0, 0], [0, 0]]
    with pytest.raises(gl.ShaderError, match=r"b\[k\]\[n\] has shape \(4, 7\), but k is 5 \(from a"):
        matmul(a, b[:4])
    halves = gl.Kernel("input float x[r][2 * d]; output float y[r][d]; y[i] = x(row, column) * x(row, column + d);")
    assert halves(gl.tensor([[1.0, 2, 3, 4]])).tolist() == [[3, 8]]
    with pytest.raises(gl.ShaderError, match=r"has shape \(1, 5\), but 2 \* d is 4"):
        halves(gl.ones(1, 5))


def test_includes_types_and_several_outputs():
    kernel = gl.Kernel("""
        #include "functions/activations.glsl"
        input float x[n]; input int shift[n]; output float y[n]; output int k[n]; output bool positive[n];
        constant vec2 line;
        float affine(float v) { return line.x * v + line.y; }
        y[i] = affine(op_gelu(x[i])); k[i] = shift[i] + int(i); positive[i] = x[i] > 0;
    """)
    x = gl.randn(70)
    y, k, positive = kernel(x.half(), np.full(70, 1 << 30), line=(2, 1))
    assert_close(y, 2 * gl.nn.functional.gelu(x.half().float()) + 1)
    assert k.tolist() == [(1 << 30) + i for i in range(70)]
    assert positive.dtype is gl.bool and positive.tolist() == (x.half() > 0).tolist()


def test_wide_loads_subgroups_and_the_default_workgroup():
    kernel = gl.Kernel("""
        input float x[4 * n]; output float y[4 * n];
        threads n;
        void main() {
          uint j = gl_GlobalInvocationID.x;
          float two = subgroupMax(2.0);
          if (j < n) y_vec4[j] = two * x_vec4[j].wzyx;
        }
    """)
    assert kernel.interface.workgroup == (256, 1, 1) and kernel([1.0, 2, 3, 4]).tolist() == [8, 6, 4, 2]
    assert gl.kernels.check(kernel, lambda x: 2 * x.reshape(-1, 4)[:, ::-1], n=[1, 300])


def test_a_file_may_have_crlf_a_bom_and_accents(tmp_path):
    path = tmp_path / "échelle.comp"
    path.write_bytes(("\ufeff// déjà\r\n" + SCALE.replace("; ", ";\r\n")).encode())
    kernel = gl.Kernel(str(path))
    assert kernel.name == "échelle" and kernel(gl.ones(2)).tolist() == [2, 2]
    path.write_bytes(path.read_bytes().replace(b"a * x", b"b * x"))
    with pytest.raises(gl.ShaderError, match=r"line 5 of .*échelle.comp"):
        gl.Kernel(path)


def test_constants_that_are_compiled_in():
    kernel = gl.Kernel("""
        #define GAIN 1.5
        layout(constant_id = 3) const int STEP = 1;
        output float y[n];
        y[i] = GAIN * STEP * i;
    """)
    assert kernel.constants == {"GAIN": 1.5, "STEP": 1, "local_size_x": 256}
    assert kernel(n=3).tolist() == [0, 1.5, 3]
    assert kernel(n=3, GAIN=2, STEP=-2, local_size_x=2).tolist() == [0, -4, -8]
    for twin in (pickle.loads(pickle.dumps(kernel.specialise(STEP=2))), eval(kernel.specialise(STEP=2).as_code())):
        assert copy.deepcopy(twin)(n=2).tolist() == [0, 3]


@settings(max_examples=20)
@given(st.integers(0, 70), st.integers(1, 3), st.integers(1, 9), st.booleans())
def test_views_are_read_and_written_in_their_own_order(saxpy, start, step, rows, transposed):
    source, target = np.random.default_rng(start).standard_normal((2, rows, 100)).astype(np.float32)
    x, y = gl.tensor(source), gl.tensor(target)
    part, other = y[:, start::step], x[:, start::step]
    saxpy(other.T if transposed else other, part.T if transposed else part, 3.0, part.numel(), threads=part.numel())
    target[:, start::step] += 3 * source[:, start::step]
    assert_close(y, target)


@pytest.mark.parametrize("without", [(), ("robust_access2",)])
def test_stray_indices_reach_no_other_tensor(without):
    with weaker_device(without=without):
        kernel = gl.Kernel(STRAY)
        for size in (1, 3, 64, 65):
            tensors = [gl.zeros(size) for _ in range(5)]
            whole = gl.zeros(512)
            gl.synchronize()
            for reach in (1, -1, 1 << 18):
                kernel(y=tensors[2], reach=reach, threads=4096)
                kernel(y=whole[128 : 128 + size], reach=reach, threads=4096)
            assert [x.numpy().any() for x in tensors] == [False, False, True, False, False]
            assert np.flatnonzero(whole.numpy()).tolist() == list(range(128, 128 + size))


def test_a_grid_beyond_the_devices_limit_is_folded():
    with weaker_device(groups=4):
        a, b = gl.randn(50, 9), gl.randn(9, 41)
        assert_close(gl.Kernel(TILED)(a, b), a.numpy() @ b.numpy())
        assert_close(gl.Kernel(NAIVE)(a, b), a.numpy() @ b.numpy())


def test_it_is_profiled_and_captured_like_any_op():
    matmul, b = gl.Kernel(NAIVE, "naive"), gl.randn(5, 7)
    step = gl.capture(lambda a: matmul(a + 1, b).relu())
    for a in (gl.randn(3, 5), gl.randn(3, 5), gl.randn(5, 3).T):
        with gl.profile() as p:
            c = step(a)
        assert_close(c, np.maximum((a.numpy() + 1) @ b.numpy(), 0))
    (record,) = [record for record in p.dispatches if record.name == "naive"]
    assert step.traces == 1 and record.flops == 210 + 15 + 21 and record.bytes == 4 * (15 + 35 + 21)
    assert "sum += a(row, j)" in next(iter(source_files(record).values())) and record.line.startswith("test_kernel.py")


def test_gradients_are_never_lost_in_silence(saxpy):
    x = gl.ones(3, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"has none; pair it .*gl.differentiable\(scale"):
        gl.Kernel(SCALE, "scale")(x).sum().backward()
    with pytest.raises(gl.ShaderError, match="would overwrite y, which requires gradients"):
        saxpy(gl.ones(3), x, 1.0, 3, threads=3)
    y = gl.zeros(3)
    for part in (y, y[1:]):
        saxpy(x, part, 1.0, 2, threads=2)
    with pytest.raises(RuntimeError, match="the kernel saxpy has none"):
        (y.sum() + x.sum()).backward()


@settings(max_examples=60)
@given(st.data())
def test_damaged_text_compiles_or_is_a_shader_error(data):
    source = data.draw(st.sampled_from([SAXPY, NAIVE, TILED]))
    start = data.draw(st.integers(0, len(source)))
    damaged = source[:start] + data.draw(st.text('{}[]();,#/*"\\ \nxé1', max_size=2))
    damaged += source[start + data.draw(st.integers(0, 12)) :]
    try:
        assert gl.Kernel(damaged, "damaged").written
    except (gl.ShaderError, gl.LimitError) as error:
        assert str(error).startswith("damaged: ")


@given(st.integers(1, 9), st.integers(-5, 5), st.integers(5, 10**6))
def test_a_formula_is_solved_for_its_size(slope, shift, n):
    formula = Formula(f"{slope} * n + {shift}")
    assert formula.solve(formula({"n": n}), {}) == ("n", n)
