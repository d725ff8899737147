"""Blocks stand in the order in which their cells were first tried, and every cell says so."""

import pytest
from IPython.utils.capture import capture_output


@pytest.fixture
def run(shell):
    """Runs a cell, which may fail, and returns its text."""

    def run(cell, cell_id=None):
        with capture_output() as captured:
            shell.run_cell(cell, store_history=True, cell_id=cell_id)
        return captured.stdout + captured.stderr + "".join(each.data["text/plain"] for each in captured.outputs)

    run("%gpulab net net --input 4")
    return run


@pytest.mark.parametrize(
    "failing",
    ["body\nLiner(8)", "body\nLinear(8", "body --before nothing\nTanh", "body --befor x\nTanh", "body --net nt\nTanh"],
)
def test_a_block_that_is_mended_late_takes_its_place(shell, run, failing):
    run(f"%%gpulab block {failing}")
    assert "input → body (failed, left out) → head" in run("%%gpulab block head\nLinear(2)")
    assert "input → body → head\n" in run("%%gpulab block body\nLinear(8)")
    assert [layer.in_features for block in shell.user_ns["net"] for layer in block] == [4, 8]


@pytest.mark.parametrize("failing", ["my-body\nLinear(8)", "train\nLinear(8)", "bdy\nLiner(8)", "\nLinear(8)"])
def test_a_failed_cell_keeps_its_place_under_a_new_name(run, failing):
    run(f"%%gpulab block {failing}", "first")
    run("%%gpulab block head\nLinear(2)", "second")
    assert "input → body → head\n" in run("%%gpulab block body\nLinear(8)", "first")


def test_failures_show_the_order_and_a_removed_block_returns_to_its_place(run):
    for name in "abc":
        run(f"%%gpulab block {name}\nLinear(3)")
    assert "input → a → b (its last change failed) → c" in run("%%gpulab block b\nLiner(3)")
    assert "b (its last change failed)" in run("%gpulab summary --no-time")
    assert "input → a → c" in run("%gpulab block b --remove")
    assert "input → a → b → c" in run("%%gpulab block b\nTanh()")
    assert "input → a → d (failed, left out) → b → c" in run("%%gpulab block d --before b\nTan()")
    assert "input → a → b → c" in run("%gpulab block d --remove")
    run("%gpulab net net --input 4")
    run("%%gpulab block c\nTanh()")
    assert "input → c → a\n" in run("%%gpulab block a\nTanh()")


def test_a_new_network_does_not_replace_data(shell, run):
    assert "del x" in run("x = np.ones((3, 4))\n%gpulab net x --input 4")
    assert shell.user_ns["x"].shape == (3, 4)


def test_the_table_names_what_a_number_was_taken_for(run):
    run("%gpulab net net --input 2,8,8")
    assert "Conv2d(2, 16, 3, stride=2)" in run("%%gpulab block body\nConv2d(16, 3, 2)")


def test_training_goes_on_after_an_export_and_a_failed_block(shell, run, tmp_path):
    run("shared = nn.Linear(4, 4)")
    run("%%gpulab block body\nshared\nLinear(2)")
    train = "%gpulab train np.eye(4) np.arange(4)%2 --steps 2 --no-dashboard"
    run(train)
    assert "Wrote" in run(f"%gpulab export --to '{tmp_path}/model.py'")
    run("%%gpulab block body\nLiner(2)")
    run(train)
    assert len(shell.user_ns["net"].history.loss) == 4


def test_the_summary_finds_the_batch_of_a_model_with_a_last_batch_of_its_own(run):
    run("model = nn.Linear(4, 2)\nmodel.last_batch = 'mine'")
    run("%gpulab train model np.eye(4) np.arange(4)%2 --no-dashboard --no-gradients")
    assert "input [4, 4]" in run("%gpulab summary model --no-time")
