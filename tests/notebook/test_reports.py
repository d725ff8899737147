"""`gpulab run`, `report` and `sweep` as commands, and their reports in a file and in a notebook."""

import json
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import nbformat
import pytest
from IPython.core.error import UsageError
from IPython.utils.capture import capture_output
from playwright.sync_api import expect

import gpulab as gl
from gpulab.cli import main
from gpulab.notebook import following
from gpulab.notebook.html.static_figures import static_figure
from gpulab.notebook.report import report_parts
from gpulab.notebook.views.curves import training_figure
from gpulab.runs import attempts, record
from tests.notebook.jupyterlab import assert_readable

VERSION_1 = Path(__file__).parents[1] / "fixtures/version1/run"
HOSTILE = "</script><img src=x onerror=document.title='injected'>"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def copy_of_run(name, **changes):
    folder = Path(shutil.copytree(VERSION_1, name)).absolute()
    record.write_json(folder / record.FILE, record.read(folder) | changes)
    return folder


def write_notebook(*cells):
    cells = [nbformat.v4.new_code_cell(cell) for cell in cells]
    cells[0].metadata.tags = ["parameters"]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), "book.ipynb")


def test_a_script_gets_parameters_arguments_and_its_seed_again(capsys):
    Path("sibling.py").write_text("")
    Path("a.py").write_text("import sys, random, sibling\nlr = 1\nprint(__name__, lr, sys.argv[1:], random.random())")
    assert main(["run", "a.py", "-p", "lr=0.5", "--args", "--out", "x"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("__main__ 0.5 ['--out', 'x']")
    (folder,) = Path("runs").iterdir()
    before = (folder / "run.json").read_bytes()
    assert main(["run", "a.py", "--out", str(folder)]) == 2
    assert "--resume" in capsys.readouterr().err
    assert main(["run", "a.py", "--out", str(folder), "--resume"]) == 0
    assert capsys.readouterr().out == printed
    assert (folder / "attempts/1/run.json").read_bytes() == before
    assert "__main__ 0.5" in (folder / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("ending", "error"),
    [("1 / 0", "ZeroDivisionError in cell 3"), ("import os; os.kill(os.getpid(), 9)", "the kernel died in cell 3")],
)
def test_a_failed_notebook_keeps_its_outputs(ending, error):
    write_notebook("%load_ext gpulab\nsize = 1\ntwice = 2 * size", "print('twice is', twice)", ending, "print('no')")
    assert main(["run", "book.ipynb", "--out", "out", "-p", "size=21"]) == 1
    assert gl.open_run("out").error.startswith(error)
    nbformat.validate(executed := nbformat.read("out/executed.ipynb", 4))
    assert (executed.cells[1].outputs[0].text, executed.cells[3].outputs) == ("twice is 42\n", [])
    assert "twice is 42" in Path("out/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("command", "number"),
    [
        (["run", "book.ipynb"], signal.SIGTERM),
        (["run", "a.py"], signal.SIGKILL),
        (["sweep", "a.py", "-p", "n=1,2,3", "--devices", "0"], signal.SIGTERM),
    ],
)
def test_ending_the_command_interrupts_the_run(command, number):
    code = "n = 0\nimport gpulab as gl, time\ngl.record(begun=1)\ntime.sleep(200)"
    write_notebook(code, "print('no')")
    Path("a.py").write_text(code)

    def wait_until(is_so):
        deadline = time.monotonic() + 120
        while not any(is_so(gl.open_run(path)) for path in Path("out").rglob("run.json") if "partial" not in str(path)):
            assert time.monotonic() < deadline
            time.sleep(0.05)

    with subprocess.Popen([sys.executable, "-m", "gpulab", *command, "--out", "out"]) as process:
        try:
            wait_until(lambda run: run.metrics)
        finally:
            process.send_signal(number)
    assert process.returncode == (130 if number == signal.SIGTERM else -number)
    wait_until(lambda run: run.status == "interrupted")
    assert len(gl.open_runs("out")) == 1
    if command[0] == "sweep":
        assert "Not started: n=2; n=3" in Path("out/report.html").read_text("utf-8")


def test_a_sweep_fails_if_a_trial_does(capsys):
    Path("a.py").write_text("import gpulab as gl\nn = 1\ngl.record(loss=1 / n)")
    assert main(["sweep", "a.py", "--out", "out", "-p", "n=4,0"]) == 1
    assert "n=0: ZeroDivisionError" in capsys.readouterr().out
    assert "<b>0.25</b>" in Path("out/report.html").read_text("utf-8")
    assert main(["report", "nowhere"]) == 2
    assert "no run in" in capsys.readouterr().err


def test_the_report_has_the_notebooks_figure():
    run = gl.open_run(VERSION_1)
    drawn = next(part for part in report_parts([run]) if not isinstance(part, str))
    for stored, live in zip(drawn.data, training_figure(run.histories[0]).data, strict=True):
        assert stored.x.tolist() == live.x.tolist()
        assert stored.y == pytest.approx(live.y, 1e-8)


def test_a_notebook_opens_compares_and_follows(shell):
    def shown(line):
        with capture_output() as captured:
            shell.run(line)
        return json.dumps([output.data for output in captured.outputs])

    copy_of_run("a b", parameters={"steps": 99})
    folder = copy_of_run("going", status="running", updated=record.now())
    assert "adamw" in shown("%gpulab report 'a b'")
    assert ">99<" in shown("%gpulab report 'a b' going")
    threading.Timer(0.2, record.conclude, [folder, 3, "it went wrong"]).start()
    assert "it went wrong" in shown("%gpulab report going --follow")
    with pytest.raises(UsageError, match="no run in"):
        shell.run("%gpulab report nowhere")


def test_a_checkpoint_that_refuses_the_train_magic_is_a_refused_resume():
    Path("saved").write_text("a file, where a folder should be")
    setup = "%load_ext gpulab\nimport gpulab as gl\nnet, x = gl.nn.Linear(1, 1), gl.ones(2, 1)"
    write_notebook(setup, "%gpulab train net x x --checkpoint saved")
    assert main(["run", "book.ipynb", "--out", "refused", "--quiet"])
    assert attempts.is_refused(gl.open_run("refused"))
    assert not attempts.is_refused(gl.open_run(copy_of_run("run", error="CheckpointError: only by its text")))


def test_following_waits_for_a_resume_that_has_yet_to_begin(monkeypatch):
    folder = copy_of_run("run", status="interrupted")
    changes = [{}, {}, {"status": "running", "started": record.now()}, {"status": "finished", "metrics": {"new": 1}}]
    with monkeypatch.context() as patch:
        patch.setattr(following, "_RESUME_SECONDS", 600)
        patch.setattr(time, "sleep", lambda seconds: record.write(folder, record.read(folder) | changes.pop(0)))
        assert following.follow_runs(folder)[0].metrics == {"new": 1}
    monkeypatch.setattr(following, "_RESUME_SECONDS", 0)
    assert following.follow_runs(folder)[0].status == "finished"


def test_a_comparison_has_every_run_and_every_parameter():
    defaults = {"lr": "0.125", "depth": "7", "loss": "'mse'"}
    for n in range(30):
        copy_of_run(f"runs/r{n}", parameters={"lr": n, "loss": "false"} if n else {}, defaults=defaults)
    copy_of_run("runs/without_defaults", parameters={})
    runs = gl.open_runs("runs")
    columns = runs.columns()
    assert columns["lr"][:2] + columns["lr"][-1:] == ["0.125", "1", "0.125"]
    assert columns["parameter_loss"][:2] == ["mse", "'false'"]
    assert (
        runs.records()[0] == {"run": "r0", "status": "finished", "lr": 0.125, "parameter_loss": "mse"} | runs[0].metrics
    )
    table, figure, dispatches = report_parts(runs)
    assert "depth = 7" in table
    assert all(f">{run.name}<" in table and f">{run.name}<" in dispatches for run in runs)
    assert len({trace.name for trace in figure.data}) == len({trace.line.color for trace in figure.data}) == 31


def test_an_earlier_record_does_not_pass_validation_off_as_its_step():
    rows = [row | {"in_step": row["phase"] == "forward"} for row in record.read(VERSION_1)["dispatches"]]
    run = gl.open_run(copy_of_run("run", dispatches=rows))
    assert run.timings.step is None
    parts = report_parts([run])
    assert any("No training step was timed" in part for part in parts if isinstance(part, str))
    assert not [trace for part in parts for trace in getattr(part, "data", ()) if trace.type == "bar"]


def test_a_static_figure_has_the_values_in_their_places():
    axes = {"xaxis": {"range": [0, 4]}, "yaxis": {"type": "log", "range": [-2, 2]}}
    drawn = static_figure({"data": [{"x": [0, 1, 2, 4], "y": [100, 1, None, 0.1], "name": HOSTILE}], "layout": axes})
    assert 'd="M0.0 0.0h0L250.0 500.0M1000.0 750.0h0"' in drawn
    assert re.findall(r'y="([\d.]+)%"[^>]*"end">([^<]*)', drawn)[:2] == [("100.00", "0.01"), ("75.00", "0.1")]
    assert "<img" not in drawn
    assert static_figure({"data": [{"type": "heatmap", "z": [[1]]}]}) is None
    assert static_figure({"data": [{"type": "bar", "x": ["a"], "y": [1]}]}) is None


@pytest.mark.xdist_group("browser")
def test_reports_are_readable_with_scripts_and_in_jupyterlabs_viewer(lab):
    for n in range(14):
        copy_of_run(f"runs/learning_rate=0.00{n}", parameters={"learning_rate": n})
    assert main(["report", "runs"]) == main(["report", str(VERSION_1), "--out", str(lab.folder / "one.html")]) == 0
    for has_scripts in (True, False):
        with lab.page.context.browser.new_context() as context:
            page = context.new_page()
            for path in (lab.folder / "one.html", Path("runs/report.html").absolute()):
                text = path.read_text("utf-8")
                page.set_content(text if has_scripts else re.sub("(?s)<script>.*?</script>", "", text))
                expect(page.locator(".js-line" if has_scripts else ".gl-curve").first).to_be_attached()
                assert_readable(page.locator("main"))
                assert page.locator(".modebar-btn[data-title*=Share]").count() == 0
    lab.command("docmanager:open", path="one.html")
    viewer = lab.page.frame_locator(".jp-HTMLViewer iframe")
    expect(viewer.locator(".gl-curve").first).to_be_visible()
    assert "Trust HTML" in viewer.locator("noscript .gl-note").inner_text()
    lab.command("application:close")


@pytest.mark.xdist_group("browser")
def test_reports_draw_offline_and_text_stays_text(lab):
    odd = copy_of_run("<b>odd", parameters={"steps": HOSTILE}, error=f"{HOSTILE}\n{HOSTILE}", metrics={HOSTILE: 1})
    (odd / "output.log").write_text(HOSTILE)
    assert main(["report", str(odd)]) == main(["report", str(odd), str(VERSION_1)]) == 0
    context = lab.page.context.browser.new_context(offline=True)
    page, problems = context.new_page(), []
    page.on("pageerror", problems.append)
    page.on("request", lambda request: request.url.endswith(".html") or problems.append(request.url))
    for path in (odd / "report.html", Path("comparison.html").absolute()):
        page.goto(path.as_uri())
        expect(page.locator(".scatterlayer .js-line").first).to_be_attached()
        assert HOSTILE in page.inner_text("body")
        assert page.title().endswith("gpulab")
    context.close()
    assert not problems


@pytest.mark.xdist_group("browser")
def test_a_followed_run_moves_in_jupyterlab(lab):
    folder = copy_of_run("going", status="running", updated=record.now(), metrics={"score": 111})
    lab.open(f"%load_ext gpulab\n%gpulab report {folder} --follow")
    lab.start(0)
    expect(lab.output(0).locator(".gl-live")).to_contain_text("111")
    record.write(folder, record.read(folder) | {"metrics": {"score": 222}})
    expect(lab.output(0).locator(".gl-live")).to_contain_text("222")
    assert_readable(lab.output(0))
    record.conclude(folder, 0, None)
    expect(lab.output(0)).to_contain_text("finished after")
    expect(lab.output(0).locator(".gl-live")).to_have_count(0)
