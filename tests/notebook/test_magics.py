"""The magics that build, train and time a network, in an IPython with no front end."""

import gc
import json
import re
import runpy
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from IPython.core.completer import provisionalcompleter
from IPython.core.error import UsageError
from IPython.utils.capture import capture_output

import gpulab as gl
from gpulab.notebook.magics import magic
from gpulab.notebook.views.curves import Curves

PLOT = "application/vnd.plotly.v1+json"


@pytest.fixture
def show(shell):
    """Runs a cell where there are data and a small network, and returns what it shows."""

    def run(cell):
        with capture_output() as captured:
            shell.run(cell)
        data = [output.data for output in captured.outputs]
        text, html = ("\n".join(each.get(kind, "") for each in data) for kind in ("text/plain", "text/html"))
        return SimpleNamespace(text=captured.stdout + text, html=html, plots=[d[PLOT] for d in data if PLOT in d])

    run("x = np.random.default_rng(0).normal(size=(64, 4))\ny = (x[:, 0] > 0).astype(int)")
    run("%gpulab net net --input x.shape[1:]")
    run("%%gpulab block body\nLinear(8, activation='tanh')\nLinear(2)")
    return run


def test_importing_gpulab_loads_no_notebook_library():
    code = "import sys, gpulab; print(sorted({'IPython', 'plotly', 'ipywidgets'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_help_and_state(show):
    text = show("%gpulab").text
    assert "net, with 58 parameters in blocks: body" in text
    for name, command in magic.all_commands().items():
        assert command.summary in text
        assert re.match(rf"usage: %+gpulab {name}", show(f"%gpulab {name} --help").text)
    assert gl.device_info().name in show("%gpulab devices").text


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("%gpulab tr", "train"),
        ("%%gpulab wa", "watch"),
        ("%gpulab train x y --ep", "--epochs"),
        ("%gpulab summary ne", "net"),
    ],
)
def test_completion(shell, show, typed, offered):
    shell.Completer.use_jedi = False
    with provisionalcompleter():
        assert offered in [each.text for each in shell.Completer.completions(typed, len(typed))]


def test_words_end_at_spaces_outside_brackets_and_quotes():
    line = """train x[:, 0] (a, "b )")  --to "mes poids.py" --name='a b' # a remark"""
    assert magic.split_words(line) == ["train", "x[:, 0]", '(a, "b )")', "--to", "mes poids.py", "--name=a b"]


@given(st.lists(st.text("ab-=/.é", min_size=1)))
def test_plain_words_are_split_as_they_are(words):
    assert magic.split_words("  ".join(words)) == words


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("%gpulab trian", "no command 'trian'"),
        ("%gpulab watch", "takes a whole cell"),
        ("%%gpulab summary\nnet", "single %"),
        ("%gpulab net other", "--input 1,8,8"),
        ("%gpulab net 2d --input 4", "cannot be a variable"),
        ("%gpulab net net --input 4,0", "at least 1"),
        ("%gpulab net net --input 1x8x8", "cannot evaluate 1x8x8"),
        ("%gpulab block body", "above its layers"),
        ("%gpulab export x", "not a network"),
        ("%gpulab train x labels", "'labels' is not defined"),
        ("%gpulab train x y y y", "the inputs and the targets"),
        ("%gpulab train x y --epochs many", "invalid int"),
        ("%gpulab train x y[:5]", "one row for each example"),
        ("%gpulab train x y --momentum 0.5", "for --optimizer sgd"),
        ("%gpulab train x y --optimizer lion", "adamw, adam, sgd"),
        ("%gpulab train x y --schedule cosin", "cosine, linear"),
        ("%gpulab profile", "not a Profile"),
        ("%%gpulab profile --trace no/such/folder.json\ndel net", "cannot write"),
        ("%gpulab memory --since x", "not a MemoryStats"),
        ("%gpulab export --to net.txt", r"must end in \.py"),
    ],
)
def test_a_mistake_is_one_message_and_loses_nothing(shell, show, cell, words):
    net = shell.user_ns["net"]
    with pytest.raises(UsageError, match=words):
        show(cell)
    assert shell.user_ns["net"] is net


def test_a_block_shows_what_was_kept_and_its_errors_name_the_cells_line(shell, show):
    show("%%gpulab block head\nLinear(3)")
    shown = show("%%gpulab block body\nLinear(8, activation='tanh')\nLinear(5)")
    assert re.search(r"Linear\(4, 8, activation='tanh'\) .* kept\n.*Linear\(8, 5\) .* new\n.*size: head\.0", shown.text)
    with pytest.raises(gl.BlockError, match="line 3: there is no layer called Tan; did you mean Tanh"):
        show("%%gpulab block body\nLinear(8)\nTan()")
    assert "blocks are now: head" in show("%gpulab block body --remove").text
    assert shell.user_ns["net"].head[0].in_features == 4


def test_training_leaves_plain_figures_and_goes_on_with_its_optimiser(shell, show):
    net, cell = shell.user_ns["net"], "%gpulab train x[:48] y[:48] --validation x[48:] y[48:] --epochs 30 --lr 0.03"
    shown = show(cell)
    assert net.history.validation_accuracy[-1] > 0.85
    assert "finished. step 30 / 30" in shown.text
    (plot,) = shown.plots
    assert [trace.get("name", trace["type"]) for trace in plot["data"]] == ["training", "validation"] * 2 + ["bar"]
    table = re.sub(r"(<[^>]*>)+", " ", shown.html)
    assert re.search(r"linear [^%]+% body\.0 forward In\[4\]:2 .* bias, tanh", table)
    assert re.search(r"adamw [^%]+% optimizer In\[5\]:1", table)

    optimizer, last_loss = net.optimizer, net.history.loss[-1]
    assert show(f"{cell} --no-dashboard").text.startswith("History(60 steps")
    assert net.optimizer is optimizer
    assert net.history.loss[30] < last_loss
    assert "input [48, 4]" in show("%gpulab summary").text
    assert "%gpulab train x[:48] y[:48]" in show("%gpulab memory --top 100").text

    show("%%gpulab block body\nLinear(8, activation='tanh')\nLinear(2, bias=False)")
    show(cell)
    assert net.optimizer is not optimizer


def test_the_dashboard_shows_the_training_step_when_validation_takes_longer(show):
    html = show(
        "%gpulab train x[:8] y[:8] --validation np.tile(x, (9, 1)) np.tile(y, 9) --batch-size 8 --epochs 4"
    ).html
    assert sorted(re.findall(r"<td>(linear\w*)</td>(?:<td class(?:(?!</td>).)*</td>){2}<td>body.0</td>", html)) == [
        "linear",
        "linear_grad_weight",
    ]


def test_running_the_cells_again_takes_no_more_memory(show):
    def live_bytes():
        for width in (9, 8):
            show(f"%%gpulab block body\nLinear({width}, activation='tanh')\nLinear(2)")
            show("%gpulab train x[:48] y[:48]")
        gc.collect()
        return gl.memory_stats().live

    assert live_bytes() == live_bytes()


def test_the_dashboard_ends_at_a_loss_that_is_not_finite(show):
    train = "%gpulab train x y --batch-size 16 --no-shuffle"
    shown = show(f"x[40] = np.inf\ntry:\n    {train}\nexcept FloatingPointError as error:\n    print(error)")
    assert "failed. step 2 / 4" in shown.text
    assert "in step 3" in shown.text


def test_data_of_the_wrong_shape_is_explained(show):
    with pytest.raises(ValueError, match=r"built for examples of shape \(4,\), and these have \(3,\)"):
        show("%gpulab train x[:, :3] y")


def test_the_curves_of_a_long_run_are_no_larger_and_keep_a_spike():
    def drawn(steps):
        history = gl.History(loss=[1.0] * (steps - 100) + [50.0] + [1.0] * 99)
        return Curves().follow(history).plot()["data"]

    short, long = drawn(800), drawn(800 * 1024)
    assert [len(trace["y"]) for trace in long] == [len(trace["y"]) for trace in short]
    assert max(trace["y"].max() for trace in long) == 50


def test_export_carries_a_layer_defined_in_a_cell(shell, show, tmp_path):
    show("SCALE = 3\nclass Scaled(nn.Module):\n    def forward(self, x):\n        return F.silu(x) * SCALE")
    show("%%gpulab block head\nScaled()")
    cell = f"%gpulab export --to '{tmp_path}/mon réseau.py'"
    show(cell)
    net, model = shell.user_ns["net"], runpy.run_path(tmp_path / "mon réseau.py")["load"]()
    np.testing.assert_array_equal(model(net.example_input(3)).numpy(), net(net.example_input(3)).numpy())
    with pytest.raises(UsageError, match="--overwrite"):
        show(cell)


def test_a_profiled_cell_runs_as_a_cell_does(shell, show, tmp_path):
    shown = show(f"%%gpulab profile first --trace '{tmp_path}/trace.json'\n\nz = gl.ones(64).sin()\n6 * 7")
    profile = shell.user_ns["first"]
    assert (shell.user_ns["_"], shell.user_ns["z"].shape) == (42, (64,))
    assert [(each.line[-2:], each.code) for each in profile.dispatches] == [(":3", "z = gl.ones(64).sin()")]
    assert "Roofline" in json.dumps(shown.plots)
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert re.search(r"\ncos .* new\b", show("%%gpulab profile --compare first\nz = z.cos()").text)
    assert "No dispatch ran" in show("%%gpulab profile\npass").html


@pytest.mark.parametrize("command", ["profile", "watch"])
def test_an_error_in_a_timed_cell_is_raised(shell, show, command):
    with pytest.raises(ZeroDivisionError):
        show(f"%%gpulab {command}\nz = gl.ones(4)\n1 / 0")
    assert shell.user_ns["z"].tolist() == [1] * 4


def test_watch_and_memory(show):
    gc.collect()
    show("%gpulab memory --baseline")
    shown = show("%%gpulab watch\nkept = [gl.ones(1 << 18) for _ in range(4)]")
    assert re.search(r"fill +forward +In\[\d+\]:2", shown.text)
    text = show("%gpulab memory --top 100").text
    assert "since the baseline +4.0 MiB" in text
    assert re.search(r"4\.0 MiB +4 +1\.0 MiB +kept\[…\]", text)
    assert re.search(r"net .*Linear\(8, activation='tanh'\)", text)


def test_a_layers_name_stays_text_in_every_view(show):
    show("model = nn.Sequential()\nmodel.add_module('<img src=x>%{y}$', nn.Linear(4, 2))\nbatch = gl.ones(2, 4)")
    call = "out = model(batch)  # <img src=x>"
    cells = [f"%%gpulab profile\n{call}", f"%%gpulab profile --compare _profile\n{call}", f"%%gpulab watch\n{call}"]
    for cell in [*cells, "%gpulab summary model batch", "%gpulab memory --top 999", "%gpulab train model x y"]:
        shown = show(cell)
        assert "&lt;img src=x&gt;" in shown.html
        assert "<img src=x" not in shown.html
        assert not re.search(r"<img|%\{y\}\$", json.dumps(shown.plots))


def test_the_view_of_a_large_profile_stays_small(show):
    lines = "\n".join(["z = z.sin()"] * 600)
    show("z = gl.ones(4)")
    shown = show("%%gpulab profile\nwith gl.fusion(False):\n    " + lines.replace("\n", "\n    "))
    assert "350 quicker dispatches are not listed" in shown.html
    assert len(shown.html) + len(json.dumps(shown.plots)) < 400_000
