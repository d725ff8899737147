"""Blocks and the summary in JupyterLab: live, and as a notebook from someone else, whose HTML is sanitised."""

import nbformat
import pytest
from playwright.sync_api import expect

from tests.notebook.jupyterlab import WIDTHS, assert_readable, layout_faults

pytestmark = pytest.mark.xdist_group("browser")

CELLS = [
    "%load_ext gpulab\n%gpulab net net --input 1,8,8",
    "%%gpulab block my-features\nConv2d(4, 3)",
    "%%gpulab block head\nFlatten()\nLinear(16, activation='relu')\nResidual(LayerNorm(), Linear(16))\nLinear(10)",
    "%gpulab summary",
]
MENDED = """%%gpulab block features
nn.Conv2d(1, 4, 3, padding=1, padding_mode='reflect', activation='leaky_relu')
Parallel(Conv2d(2, 1), [Conv2d(2, 1), ReLU()])"""


def build(lab):
    lab.open(*CELLS)
    lab.run(0)
    lab.start(1)
    lab.wait()
    lab.run(2)
    expect(lab.output(2)).to_contain_text("input → my-features (failed, left out) → head")
    lab.cell(1).locator(".cm-content").fill(MENDED)
    lab.run(1, 3)
    expect(lab.output(1)).to_contain_text("input → features → head")


def open_untrusted(lab):
    lab.open(*nbformat.read(lab.save(), 4).cells)
    expect(lab.output(3)).to_contain_text("LayerNorm")
    expect(lab.output(3).locator("style")).to_have_count(0)


def assert_all_is_in_sight(lab):
    size = lab.page.viewport_size
    for index in (1, 2, 3):
        assert_readable(lab.output(index))
        table = lab.output(index).locator("table")
        layout_faults(table, min(WIDTHS))
        assert table.evaluate("table => table.offsetWidth <= table.parentElement.clientWidth + 1")
        lab.page.set_viewport_size(size)
    conv, norm = (lab.output(3).locator(f"div[title*='{kind}(']").first.bounding_box() for kind in ("Conv2d", "Norm"))
    assert (conv["width"], conv["height"]) == (norm["width"], norm["height"]) == (124, 64)
    assert lab.output(3).locator("img").evaluate_all("all => all.length > 9 && all.every(edges => edges.naturalWidth)")


def test_a_mended_cell_takes_its_place_and_the_views_are_readable_trusted_or_not(lab):
    build(lab)
    assert_all_is_in_sight(lab)
    open_untrusted(lab)
    assert_all_is_in_sight(lab)
