import re

import pytest
from playwright.sync_api import expect

from tests.notebook.jupyterlab import assert_readable, layout_faults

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


def test_the_check_of_layouts_finds_each_kind_of_fault(lab):
    page = lab.page.context.browser.new_page()
    turned = '<text x="{}" y="40" transform="rotate(-45 {} 40)" text-anchor="end">{}</text>'.format
    page.set_content(
        '<p style="white-space:nowrap">wide<span style="margin-left:700px">far</span></p>'
        '<div class="gl-view"><div style="overflow:auto"><p style="margin-left:700px">scrolls</p></div></div>'
        '<svg width="300" height="150"><text x="10" y="20">title</text><text x="20" y="22">legend</text>'
        f'<text x="280" y="20">outside</text>{turned(150, 150, "slanted one")}{turned(180, 180, "slanted two")}</svg>'
    )
    always = ['"outside" is cut off', '"legend" overlaps "title"']
    assert layout_faults(page.locator("body"), 960) == always
    assert set(layout_faults(page.locator("body"), 600)) == {*always, '"far" is cut off'}
    page.close()


def test_the_dashboard_changes_while_its_cell_runs_and_stays_without_a_kernel(lab):
    lab.open(SETUP, BLOCK, "%gpulab train x y --steps 1000000000 --validation 0.1")
    lab.run(0, 1)
    lab.start(2)
    live = lab.output(2).locator(".gl-live")
    expect(live.locator(".gl-table")).to_contain_text("bias, tanh")
    expect_a_change(tile(live, "step"))
    expect_a_change(live.locator(".scatterlayer .js-line").last, "d")
    expect(live.locator(".barlayer .point").first).to_be_attached()
    expect(live.locator(".legend")).to_contain_text("validation")
    assert_readable(live, [600])
    assert lab.is_running()

    lab.interrupt()
    lab.wait()
    expect(lab.output(2)).to_contain_text(re.compile(r"interrupted after .*Run the cell again to train on", re.S))
    expect(live).to_have_count(0)
    expect(lab.output(2).locator(".js-plotly-plot")).to_be_visible()
    lab.page.wait_for_function("JSON.stringify(window.jupyterapp.shell.currentWidget.model).includes('image/png')")

    path = lab.save()
    assert path.stat().st_size < 2_000_000
    assert "widget" not in path.read_text(encoding="utf-8")
    lab.reopen_without_kernel()
    expect(lab.output(2).locator(".js-plotly-plot .barlayer .point").first).to_be_attached()
    expect(lab.output(2).locator(".gl-rows")).to_contain_text("bias, tanh")
    lab.set_theme("dark")
    try:
        assert_readable(lab.output(2))
    finally:
        lab.set_theme("light")


@pytest.mark.slow
def test_a_reload_loses_neither_the_live_view_nor_the_final_one(lab):
    slowly = "import time\ndef slowly():\n    while not time.sleep(0.05):\n        yield x[:8], y[:8]"
    watched = "%%gpulab watch\nfor batch, _ in slowly():\n    net(gl.tensor(batch)).numpy()"
    printing = "%%gpulab watch\nprint('once')"
    lab.open(SETUP + slowly, BLOCK, watched, "%gpulab train slowly() --steps 1000000", printing)
    lab.run(0, 1)
    for index, counter, ending in [(2, "dispatches", "Watched"), (3, "step", "interrupted after")]:
        output = lab.output(index)
        lab.start(index)
        expect(tile(output, counter)).to_be_visible()
        if index == 3:  # the first time, the file has no trace of the run
            lab.save()
        lab.reload()
        expect_a_change(tile(output, counter))
        expect(output.locator(".js-plotly-plot .barlayer .point").first).to_be_attached()
        expect_a_change(output.locator(".js-plotly-plot .scatterlayer .js-line").first, "d")
        lab.interrupt()
        expect(output).to_contain_text(ending)
        expect(output.locator(".gl-glsl")).not_to_be_empty()
    expect(output).to_contain_text("Run the cell again to train on")
    lab.run(4)  # this page's own runs are left to JupyterLab
    assert [each["text"] for each in lab.outputs(4) if "text" in each] == ["once\n"]

    lab.reload()  # the run is over, and the file still has its widget
    expect(output).to_contain_text(ending)
    expect(output.locator(".gl-selectable")).to_have_count(1)
    assert "widget" not in lab.save().read_text(encoding="utf-8")


def test_a_selected_dispatch_shows_its_shader_and_any_loop_can_be_watched(lab):
    work = "z = net(gl.ones(64, 8)).softmax(1).numpy()"
    timed = f"%%gpulab profile\n{work}", f"%%gpulab watch\nwhile True:\n    {work}"
    others = "%gpulab inspect gl.ones(512,512)", "%gpulab memory", f"%%gpulab profile --compare _profile\n{work}"
    lab.open(SETUP, BLOCK, *timed, *others)
    lab.run(0, 1, 2)
    output = lab.output(2)
    expect(output.locator(".scatterlayer .point").first).to_be_attached()
    assert_readable(output)
    rows, detail, glsl = (output.locator(part) for part in (".gl-rows tbody tr", ".gl-detail", ".gl-glsl"))
    rows.filter(has_text="softmax").click()
    expect(detail.locator("[data-file][aria-selected=true]")).to_have_text("softmax.comp")
    expect(glsl).to_contain_text("void main()")
    expect(detail.locator("mark")).to_contain_text(work)

    detail.get_by_text(re.compile(r"#\d+ linear")).click()  # the dispatch that made its input
    expect(detail).to_contain_text("layer body.1")
    rows.filter(has_text="body.0").click()
    expect(detail.locator("mark")).to_contain_text('Linear(16, activation="tanh")')
    expect(detail).to_contain_text("weight of body.0")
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

    # As VS Code does: the HTML goes into a shadow root, and its scripts run with no element of their own.
    page = lab.page.context.browser.new_page()
    page.evaluate(
        """html => {
            const root = document.body.attachShadow({ mode: "open" });
            root.innerHTML = html;
            for (const script of root.querySelectorAll("script")) (0, eval)(script.text);
        }""",
        "".join(lab.outputs(2)[-1]["data"]["text/html"]),
    )
    page.locator(".gl-rows tbody tr", has_text="softmax").click()
    expect(page.locator("[data-file][aria-selected=true]")).to_have_text("softmax.comp")
    page.close()

    lab.start(3)
    live = lab.output(3).locator(".gl-live")
    expect(live.locator(".gl-table")).to_contain_text("softmax")
    expect_a_change(tile(live, "dispatches"))
    assert lab.is_running()
    lab.interrupt()
    lab.wait()
    lab.output(3).locator(".gl-rows tbody tr", has_text="softmax").click()
    expect(lab.output(3).locator(".gl-glsl")).to_contain_text("void main()")
    assert_readable(lab.output(3))

    lab.run(4, 5, 6)
    expect(lab.output(5).locator(".gl-table")).to_contain_text("an open inspector")
    for index in (5, 6):
        expect(lab.output(index).locator(".js-plotly-plot").first).to_be_visible()
        assert_readable(lab.output(index), [600])
