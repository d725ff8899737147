import re

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.xdist_group("browser")

SETUP = """
%load_ext gpulab
import numpy as np, gpulab as gl
x = np.random.default_rng(0).normal(size=(6400, 8))
y = (x[:, 0] > 0).astype(int)
%gpulab net net --input 8
"""
BLOCK = '%%gpulab block body\nLinear(16, activation="tanh")\nLinear(2)'


def tile(output, name):
    return output.locator(".gl-tiles > div").filter(has=output.page.get_by_text(name, exact=True)).locator("b")


def expect_a_change(locator, attribute=None):
    if attribute:
        expect(locator).not_to_have_attribute(attribute, locator.get_attribute(attribute))
    else:
        expect(locator).not_to_have_text(locator.inner_text())


def test_the_dashboard_changes_while_its_cell_runs_and_stays_without_a_kernel(lab):
    lab.open(SETUP, BLOCK, "%gpulab train x y --steps 1000000000", "%gpulab train x y --steps 5")
    lab.run(0, 1)
    lab.start(2)
    live = lab.output(2).locator(".gl-live")
    expect(live.locator(".gl-table")).to_contain_text("bias, tanh")
    expect_a_change(tile(live, "step"))
    expect_a_change(live.locator(".scatterlayer .js-line").last, "d")
    expect(live.locator(".barlayer .point").first).to_be_attached()
    assert lab.is_running()

    lab.interrupt()
    lab.wait()
    expect(lab.output(2)).to_contain_text(re.compile(r"interrupted after .*Run the cell again to train on", re.S))
    expect(live).to_have_count(0)
    lab.run(3)
    expect(tile(lab.output(3), "step")).to_have_text("5 / 5")

    path = lab.save()
    assert path.stat().st_size < 2_000_000
    assert "widget" not in path.read_text(encoding="utf-8")
    lab.reopen_without_kernel()
    lab.output(2).locator(".jp-RenderedPlotly").hover()  # plotly shows its saved picture until the pointer comes
    expect(lab.output(2).locator(".js-plotly-plot .barlayer .point").first).to_be_attached()
    expect(lab.output(2).locator(".gl-rows")).to_contain_text("bias, tanh")


def test_a_selected_dispatch_shows_its_shader_and_any_loop_can_be_watched(lab):
    work = "z = net(gl.ones(64, 8)).softmax(1).numpy()"
    lab.open(SETUP, BLOCK, f"%%gpulab profile\n{work}", f"%%gpulab watch\nwhile True:\n    {work}")
    lab.run(0, 1, 2)
    output = lab.output(2)
    rows, detail, glsl = (output.locator(part) for part in (".gl-rows tbody tr", ".gl-detail", ".gl-glsl"))
    rows.filter(has_text="softmax").click()
    expect(detail.locator("[data-file][aria-selected=true]")).to_have_text("softmax.comp")
    expect(glsl).to_contain_text("void main()")
    expect(detail.locator("mark")).to_contain_text(work)

    detail.get_by_text(re.compile(r"#\d+ linear")).click()  # the dispatch that made its input
    expect(detail).to_contain_text("layer body.1")
    rows.filter(has_text="body.0").click()
    expect(detail.locator("mark")).to_contain_text('Linear(16, activation="tanh")')
    detail.get_by_role("button", name="loads and stores").click()
    expect(glsl).to_contain_text("tanh")

    output.locator(".gl-rows th", has_text="#").click()
    expect(rows.locator("td:first-child")).to_have_text([str(n + 1) for n in range(rows.count())])
    points = output.locator(".js-plotly-plot").evaluate("plot => plot.data.at(-1).customdata")
    softmax = output.locator(".scatterlayer .point").nth(
        points.index(int(rows.filter(has_text="softmax").get_attribute("data-row")))
    )
    softmax.hover(force=True)
    expect(output.locator(".hoverlayer")).to_contain_text("softmax")
    softmax.click(force=True)
    expect(detail.locator(".gl-heading")).to_contain_text("softmax")

    lab.start(3)
    live = lab.output(3).locator(".gl-live")
    expect(live.locator(".gl-table")).to_contain_text("softmax")
    expect_a_change(tile(live, "dispatches"))
    assert lab.is_running()
    lab.interrupt()
    lab.wait()
    lab.output(3).locator(".gl-rows tbody tr", has_text="softmax").click()
    expect(lab.output(3).locator(".gl-glsl")).to_contain_text("void main()")
