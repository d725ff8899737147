import re

import nbformat
import pytest
from playwright.sync_api import expect

from tests.notebook.jupyterlab import assert_readable

pytestmark = pytest.mark.xdist_group("browser")

SETUP = """
%load_ext gpulab
import gpulab as gl
from gpulab import nn
x = gl.arange(3 * 300 * 500).float().reshape(3, 300, 500)
x[2, 123, 456] = float("nan")
net, batch = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)), gl.randn(16, 8)
net.add_module("<img src=x onerror=hit=1>", nn.ReLU())
"""


def settled(view):
    expect(view).to_have_attribute("aria-busy", "false")
    return view


def test_the_controls_change_what_is_shown(lab):
    lab.open(SETUP, "%gpulab inspect x", "%gpulab inspect net batch")
    lab.run()

    view = settled(lab.output(1).locator(".gl-live-inspector"))
    status, picture = view.locator("[data-part=status]"), view.locator(".gl-picture")
    expect(lab.output(1).locator(".gl-still")).to_be_hidden()
    expect(view).to_contain_text("1 NaN")
    expect(picture.locator("circle")).to_have_count(2)
    first = picture.locator("image").get_attribute("href")

    view.get_by_label("axis 0", exact=True).select_option("index")
    expect(status).to_contain_text("[0, :, :]")
    expect(view).to_contain_text("1 non-finite outside this slice")
    expect(picture.locator("image")).not_to_have_attribute("href", first)
    settled(view).get_by_label("axis 0 slide").fill("1")
    expect(status).to_contain_text("[1, :, :]")

    settled(view)
    picture.hover(position={"x": 41, "y": 17})
    expect(view.locator(".gl-tip")).to_contain_text("min 1.5e+05")
    lab.page.mouse.down()
    picture.hover(position={"x": 140, "y": 60})
    lab.page.mouse.up()
    expect(status).to_contain_text("[1, 0:45, 0:")

    view.get_by_role("button", name="Find worst").click()
    expect(view.locator(".gl-element")).to_contain_text("[2, 123, 456] = NaN")
    settled(view)
    picture.locator("text", has_text="361957").click(force=True)
    expect(view.locator(".gl-element")).to_contain_text("[2, 123, 457] = 3619570x48B0BCA0")
    lab.page.keyboard.press("ArrowDown")
    expect(view.locator(".gl-element")).to_contain_text("[2, 124, 457] = 362457")

    view = settled(lab.output(2).locator(".gl-live-inspector"))
    view.get_by_role("button", name="activation", exact=True).click()
    view.get_by_role("button", name="<img src=x").click()
    expect(view.locator(".gl-heading b")).to_have_text(["<img src=x onerror=hit=1> activation"])
    view.get_by_role("button", name="1", exact=True).click()
    expect(view.locator(".gl-heading b")).to_have_text(["1 activation"])
    view.get_by_label("beside its gradient").check()
    expect(view.locator(".gl-heading b")).to_have_text(["1 activation", "1 activation gradient"])
    view.get_by_label("minus").select_option(label="0 activation")
    expect(view.locator(".gl-heading b")).to_have_text(["1 activation", "0 activation", "difference"])
    settled(view)
    assert lab.page.evaluate("window.hit") is None

    path = lab.save()
    assert path.stat().st_size < 400_000
    lab.close_notebook()
    lab.path = path  # opened again, with a kernel that knows nothing of the widgets
    lab.command("docmanager:open", path=path.name)
    expect(lab.output(1).locator(".gl-still .gl-element")).to_contain_text("[2, 124, 457]")
    expect(lab.output(2).locator(".gl-still .gl-picture:visible")).to_have_count(3)
    expect(lab.output(2).locator(".jp-OutputArea-child:visible")).to_have_count(1)


def test_typing_a_range_and_views_that_fall_behind(lab):
    train = "%gpulab train net batch batch[:, :3] --steps 3 --no-dashboard\n%gpulab grads net"
    lab.open(SETUP, train, "%gpulab inspect net --gradient", "%gpulab inspect x[0]", "net[2] = nn.Linear(8, 3)")
    lab.run(0, 1, 2, 3)
    keyboard, view = lab.page.keyboard, settled(lab.output(3).locator(".gl-live-inspector"))
    status = view.locator("[data-part=status]")
    view.get_by_label("axis 0 start").click(click_count=3)
    keyboard.type("20")
    keyboard.press("Tab")
    expect(status).to_contain_text("[20:300, :]")
    settled(view)
    keyboard.type("50")  # over the old value, which Tab selected
    keyboard.press("Enter")
    expect(status).to_contain_text("[20:50, :]")
    expect(view.get_by_label("axis 0 stop")).to_be_focused()
    view.get_by_label("axis 1 stop").fill("9999")
    keyboard.press("Enter")
    expect(view.get_by_label("axis 1 stop")).to_have_value("500")

    for cell in (1, 2):
        assert_readable(lab.output(cell))
    lab.run(4)
    expect(lab.output(1)).to_contain_text("The layers of net have changed")
    other = settled(lab.output(2).locator(".gl-live-inspector"))
    notice = other.locator("[data-part=notice]")
    expect(notice).to_contain_text("The layers of net have changed")
    notice.get_by_role("button", name="Refresh").click()
    expect(notice).to_be_empty()

    restarted = view.get_by_text("The kernel has been restarted")
    expect(restarted).to_be_hidden()
    lab.page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(restarted).to_be_visible()


def test_an_untrusted_notebook_shows_the_heat_map_and_none_of_its_labels_as_text(lab):
    lab.open(SETUP, "%gpulab inspect net batch")
    lab.run()
    lab.open(*nbformat.read(lab.save(), 4).cells)
    output = lab.output(1)
    expect(output.get_by_alt_text("The heat map")).to_be_visible()
    expect(output.locator("style, button:visible")).to_have_count(0)
    assert not re.search(r"\d from |_Screen", output.inner_text())
