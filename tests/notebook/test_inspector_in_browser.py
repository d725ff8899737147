import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.xdist_group("browser")

SETUP = """
%load_ext gpulab
import gpulab as gl
from gpulab import nn
x = gl.arange(3 * 300 * 500).float().reshape(3, 300, 500)
x[2, 123, 456] = float("nan")
net, batch = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)), gl.randn(16, 8)
net.add_module("<img src=x onerror=window.hit=1>", nn.ReLU())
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
    expect(view.locator(".gl-heading b")).to_have_text(["<img src=x onerror=window.hit=1> activation"])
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
