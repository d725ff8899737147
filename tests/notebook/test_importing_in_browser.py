import pytest
from playwright.sync_api import expect

from tests.notebook.jupyterlab import assert_readable


@pytest.mark.xdist_group("browser")
def test_the_views_of_a_deep_import_are_readable(lab):
    lab.open(
        "%load_ext gpulab\nimport torch\nx = torch.randn(2, 3, 8)\n"
        "theirs = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 8), 12).eval()",
        "%gpulab import net theirs x",
        "net.layers[7].norm1.eps = 0.5\n%gpulab compare theirs --no-gradients",
        "%gpulab inspect --show parameter layers.0.linear1.weight",
    )
    lab.run()
    expect(lab.output(2)).to_contain_text("They part at layers.7.norm1")
    lab.output(3).locator("select[data-do=name]:visible").select_option(label="layers.9")
    expect(lab.output(3).locator("[data-part=panes]:visible")).to_contain_text("layers.9.self_attn.in_proj_weight")
    for index in (1, 2, 3):
        assert_readable(lab.output(index))
