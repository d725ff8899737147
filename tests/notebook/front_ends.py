"""A tour of every kind of view, which any front end must pass."""

from contextlib import contextmanager

from playwright.sync_api import expect

from tests.notebook.imitations import Imitation
from tests.notebook.jupyterlab import Notebook7, assert_readable

_SETUP = """
%load_ext gpulab
import numpy as np, gpulab as gl
x = np.random.default_rng(0).normal(size=(6400, 8))
y = (x[:, 0] > 0).astype(int)
net = gl.nn.Sequential(gl.nn.Linear(8, 16), gl.nn.Tanh(), gl.nn.Linear(16, 2))
cube = gl.arange(3 * 40 * 50).float().reshape(3, 40, 50)
"""
_CELLS = _SETUP, "%gpulab train net x y --steps 1000000000", "%gpulab inspect cube"
# How light the text of each view is, and whatever is painted behind it or behind a table's heading.
_LIGHTNESS = """root => {
    const lightness = (color) => color.match(/[\\d.]+/g).slice(0, 3).reduce((sum, part) => sum + part / 765, 0);
    const behind = (element) => {
        const color = getComputedStyle(element).backgroundColor;
        return color === "rgba(0, 0, 0, 0)" ? behind(element.parentElement) : color;
    };
    return [...root.querySelectorAll(".gl-view, .gl-view th")].map((each) =>
        [lightness(getComputedStyle(each).color), lightness(behind(each))]);
}"""


@contextmanager
def front_end(lab, name):
    """Notebook 7, VS Code or Colab on `lab`'s server, in the dark theme. An error in an imitation fails the test."""
    page, errors = lab.page.context.new_page(), []
    if name == "Notebook 7":
        host = Notebook7(page, lab.folder, lab.address)
    else:
        host = Imitation(page, lab.address, name)
        page.on("pageerror", lambda error: errors.append(error.stack or error.message))
    try:
        host.open(*_CELLS)
        host.set_theme("dark")
        yield host
        assert not errors
    finally:
        print(*errors, sep="\n")
        host.set_theme("light")
        host.close_notebook()
        page.close()


def _assert_light_on_dark(view):
    found = view.evaluate(_LIGHTNESS)
    assert found and all(text > 0.7 and background < 0.3 for text, background in found), found
    assert_readable(view, [600])


def tour(host):
    host.run(0)
    host.start(1)
    output = host.output(1)
    curve = output.locator(".gl-live .scatterlayer .js-line").first
    expect(curve).not_to_have_attribute("d", curve.get_attribute("d"))
    expect(output.locator(".gl-live .gl-table")).to_contain_text("bias, tanh")
    expect(output.locator(".gl-live .gl-table")).to_contain_text("In[2]:1")
    _assert_light_on_dark(output)

    host.interrupt()
    host.wait()
    expect(output.locator(".gl-live")).to_have_count(0)
    expect(output.locator(".js-plotly-plot .barlayer .point").first).to_be_attached()
    output.locator(".gl-rows tbody tr", has_text="adamw").click()
    expect(output.locator(".gl-detail .gl-heading")).to_contain_text("adamw")
    expect(output.locator(".gl-glsl")).to_contain_text("exp_avg_sq")
    _assert_light_on_dark(output)

    host.run(2)
    view = (output := host.output(2)).locator(".gl-live-inspector")
    expect(view).to_have_attribute("aria-busy", "false")
    view.get_by_label("axis 0", exact=True).select_option("index")
    expect(view.locator("[data-part=status]")).to_contain_text("[0, :, :]")
    expect(output.locator(".gl-still")).to_be_hidden()
    _assert_light_on_dark(output)
