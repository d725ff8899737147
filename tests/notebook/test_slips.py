"""What someone who comes from PyTorch or pandas types into the magics."""

import re

import pytest
from IPython.core.error import UsageError
from IPython.utils.capture import capture_output

from gpulab.notebook.html import theme

SETUP = """
import pandas as pd
gl.manual_seed(0)
x = np.random.default_rng(0).standard_normal((16, 2))
y = (x[:, 0] > 0) * 1
df = pd.DataFrame(x, columns=["a", "b"]).assign(label=y)
%gpulab net net --input 2
net.block("head", "Linear(2)")
"""
# Its second step takes the root of a negative number.
DOOMED = """
class Doomed(nn.Linear):
    def forward(self, x):
        return self.bias.sqrt().expand(len(x), 1)

doomed, target = Doomed(2, 1), np.full(16, -1.0)
nn.init.constant_(doomed.bias, 0.01)
"""
TRAIN_DOOMED = "%gpulab train doomed x target --steps 5 --lr 0.1 --no-gradients"


@pytest.fixture(autouse=True)
def data(shell):
    shell.run(SETUP)


def failing(shell, cell, kind):
    """The HTML and the figures that a cell leaves before it raises."""
    with capture_output() as captured, pytest.raises(kind):
        shell.run(cell)
    html = "".join(output.data.get("text/html", "") for output in captured.outputs)
    return html, [plot for output in captured.outputs if (plot := output.data.get("application/vnd.plotly.v1+json"))]


def test_options_and_columns_may_be_spelled_as_in_python(shell):
    shell.run("rate = 0.25\n%gpulab train df label --batch_size 8 --lr rate --no_dashboard --no-gradients")
    net = shell.user_ns["net"]
    assert (len(net.history.loss), net.optimizer.param_groups[0]["lr"]) == (2, 0.25)


def test_a_slip_is_told_what_to_write(shell):
    shell.run("import torch\ntheirs = torch.nn.Linear(2, 2)")
    slips = {
        "train x y batch_size=8": "--batch-size 8",
        "train x y --loss mse": "mse_loss",
        "train x y --loss nn.CrossEntropyLoss": "an instance, CrossEntropyLoss()",
        "train x y --loss torch.nn.CrossEntropyLoss()": "the loss is PyTorch's",
        "train x y --loss torch.nn.functional.cross_entropy": "the loss is PyTorch's",
        "train x y --optimizer torch.optim.Adam": "the optimiser is PyTorch's",
        "train x y --validation 2": "train: validation=2",
        "train torch.utils.data.TensorDataset(torch.ones(4, 2))": "DataLoader(",
        "train x y --validation x": "needs its targets too",
        "train x y --max-grad-norm -1": "max_grad_norm must be at least 0",
        "train x y --schedule gl.optim.lr_scheduler.StepLR": "pass StepLR(optimizer, ...)",
        "train nn.Linear x y": "nn.Linear is a class",
        **{f"{command} theirs x y": "is a PyTorch model" for command in ("train", "summary", "inspect", "grads")},
    }
    for line, advice in slips.items():
        with pytest.raises(UsageError, match=re.escape(advice)):
            shell.run(f"%gpulab {line}")
    with pytest.raises(TypeError, match=re.escape("gl.randn(1, 2)")):
        shell.run("%gpulab summary net (1, 2)")


def test_the_network_and_the_kind_of_tensor_may_be_left_out(shell):
    for line, shown in [
        ("summary x[:5] --no-time", "input [5, 2]"),
        ("grads df label", "head.0"),
        ("inspect net x --show head.0", "head.0 activation"),
    ]:
        assert shown in failing(shell, f"%gpulab {line}\n1 / 0", ZeroDivisionError)[0]


def test_an_error_inside_two_magics_is_at_the_inner_ones_line(shell):
    with pytest.raises(ValueError, match="does not fit") as raised:
        shell.run("%%gpulab debug\n%gpulab summary x[:, :1]")
    (place, _) = raised.value._render_traceback_()
    assert place.endswith("line 2\n    %gpulab summary x[:, :1]")


def test_an_error_before_the_first_step_leaves_no_dashboard(shell):
    assert failing(shell, "%gpulab train x y.astype('f')", UsageError) == ("", [])
    with pytest.raises(ValueError, match=r"shape \(2,\), and these have \(3,\)"):
        shell.run("%gpulab train df.assign(c=0.0) label")


def test_summary_and_inspect_read_data_as_training_does(shell):
    for given in ("df[['a', 'b']]", "np.ones((16, 2), 'uint8')", "gl.tensor(np.ones((16, 2), 'uint8'))"):
        assert shell.run(f"gl.summary(net, {given}, timed=False)").input_shapes == ((16, 2),)
    assert shell.run("gl.Inspection(df).shape") == (16, 3)


def test_a_nan_leaves_a_note_and_a_red_mark_and_debug_names_the_same_step(shell):
    shell.run(DOOMED)
    for cell, note in [
        (TRAIN_DOOMED, "Stopped: the loss is NaN in step 2"),
        (f"%%gpulab debug\n{TRAIN_DOOMED}", "Step 1 of this cell is step 2 of the training"),
    ]:
        html, (plot,) = failing(shell, cell, FloatingPointError)
        assert note in html and "gl-selectable" not in html.replace(".gl-selectable", "")
        assert [mark["x0"] for mark in plot["layout"]["shapes"] if mark["line"]["color"] == theme.RED] == [2]
    html, _ = failing(shell, "%gpulab grads doomed\n1 / 0", ZeroDivisionError)
    assert html.count("there are non-finite values") == 1 and "the outputs of the model itself" in html


def test_a_finished_checkpoint_says_that_no_step_was_taken(shell, tmp_path):
    cell = f"%gpulab train x y --no-gradients --checkpoint {tmp_path}\n1 / 0"
    first, second = (failing(shell, cell, ZeroDivisionError)[0] for _ in range(2))
    assert "no step was taken" not in first and "no step was taken" in second


def test_looking_at_a_model_draws_none_of_its_random_numbers(shell):
    shell.run("""
import random
class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x) + (np.random.rand() + random.random() + self.generator.random())

noisy = Noisy(2, 2)
noisy.generator = np.random.default_rng(0)
states = lambda: str([np.random.get_state(), random.getstate(), noisy.generator.bit_generator.state])
before = states()
%gpulab summary noisy x --no-time
%gpulab grads noisy x y
""")
    assert shell.run("states() == before")
