import pytest
from IPython.core.error import UsageError
from playwright.sync_api import expect

import gpulab as gl
from gpulab.notebook.widgets.inspector import Inspector
from tests.notebook.jupyterlab import assert_readable

SETUP = """%load_ext gpulab
import gpulab as gl
from gpulab import nn

class ByHand(nn.Module):
    def forward(self, x):
        q = x.unflatten(2, (4, 4)).transpose(1, 2)
        scores = q @ q.mT / 2
        weights = scores.softmax(-1)
        return (weights @ q).transpose(1, 2).flatten(2)

net, x = nn.Sequential({"fused": nn.SelfAttention(16, 4), "by_hand": ByHand()}), gl.randn(1, 7, 16)
words = ["The", " ", "<img src=x onerror=hit=1>", "$x$", "\\n", "日本語", " café"]
with gl.values() as seen:
    net(x).sum().backward()
"""


def test_it_opens_at_the_first_nan_and_follows_a_later_backward():
    x = gl.randn(9, requires_grad=True)
    with gl.values() as seen:
        loss = (x.exp().neg().sqrt() + 1).sum()
    look = gl.Inspection(seen)
    assert look.key == ("op", "sqrt") and not look.has_gradient
    loss.backward()
    look.show_gradient()
    assert look.titles == ["sqrt", "sqrt op gradient"]


def test_tokens_label_only_what_they_fit():
    with gl.values() as seen:
        gl.nn.functional.scaled_dot_product_attention(gl.randn(2, 2, 2, 4), *gl.randn(2, 2, 2, 3, 4))
    inspector = Inspector(gl.Inspection(seen, tokens=[["le", "chat"], ["un", "chien"]], keys=["the", "old", "cat"]))
    assert ">chat<" in inspector.parts["panes"] and ">old<" in inspector.parts["panes"]
    inspector.act("slide", 1, 0)
    assert ">chien<" in inspector.parts["panes"] and ">old<" not in inspector.parts["panes"]
    assert "do not fit" in inspector.parts["status"]
    inspector.act("role", "rows", 1)
    assert "gl-attention" not in inspector.parts["panes"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("net x --layer fuzed", "No op fits the filter.*Layers: fused.qkv"),
        ("seen --name softmax", "have run already"),
        ("seen --tokens 3", "a list of words"),
        ("x --ops", "for a network"),
    ],
)
def test_slips(shell, line, message):
    shell.run(SETUP)
    with pytest.raises(UsageError, match=message):
        shell.run(f"%gpulab inspect {line}")


@pytest.mark.xdist_group("browser")
def test_ops_and_maps_live_and_saved_in_both_themes(lab):
    lab.open(
        SETUP, "%gpulab inspect seen --tokens words", "%gpulab inspect net x --layer by_hand --show op by_hand:div"
    )
    lab.run()
    maps, ops = (lab.output(index).locator(".gl-live-inspector") for index in (1, 2))
    expect(maps.locator(".gl-attention")).to_have_count(4)
    labels = ["The", "␣", "<img src=x…", "$x$", "\\n", "日本語", "café"]
    expect(maps.locator(".gl-attention").first.locator("text")).to_have_text(labels * 2)
    under_line = ops.locator(".gl-op-line:has-text('weights = scores.softmax(-1)') + button")
    expect(under_line).to_have_text("softmax")
    under_line.click()
    expect(ops.locator("[data-part=panes]")).to_contain_text("by_hand:softmax")

    maps.locator("button[value='by_hand:softmax']").click()
    maps.get_by_role("button", name="head 2").click()
    expect(maps.locator(".gl-heads span")).to_have_text(["head 2"])
    assert "The → café: 0." in maps.locator(".gl-attention").text_content()
    maps.get_by_role("button", name="Back").click()
    expect(maps.locator(".gl-attention")).to_have_count(4)
    assert lab.page.evaluate("window.hit") is None

    for is_saved in (False, True):
        if is_saved:
            lab.save()
            lab.reopen_without_kernel()
            expect(lab.output(1).locator(".gl-still .gl-attention:visible")).to_have_count(4)
            expect(lab.output(2).locator(".gl-still")).to_contain_text("scores = q @ q.mT / 2")
        for theme in ("dark", "light"):
            lab.set_theme(theme)
            ink = lab.page.evaluate("getComputedStyle(document.querySelector('.jp-Notebook')).color")
            expect(lab.output(1).locator(".gl-attention:visible text").first).to_have_css("fill", ink)
        for index in (1, 2):
            assert_readable(lab.output(index))
