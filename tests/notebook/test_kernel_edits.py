import pytest
from IPython.utils.capture import capture_output

import gpulab as gl

pytestmark = pytest.mark.usefixtures("private_cache")


@pytest.fixture
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def forward(formula, more=""):
    return f"%%gpulab kernel sq\n#define GAIN 1\ninput float x[n]; output float y[n]; {more} y[i] = GAIN * {formula};"


def backward(formula):
    head = "%%gpulab kernel sq_backward\n#define GAIN 1\ninput float x[n], grad_y[n]; output float grad_x[n];"
    return f"{head} grad_x[i] = GAIN * grad_y[i] * {formula};"


@pytest.fixture
def paired(shell):
    for cell in (forward("x[i] * x[i]"), backward("2 * x[i]"), "sq = gl.differentiable(sq, sq_backward)"):
        shell.run(cell)
    return shell


def cube(shell):
    shell.run(forward("x[i] * x[i] * x[i]"))
    shell.run(backward("3 * x[i] * x[i]"))


@pytest.mark.parametrize(
    "making",
    [
        ["%gpulab net f --input 1", "%%gpulab block body\nsq"],
        ["f = sq.layer()()"],
        ["def f(x): return sq(x)"],
        ["f = sq.specialise(GAIN=1)"],
        ["f = gl.differentiable(sq, sq_backward.specialise(GAIN=1))\ndel sq, sq_backward"],
    ],
)
def test_an_edit_reaches_forward_and_backward_of_all_that_was_made(paired, making):
    for cell in making:
        paired.run(cell)
    f, x = paired.user_ns["f"], gl.full((1, 1), 3.0).requires_grad_()

    def both():
        y = f(x).sum()
        return y.detach(), gl.autograd.grad(y, x)[0]

    captured = gl.capture(both)
    assert [each.item() for each in (*both(), *captured(), *captured())] == [9, 6] * 3
    cube(paired)
    assert [each.item() for each in (*both(), *captured(), *captured())] == [27, 27] * 3
    assert captured.traces == 2


def test_an_edit_reaches_a_bare_kernel_in_a_block(shell):
    for cell in (forward("x[i]"), "%gpulab net f --input 1", "%%gpulab block body\nsq", forward("-x[i]")):
        shell.run(cell)
    assert shell.run("f(gl.ones(1, 1)).item()") == -1


def test_the_pairing_cell_can_be_run_again(paired):
    cube(paired)
    paired.run("sq = gl.differentiable(sq, sq_backward)")
    assert paired.run("bool(gl.kernels.check(sq, lambda x: x ** 3, n=3))")


def test_a_backward_belongs_to_the_forward_that_ran(paired):
    paired.run("x = gl.full((1,), 3.0).requires_grad_()\ny = sq(x)")
    cube(paired)
    assert paired.run("y.sum().backward()\nx.grad.item()") == 6


def test_a_layer_class_takes_a_constant_that_was_added(paired):
    paired.run("Sq = sq.layer()")
    paired.run(forward("x[i] + shift", "constant float shift = 1.0;"))
    assert paired.run("[layer(gl.ones(1)).item() for layer in (Sq(), Sq(shift=5))]") == [2, 6]


def test_an_op_whose_kernels_no_longer_fit_says_so(paired):
    paired.run("op = sq")
    paired.run("%%gpulab kernel sq\ninput float v[n]; output float y[n]; y[i] = v[i];")
    assert isinstance(paired.user_ns["sq"], gl.Kernel)
    with pytest.raises(gl.ShaderError, match="sq_backward: reads x, but as the backward of sq"):
        paired.run("op(gl.ones(1))")


@pytest.mark.parametrize(
    ("broken", "uses"),
    [
        (forward("z[i]"), ["check sq", "check own sq", "bench own sq", "tune sq", "check sq.specialise(GAIN=2)"]),
        (backward("z[i]"), ["check sq", "check sq_backward", "bench sq --backward"]),
    ],
)
def test_no_verdict_is_given_on_a_cell_that_failed(paired, broken, uses):
    paired.run("own = gl.Kernel(sq.forward.source)")
    with pytest.raises(gl.ShaderError, match="run the text that last compiled"):
        paired.run(broken)
    for use in uses:
        with pytest.raises(gl.ShaderError, match=r"its cell did not compile .* 'z' : undeclared"):
            paired.run(f"%gpulab {use} n=3")
    assert paired.run("sq(gl.full((1,), 3.0)).item()") == 9
    cube(paired)
    assert paired.run('%gpulab check sq "x ** 3" n=3 --into result\nbool(result)')


def test_the_panel_follows_a_tuning(shell, monkeypatch):
    monkeypatch.setattr("gpulab.kernels.tuning.time_calls", lambda calls, _: [[9.0 - i] for i in range(len(calls))])
    with capture_output() as captured:
        shell.run(forward("x[i]"))
        shell.run("gl.kernels.tune(sq, local_size_x=[32], n=8);")
        shell.run(forward("x[i]"))
    first, updated, again = captured.outputs
    assert "local_size_x = 256" in first.data["text/html"] and updated.update and updated.transient == first.transient
    assert all("local_size_x = 32" in each.data["text/html"] for each in (updated, again))
