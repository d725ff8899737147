"""`make test-windows`: the Windows wheels under Wine, installed with pip and used as their users would."""

import os
import pickle
import shutil
from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch

import gpulab as gl
from gpulab.bench.case import Library
from gpulab.bench.cases import all_cases
from gpulab.cli.lab import TUTORIALS
from tests.course import classroom
from tests.helpers import assert_close
from tests.systems import table_values
from tests.systems.wheels import assert_complete, assert_the_demo_learned, wheel_for
from tests.systems.wine import running_windows

TOOLS = Path(os.environ["GPULAB_TOOLS"])
RUNS = Path(__file__).with_name("windows_runs.py")
TRAINING = """steps = 10**9
import numpy as np, gpulab as gl
print("größe ≥ 1")
x = np.random.default_rng(0).normal(size=(64, 4))
model = gl.nn.Sequential(gl.nn.Linear(4, 8), gl.nn.Dropout(0.2), gl.nn.Linear(8, 2))
history = gl.fit(model, x, (x[:, 0] > 0) * 1, steps=steps, batch_size=8, checkpoint=gl.run_folder() / "checkpoint")
"""


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    with running_windows(tmp_path_factory.mktemp("wine"), TOOLS / "mingw/bin/x86_64-w64-mingw32-gcc") as windows:
        scripts = install(windows, "3.12")
        windows.python, windows.gpulab = rf"{scripts}\python.exe", rf"{scripts}\gpulab.exe"
        yield windows


def install(windows, version):
    assert_complete(wheel := wheel_for(version, "win_amd64"))
    return windows.install(TOOLS / f"windows{version}/python.exe", wheel)


def training(windows, name):
    """Writes TRAINING as a script or a notebook, with the line ends and the byte order mark that Notepad gave."""
    parameters, rest = TRAINING.split("\n", 1)
    cells = [nbformat.v4.new_code_cell(parameters, metadata={"tags": ["parameters"]}), nbformat.v4.new_code_cell(rest)]
    text = TRAINING if name.endswith(".py") else nbformat.writes(nbformat.v4.new_notebook(cells=cells))
    (windows.home / name).write_text(text, "utf-8-sig", newline="\r\n")
    return name


@pytest.mark.parametrize("version", ["3.11", "3.12", "3.14"])
def test_the_demo_learns_the_digits(windows, version):
    gpulab = windows.gpulab if version == "3.12" else rf"{install(windows, version)}\gpulab.exe"
    assert_the_demo_learned(windows.run(gpulab, "demo"))


def test_the_doctor_finds_no_fault(windows):
    assert "Windows" in windows.run(windows.gpulab, "doctor")


def test_a_script_prints_tables_to_a_pipe(windows):
    code = "import gpulab as gl; print(gl.summary(gl.nn.Linear(3, 2), gl.ones(1, 3)), gl.describe(gl.randn(99)))"
    assert "Linear" in windows.run(windows.python, "-c", code)


@pytest.fixture(scope="module")
def table(windows):
    windows.run(windows.python, table_values.__file__, "table.pickle")
    return pickle.loads((windows.home / "table.pickle").read_bytes())


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_the_op_table_has_pytorchs_values_and_gradients(table, case):
    expected = table_values.results(Library(torch), case.peer or case.run, case, np.float64)
    for actual, value in zip(table[case.name], expected, strict=True):
        assert_close(actual, value, **{} if value.dtype.kind == "f" else {"tolerance": 0})


@pytest.mark.parametrize("tutorial", ["01_first_network", "04_writing_kernels"])
def test_a_tutorial_runs_and_gets_its_report(windows, tutorial):
    shutil.copy(TUTORIALS / f"{tutorial}.ipynb", windows.home)
    windows.run(windows.gpulab, "run", f"{tutorial}.ipynb", "--out", rf"runs\{tutorial}")
    run = gl.open_run(windows.home / "runs" / tutorial)
    assert run.status == "finished"
    assert any(row.gpu_us for row in run.timings.rows)
    assert "data-figure" in (run.folder / "report.html").read_text("utf-8")


@pytest.mark.parametrize("name", ["train.py", "train.ipynb"])
def test_an_interrupted_run_resumes_as_if_it_had_never_stopped(windows, name):
    command = ["run", training(windows, name), "--seed", "1", "--out"]
    windows.run(windows.python, RUNS, "interrupt", 1, f"cut {name}", *command, f"cut {name}", status=130)
    first = gl.open_run(windows.home / f"cut {name}")
    assert (first.status, first.error) == ("interrupted", None)
    assert "größe ≥ 1" in (first.folder / "output.log").read_text("utf-8")
    steps = len(first.histories[0].loss) + 50
    windows.run(windows.gpulab, *command, f"cut {name}", "--resume", "-p", f"steps={steps}")
    windows.run(windows.gpulab, *command, f"whole {name}", "-p", f"steps={steps}")
    resumed, whole = gl.open_runs(first.folder, windows.home / f"whole {name}")
    assert (resumed.status, resumed.histories[0].loss) == ("finished", whole.histories[0].loss)
    # It did not begin again.
    assert resumed.record["counters"]["dispatches"] < whole.record["counters"]["dispatches"]


def test_a_run_saves_its_checkpoint_when_its_command_is_killed(windows):
    windows.run(windows.python, RUNS, "abandon", "left", "run", training(windows, "left.py"), "--out", "left")
    assert gl.open_run(windows.home / "left").status == "interrupted"
    assert gl.load(windows.home / "left/checkpoint/checkpoint.safetensors", numpy=True)


def test_the_third_ctrl_c_kills_a_run_that_will_not_stop(windows):
    stubborn = "while True:\n    with contextlib.suppress(KeyboardInterrupt):\n        time.sleep(1000)"
    (windows.home / "deaf.py").write_text(f"import contextlib, time, gpulab as gl\ngl.record(score=1)\n{stubborn}")
    windows.run(windows.python, RUNS, "interrupt", 3, "deaf", "run", "deaf.py", "--out", "deaf", status=130)
    assert gl.open_run(windows.home / "deaf").status == "interrupted"


def test_a_sweep_loses_only_the_trial_that_crashes(windows):
    crash = "ctypes.windll.kernel32.TerminateProcess(ctypes.c_void_p(-1), 0xC0000005)"
    code = f"import ctypes, gpulab as gl\nname = 'a'\nif name == 'nul':\n    {crash}\ngl.record(size=len(name))"
    (windows.home / "trial.py").write_text(code)
    windows.run(windows.gpulab, "sweep", "trial.py", "--out", "grid", "-p", "name=nul,a:b?", status=1)
    runs = {run.parameters["name"]: run for run in gl.open_runs(windows.home / "grid")}
    assert runs["a:b?"].metrics == {"size": 4}
    assert runs["nul"].error.startswith("the process crashed with Windows status 0xC0000005")
    assert (windows.home / "grid/report.html").exists()


def test_a_record_is_replaced_while_it_is_read(windows):
    windows.run(windows.python, RUNS, "replace_while_reading")


def test_the_lab_serves_the_tutorials(windows):
    assert str(sorted(path.name for path in TUTORIALS.glob("*.ipynb"))) in windows.run(windows.python, RUNS, "lab")


def test_a_class_is_graded_though_a_notebook_crashes_and_hangs(windows):
    classroom.write_lesson(windows.home)
    (folder := windows.home / "class").mkdir()
    double = classroom.answer("double", classroom.DOUBLE)
    square = f"import gpulab as gl\nsquare = gl.Kernel({classroom.SQUARE!r})\n%gpulab exercise square"
    for name, cells in {"Zoë": [double], "rough": ["import os; os._exit(3)", "while True: pass", square]}.items():
        (folder / f"{name}.ipynb").write_text(classroom.notebook(*cells), "utf-8-sig", newline="\r\n")
    windows.run(windows.gpulab, "course", "--copy-only")
    windows.run(windows.gpulab, "grade", "class", "--lesson", "week 1.py", "--seconds", "30")
    _, rough, zoe = (folder / "grades.csv").read_text("utf-8").splitlines()
    assert zoe == '"Zoë",3,6,3,0,""'
    assert rough.startswith('"rough",3,6,0,3,') and "crashed its process" in rough and "did not end" in rough
