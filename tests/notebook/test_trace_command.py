import base64
import gzip
import json
import re

import nbformat
import pytest
from IPython.core.error import UsageError
from playwright.sync_api import expect

import gpulab as gl
from gpulab.course import open_lessons
from gpulab.notebook.views.trace_view import trace_panel
from tests.kernels.sources import TILED, TRANSPOSE
from tests.notebook.jupyterlab import assert_readable
from tests.notebook.test_kernel_commands import shown


def pictures(html):
    return [json.loads(gzip.decompress(base64.b64decode(each))) for each in re.findall(r'data-cells="(.*?)"', html)]


def test_the_magic_names_the_cells_line_and_takes_sizes_and_a_gpu(shell):
    shell.run(f"%%gpulab kernel transpose\n{TRANSPOSE}")
    html, _ = shown(shell, "%gpulab trace transpose rows=40 columns=32 --into found")
    assert "Line 14 of the cell reads tile with 32-way bank conflicts" in html
    assert "for 32 passes in all" in html
    assert shell.user_ns["found"].loads["x"] == 40 * 32
    _, x, written, read, _ = pictures(html)
    assert (x["name"], written["threads"][5][3], read["threads"][5][3]) == ("x", 32 + 3, 3 * 32 + 5)
    assert "16-way" in shown(shell, "%gpulab trace transpose --subgroup-size 16")[0]
    html, _ = shown(shell, "%gpulab trace transpose.specialise(PAD=1) --workgroup 3 --step 1")
    assert "none has a bank conflict" in html
    assert [(each["name"], each["rows"][0]) for each in pictures(html)[1:]] == [("tile", 0), ("y", 32)]


def test_the_magic_takes_an_expression_of_built_in_ops(shell):
    shell.run("a = gl.randn(32, 32)")
    assert "matmul/" in shown(shell, "%gpulab trace a @ a")[0]
    assert "norm/softmax.comp" in shown(shell, '%gpulab trace "(a @ a).softmax(dim=-1)" --op softmax')[0]
    with pytest.raises(UsageError, match="a is not a kernel"):
        shell.run("%gpulab trace a")


def test_many_steps_stray_indices_and_odd_names_are_drawn():
    html = trace_panel(gl.kernels.trace(gl.Kernel(TILED, "<i>"), m=8, n=8, k=80))
    assert ("<i>" in html, "Step 7" in html, "Step 8" in html, "steps 0 to 20" in html) == (False, True, False, True)
    stray = gl.kernels.trace(gl.Kernel("input float x[n]; output float y[n]; y[i] = x[1000 * i - 1];"), n=256)
    assert "more not drawn" in trace_panel(stray)


def test_a_tree_is_drawn_to_its_root_in_pictures_that_line_up():
    (lesson,) = open_lessons(["reductions"])
    html = trace_panel(gl.kernels.trace(gl.Kernel(lesson.solution(lesson.exercises[0])), rows=1, d=1024))
    partial = [each for each in pictures(html) if each.get("name") == "partial"]
    assert {(len(each["rows"]), len(each["columns"])) for each in partial} == {(4, 32)}
    assert "writes energy" in html and "--step" not in html


@pytest.mark.xdist_group("browser")
def test_in_jupyterlab_live_saved_and_untrusted(lab):
    lab.open("%load_ext gpulab\nimport gpulab as gl", f"%%gpulab kernel tiled\n{TRANSPOSE}", "gl.kernels.trace(tiled)")
    lab.run()

    def assert_drawn():
        expect(lab.output(2)).to_contain_text("32-way conflict")
        assert_readable(lab.output(2))
        assert lab.output(2).locator("img").evaluate_all("all => all.map(each => each.naturalWidth)") == [256] * 5

    def assert_points():
        lab.output(2).locator("img[alt^='reads tile']").hover(position={"x": 3 * 8 + 4, "y": 5 * 8 + 4})
        expect(lab.output(2)).to_contain_text("tile[5][3]: thread 101")

    assert_drawn()
    assert_points()
    saved = lab.save()
    lab.reopen_without_kernel()
    lab.set_theme("dark")
    try:
        assert_drawn()
        assert_points()
    finally:
        lab.set_theme("light")
    lab.open(*nbformat.read(saved, 4).cells)
    assert_drawn()
    expect(lab.output(2).locator("style")).to_have_count(0)
