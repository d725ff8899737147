"""`%%gpulab profile`, `%%gpulab watch`, `%gpulab memory` and the dashboard, in an IPython with no front end."""

import re
from types import SimpleNamespace

import pytest
from IPython.core.error import UsageError
from IPython.utils.capture import capture_output

from gpulab.inspect.profiler.profile import Profile
from gpulab.notebook import dashboard
from gpulab.notebook.views.curves import Curves
from gpulab.training.callbacks import Progress
from gpulab.training.history import History
from tests.notebook import test_magics

show = test_magics.show
PROFILE = "%%gpulab profile {} --no-roofline\n{}".format


@pytest.mark.parametrize("ending", ["1 / 0", "raise KeyboardInterrupt", "z = ("])
def test_a_profile_that_fails_leaves_the_earlier_one(shell, show, ending):
    show(PROFILE("before", "z = gl.ones(4)"))
    earlier = shell.user_ns["before"]
    with pytest.raises((ZeroDivisionError, KeyboardInterrupt, UsageError)):
        show(PROFILE("before", f"z = z.sin()\n{ending}"))
    assert shell.user_ns["before"] is earlier
    show(PROFILE("before", "z = z.cos()"))
    assert [each.name for each in shell.user_ns["before"].dispatches] == ["cos"]


def test_a_profile_of_a_first_run_says_that_it_compiled(shell, show):
    for name in ("first", "second"):
        show(PROFILE(name, "z = gl.ones(7).sin().tanh().cos().log1p().numpy()"))
    assert "This run compiled" in str(shell.user_ns["first"])
    assert not shell.user_ns["second"].caveats


def test_an_interrupted_profile_is_kept_where_it_replaces_nothing(shell, show):
    with pytest.raises(KeyboardInterrupt):
        show(PROFILE("part", "z = gl.ones(4)\nraise KeyboardInterrupt"))
    assert [each.name for each in shell.user_ns["part"].dispatches] == ["fill"]


def test_a_profile_replaces_nothing_but_a_profile(shell, show):
    show("calls = []\ndef step(): calls.append(1)")
    for name in ("step", "sum"):
        with pytest.raises(UsageError, match=f"{name} is in use"):
            show(PROFILE(name, "step()"))
    assert shell.run("step(); calls") == [1]
    assert "this profile is in _profile" in show(PROFILE("loss", "loss = gl.ones(1)")).text
    assert shell.user_ns["loss"].item() == 1
    assert isinstance(shell.user_ns["_profile"], Profile)


def test_fills_and_transfers_share_a_bar_for_each_kind(show):
    show("%%gpulab block head\nLinear(3)\nLinear(2)")
    (plot,) = show("%gpulab train x y --steps 30 --batch-size 16").plots
    names = plot["layout"]["xaxis3"]["ticktext"]
    chores = [name.partition(" ×")[0] for name in names if re.match("fill|padding|upload|next batch", name)]
    assert len(chores) == len(set(chores)) >= 2
    assert [name.partition(" ×")[0] for name in names[-len(chores) :]] == chores
    assert names.count("linear") == 4


def test_the_headline_counts_every_row_alike(show):
    show("from gpulab.notebook.train import train\nmodel = nn.Linear(1, 2)")
    show("model.load_state_dict({'weight': gl.zeros(2, 1), 'bias': gl.tensor([1.0, 0.0])})")
    labels = "np.array([0] * 32 + [1] * 97)"  # the last batch is one row, which is wrong
    assert "accuracy 24.8%" in show(f"train(model, np.zeros((129, 1)), {labels}, lr=0.0, shuffle=False);").text


def test_a_dashboard_that_goes_on_shows_the_whole_run_and_its_own_rate(show, monkeypatch):
    history = History(loss=[1.0] * 1000)
    progress = Progress(None, None, None, history, total_steps=1020, epochs=None, step=1000)
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(dashboard, "time", clock)
    with capture_output() as captured:
        (board := dashboard.Dashboard()).on_start(progress)
        history.loss += [0.5] * 20
        progress.step, clock.now = 1020, 4.0
        board.on_end(progress)
    above, figure, _ = (output.data for output in captured.outputs)
    assert re.search(r"step 1,020 / 1,020, .*steps a second 5\n", above["text/plain"])
    assert "continued from step 1,000" in above["text/html"]
    layout = figure[test_magics.PLOT]["layout"]
    assert (layout["xaxis"]["range"], [shape["x0"] for shape in layout["shapes"]]) == ([0, 1020], [1000])


def test_curves_follow_a_run_that_goes_back():
    curves = Curves().follow(History(loss=[3.0, 2.0, float("nan")])).follow(History(loss=[3.0, 2.0]))
    assert (curves.series["loss"].mean.tolist(), curves.plot()["layout"]["shapes"]) == ([3, 2], [])
