import runpy

import numpy as np
import pytest
from IPython.core.error import UsageError
from IPython.utils.capture import capture_output
from playwright.sync_api import expect

import gpulab as gl
from gpulab.kernels.verdicts import Output, Verdict
from gpulab.notebook.views.kernel_views import verdict_figure
from tests.helpers import assert_close
from tests.kernels.sources import NAIVE, SAXPY, SCALE, SNAKE, SNAKE_BACKWARD, TILED
from tests.notebook.jupyterlab import assert_readable

PLOTLY = "application/vnd.plotly.v1+json"
LAST_COLUMN_MISSING = NAIVE.replace("c[i] = sum", "if (column < n - 1) c[i] = sum")


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    yield
    gl.kernels.restore_shader()


def shown(shell, cell):
    """The HTML of a cell's outputs, and its figures."""
    with capture_output() as captured:
        shell.run(cell)
    data = [output.data for output in captured.outputs]
    return "".join(each.get("text/html", "") for each in data), [each[PLOTLY] for each in data if PLOTLY in each]


def test_a_syntax_error_points_at_the_cells_line_and_keeps_the_old_kernel(shell):
    html, _ = shown(shell, f"%%gpulab kernel naive\n{NAIVE}")
    assert "float a[m][k], float b[k][n]" in html
    with pytest.raises(gl.ShaderError) as raised:
        shell.run(f"%%gpulab kernel naive\n\n{NAIVE.replace('sum = 0;', 'sum = 0')}")
    (text,) = raised.value._render_traceback_()
    assert text.startswith("ShaderError: naive: line 7 of the cell: syntax error") and "    6 | float sum = 0\n" in text
    assert shell.run("naive(gl.ones(1, 2), gl.ones(2, 1)).item()") == 2


def test_check_draws_the_cells_that_are_wrong(shell):
    shell.run(f"%%gpulab kernel product\n{LAST_COLUMN_MISSING}")
    html, (figure,) = shown(shell, '%gpulab check product "a @ b" m=2 k=4 n=3 --into result')
    assert "fails 1 of 1 cases" in html and "2 of the 6 cells of c, from c[0][2] on, are never written" in html
    assert figure["data"][0]["z"] == [[0, 0, Verdict.UNWRITTEN]] * 2 and not shell.user_ns["result"]


def test_check_shows_glsl_as_text(shell):
    shell.run(f"%%gpulab kernel saxpy\n{SAXPY.replace('if (i < n) ', '/* <b>bold</b> */')}")
    html, figures = shown(shell, '%gpulab check saxpy "a * x + y" n=64,65')
    assert "line 9 of the cell writes y at index 65" in html
    assert "&lt;b&gt;bold" in html and "<b>bold" not in html and not figures


@pytest.mark.parametrize("shape", [(), (100_001,), (1031, 3), (3, 1031), (40, 5, 300), (7, 1)])
def test_one_bad_cell_shows_in_a_picture_of_any_size(shape):
    verdicts = np.zeros(shape, np.uint8)
    verdicts.flat[-1] = Verdict.WRONG
    picture = verdict_figure(Output("y", np.ones(shape), np.zeros(shape), verdicts), "").data[0]
    cells = [cell for row in picture.z for cell in row]
    assert cells.count(Verdict.WRONG) == 1 and len(cells) <= 64 * 128
    assert "".join(f"[{size - 1}]" for size in shape) + " 1, expected 0" in [t for row in picture.text for t in row]


def test_bench_and_tune(shell):
    shell.run(f"%%gpulab kernel naive\n{NAIVE}")
    shell.run(f"%%gpulab kernel tiled\n{TILED}")
    html, _ = shown(shell, "%gpulab tune tiled naive TILE=4,64 m=8 n=8 k=8 --repeats 2")
    assert "is the fastest" in html and "rejected: a workgroup has 64 x 64" in html
    html, (figure,) = shown(shell, '%gpulab bench naive tiled "a @ b" m=8 n=8 k=8 --repeats 2 --into result')
    assert "a @ b" in html and "tiled runs as it was tuned" in html
    rates = [1e6 * 1024 / each.median_us for each in shell.user_ns["result"].timings]
    assert figure["data"][-1]["y"] == pytest.approx(rates) and figure["data"][-1]["x"] == [1024 / 768] * 3


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%gpulab check np", "np is not a kernel"),
        ("%gpulab check naive a @ b", 'put a formula in quotes: "a @ b"'),
        ("%gpulab check naive 3", "neither a function nor a formula in a, b"),
        ("%gpulab bench naive n=unknown", "cannot evaluate unknown"),
        ("%%gpulab kernel 2x\nvoid main() {}", "cannot be a variable's name"),
        ("%gpulab shader --edit", "needs a name"),
        ('%gpulab check naive "a @ q"', "q, in .* is neither a variable nor one of naive's names .a, b"),
        ('%gpulab check naive "exp(a)"', "did you mean np.exp"),
        ('%gpulab check naive "c = a @ b"', 'write "a @ b"'),
        ("%gpulab check naive c=a@b", 'write "a@b"'),
        ('%gpulab check naive "a[i]"', "needs no index"),
        ("%gpulab tune naive local_size_x=32, 64", "there is a space after `local_size_x=32,`"),
        ("%gpulab check naive --into naive", "would replace that kernel"),
    ],
)
def test_misuse_is_explained(shell, cell, message):
    shell.run(f"%%gpulab kernel naive\n{NAIVE}")
    with pytest.raises(UsageError, match=message):
        shell.run(cell)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench k np.abs n=8", "absolute ran nothing on the GPU"),
        ('bench k "np.abs(x)" n=8', "NumPy's do not run on the GPU"),
        ("bench k n=64,128", "is timed at one size, but n has 2 values"),
        ("bench k n=0", "with n=0 there is nothing to time"),
        ("bench k gl.matmul n=8", r"matmul failed, given x \(8,\)"),
        ('check k "max(x, 0)" n=8', "It gets whole arrays"),
        ('check k "x.sum(5)" n=8', "axis 5 is out of bounds"),
        ('check k "x.abs().view(3)" n=8', r"view.*\(8,\)"),
        ("check k nn.ReLU n=8", r"write ReLU\(\)"),
        ("check k n=1e3", "n is a size, so it is a whole number"),
        ("check k rtol=-1", "rtol is a tolerance"),
        ("check k --inputs 3", "inputs is a function"),
        ("check k local_size_x=32,64", "only `tune` tries several"),
        ('tune k "x[:2]" n=8', r"has shape \(8,\), but the reference gives \(2,\)"),
    ],
)
def test_a_wrong_argument_gives_a_short_message_with_its_cause(shell, line, message):
    shell.run(f"%%gpulab kernel k\n{SCALE}")
    with pytest.raises((ValueError, TypeError, gl.ShaderError), match=message) as raised:
        shell.run(f"%gpulab {line}")
    assert "\n".join(raised.value._render_traceback_()).count("\n") < 5


def test_an_op_in_a_block_follows_its_cells_and_is_exported(shell, tmp_path):
    shell.run(f"%%gpulab kernel snake\n{SNAKE}")
    shell.run(f"%%gpulab kernel snake_backward\n{SNAKE_BACKWARD}")
    shell.run("op = gl.differentiable(snake, snake_backward)\nSnake = op.layer(alpha=gl.rand)")
    shell.run("%%gpulab kernel twice\ninput float x[n]; output float y[n]; y[i] = 2 * x[i];")
    shell.run("%gpulab net model --input 3")
    shell.run("%%gpulab block body\nLinear(5)\nSnake(gain=0.5)\ntwice")
    model, x = shell.user_ns["model"], gl.randn(2, 3)
    step, inner = gl.capture(lambda: model(x)), model.body[0](x).detach()
    wave = gl.sin(model.body[1].alpha.detach() * inner)
    assert_close(step(), 2 * (inner + 0.5 * wave**2), 1e-4)
    shell.run(f"%%gpulab kernel snake\n{SNAKE.replace('s * s', 's')}")
    assert_close(step(), 2 * (inner + 0.5 * wave), 1e-4)
    shell.run("%%gpulab kernel twice\ninput float x[n]; output float y[n]; y[i] = 3 * x[i];")
    shell.run("%%gpulab block body\nLinear(5)\nSnake(gain=0.5)\ntwice")
    assert_close(step(), 3 * (inner + 0.5 * wave), 1e-4)
    gl.export(model, tmp_path / "exported.py")
    assert_close(runpy.run_path(str(tmp_path / "exported.py"))["load"]()(x).detach(), step())


def test_a_built_in_shader_is_copied_into_a_kernel_cell(shell):
    x = gl.randn(5, 9)
    wanted = x.softmax(-1)
    shell.run("%gpulab shader norm/softmax --copy")
    shell.run(shell.rl_next_input)
    assert gl.allclose(shell.user_ns["my_softmax"](x), wanted)


def test_a_built_in_shader_is_shown_edited_and_put_back(shell):
    assert "norm/softmax.comp" in shown(shell, "%gpulab shader")[0]
    shell.run("x = gl.zeros(1, 4)\nstep = gl.capture(lambda: x.softmax(-1))\nstep()")
    shell.run("%gpulab shader softmax --edit")
    cell = shell.rl_next_input
    assert cell.startswith("%%gpulab shader norm/softmax.comp\n// y = softmax")
    line = cell[: cell.index("row_sum = team_sum")].count("\n") + 1
    with pytest.raises(gl.ShaderError, match=f"line {line} of the cell: 'team_sun'"):
        shell.run(cell.replace("row_sum = team_sum", "row_sum = team_sun"))
    shell.run(cell.replace("row_sum = team_sum", "row_sum = 1 + team_sum"))
    assert_close(shell.run("step()"), [[0.2] * 4])
    assert "(swapped)" in shown(shell, "%gpulab shader softmax")[0]
    shell.run("%gpulab shader --restore")
    assert_close(shell.run("step()"), [[0.25] * 4])


@pytest.mark.xdist_group("browser")
def test_in_jupyterlab(lab, tmp_path):
    lab.open(
        "%load_ext gpulab\n%env XDG_CACHE_HOME=" + str(tmp_path),
        f"%%gpulab kernel product\n{LAST_COLUMN_MISSING}",
        '%gpulab check product "a @ b" m=9 n=9 k=2',
        f"%%gpulab kernel tiled\n{TILED}",
        "%gpulab tune tiled TILE=4,64 m=8 n=8 k=8 --repeats 1\n"
        '%gpulab bench tiled tiled.specialise(TILE=4) "a @ b" m=8 n=8 k=8 --repeats 1',
        "%gpulab check product m=300,2 n=2,300 k=1\n%gpulab shader norm",
        "%gpulab shader softmax --edit",
    )
    lab.run()
    expect(lab.output(2).locator(".heatmaplayer image")).to_have_count(1)
    expect(lab.output(2).locator(".legend")).to_contain_text("never written (9)")
    expect(lab.cell(7)).to_contain_text("%%gpulab shader norm/softmax.comp")
    expect(lab.output(3)).to_contain_text("at a (8, 8), b (8, 8)")  # the panel, which the later cell tuned
    expect(lab.output(4).locator(".barlayer .point")).to_have_count(3)
    for cell in (2, 3, 4, 5):
        assert_readable(lab.output(cell))
