"""What the commands do to folders that have work in them. The sweep of version 1 may never be made anew."""

import json
import math
import shutil
from pathlib import Path

import pytest

import gpulab as gl
from gpulab.cli import main

VERSION_1 = Path(__file__).parents[1] / "fixtures/version1/sweep"
RESUME = ["run", "sweep/train.py", "--resume", "--out"]
FINISHED, INTERRUPTED = "sweep/lr=0.01", "sweep/lr=0.1"


@pytest.fixture(autouse=True)
def beside_a_sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(VERSION_1, "sweep")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*") if "lock" not in path.name}


def test_a_sweep_of_version_1_goes_on_and_keeps_its_trials_in_the_report(capsys):
    (begun,) = gl.open_run(INTERRUPTED).histories
    untouched, trace = contents(FINISHED), Path(INTERRUPTED, "trace.json").read_bytes()
    assert main(["sweep", "sweep/train.py", "--out", "sweep", "-p", "lr=0.1"]) == 0
    assert "lr=0.01" in capsys.readouterr().out
    runs = gl.open_runs("sweep")
    assert [(run.status, len(run.histories[0].loss)) for run in runs] == [("finished", 8)] * 2
    assert runs[1].histories[0].loss[:4] == begun.loss
    assert runs[1].timings.step.runs <= 4  # so it did not begin again
    assert runs.shared_settings["steps"] == "8"
    assert Path(INTERRUPTED, "attempts/1/trace.json").read_bytes() == trace
    assert any(event["name"] == "adamw" for event in json.loads(trace)["traceEvents"])
    assert all(f">{run.name}<" in Path("sweep/report.html").read_text("utf-8") for run in runs)
    assert main(["sweep", "sweep/train.py", "--out", "sweep", "-p", "lr=0.01,0.1"]) == 0
    assert contents(FINISHED) == untouched


def test_a_trial_begins_again_if_its_checkpoint_is_of_other_code():
    checkpoint = Path(INTERRUPTED, "checkpoint/checkpoint.safetensors").read_bytes()
    script = Path("sweep/train.py")
    script.write_text(script.read_text().replace('"batch_size": 4', '"batch_size": 2'))
    assert main(["sweep", "sweep/train.py", "--out", "sweep", "-p", "lr=0.1"]) == 0
    assert gl.open_run(INTERRUPTED).histories[0].epoch_ends == [6]
    assert Path(INTERRUPTED, "attempts/2/checkpoint/checkpoint.safetensors").read_bytes() == checkpoint
    assert gl.open_runs("sweep").columns()["code"] == ["train.py #1", "train.py #2"]


def test_a_refused_resume_changes_nothing(capsys):
    before = contents("sweep")
    assert main([*RESUME, FINISHED, "-p", "lr=0.05", "--quiet"]) == 2
    assert "0.05" in capsys.readouterr().err
    for mistake in (["--seed", "1"], ["-p", "lr=fast"], ["-p", "rate=1"]):
        assert main([*RESUME, FINISHED, *mistake]) == 2
    assert contents("sweep") == before
    assert main([*RESUME, FINISHED, "-p", "steps=12"]) == 0
    run = gl.open_run(FINISHED)
    assert run.parameters == {"lr": 0.01, "steps": 12}
    assert run.histories[0].loss[:-4] == gl.open_run(VERSION_1 / "lr=0.01").histories[0].loss


def test_a_resume_that_fails_before_training_leaves_the_record_in_place():
    before = gl.open_run(FINISHED)
    Path("sweep/train.py").write_text("lr = 1\nimport no_such_module")
    assert main([*RESUME, FINISHED]) == 1
    assert (gl.open_run(FINISHED).record, gl.open_run(FINISHED).histories) == (before.record, before.histories)
    assert gl.open_run(f"{FINISHED}/attempts/1").error.startswith("ModuleNotFoundError")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ([*RESUME, "sweep"], "has a sweep"),
        (["run", "sweep/train.py", "--out", "sweep"], "has a sweep"),
        (["sweep", "sweep/train.py", "-p", "lr=1", "--out", FINISHED], "has a run"),
        (["report", "sweep", "--out", "sweep/train.py"], "is no report"),
    ],
)
def test_the_wrong_folder_is_refused(command, message, capsys):
    before = contents(".")
    assert main(command) == 2
    assert message in capsys.readouterr().err
    assert contents(".") == before


def test_no_run_hides_others(capsys):
    shutil.copy(f"{FINISHED}/run.json", "sweep")  # as an earlier release let `gpulab run --out sweep` do
    assert [run.name for run in gl.open_runs("sweep")] == ["lr=0.01", "lr=0.1"]
    for name in ("run.json", "sweep.json"):
        Path("sweep", name).unlink()
    assert main([*RESUME, "sweep"]) == 2
    assert "folders of other runs" in capsys.readouterr().err


def test_the_program_gets_what_is_reported_also_when_resumed(capsys):
    Path("a.py").write_text("flag, clip, shape, norm = True, 1.0, (1,), 'l2'\nprint((flag, clip, shape, norm))")
    given = ["-p", "flag=false", "-p", "clip=inf", "-p", "shape=2,3", "-p", "norm=none"]
    for options in (given, ["--resume"]):
        assert main(["run", "a.py", "--out", "out", *options]) == 0
        assert capsys.readouterr().out == "(False, inf, (2, 3), 'none')\n"
        assert gl.open_run("out").parameters == {"flag": False, "clip": math.inf, "shape": (2, 3), "norm": "none"}
    json.loads(Path("out/run.json").read_text(), parse_constant=pytest.fail)
    assert main(["sweep", "a.py", "--out", "grid", "-p", "flag=false", "-p", "clip=inf"]) == 0
    assert Path("grid/clip=+inf,flag=False/output.log").read_text() == "(False, inf, (1,), 'l2')\n"
