import json
import signal
import threading

import numpy as np
import pytest

import gpulab as gl
from gpulab.runs import launching, record
from gpulab.runs.job import Program

TRAINING = """import gpulab as gl
from tests.training.subjects import classifier, train_everything
steps = 10**9
history = train_everything(classifier(0.3), steps, schedule=None, checkpoint=gl.run_folder() / "checkpoint")
gl.record(last=history.loss[-1], broken=float("nan"))
"""


@pytest.fixture
def launch(tmp_path, pytestconfig):
    def launch(code, parameters=None, **options):
        (script := tmp_path / "script.py").write_text(code)
        program = Program(script)
        program.import_path += (str(pytestconfig.rootpath),)
        return launching.launch(program.job(parameters or {}, seed=7), tmp_path / "out", **options)

    return launch


def test_a_run_is_watched_interrupted_and_resumed(launch, tmp_path):
    stop = threading.Event()

    def watch(output):
        run = gl.open_run(tmp_path / "out")
        if run.status == "running" and run.metrics and run.record["step"]:
            stop.set()

    first = launch(TRAINING, watch=watch, stop=stop)
    assert (first.status, first.record["exit_code"], first.error) == ("interrupted", 130, None)
    (begun,) = first.histories
    with pytest.raises(FileExistsError, match=r"already has run\.json"):
        launch(TRAINING)

    run = launch(TRAINING, {"steps": len(begun.loss) + 500}, start="resume")
    assert gl.open_run(run.folder / "attempts/1").histories == [begun]
    (history,) = run.histories
    assert history.loss[:-500] == begun.loss
    assert (run.status, run.metrics["last"]) == ("finished", history.loss[-1])
    assert np.isnan(run.metrics["broken"])

    stored = json.loads((run.folder / "run.json").read_text(), parse_constant=pytest.fail)
    assert (stored["version"], stored["first_seed"], stored["seed"]) == (1, 7, 0)
    assert (stored["device"]["name"], stored["device"]["driver"]) == (gl.device_info().name, gl.device_info().driver)
    assert stored["memory"]["peak"] >= stored["memory"]["live"] > 0
    curve = stored["fits"][0]["curves"]["loss"]
    assert curve["high"][0] == pytest.approx(max(history.loss[: curve["width"]]))
    (update,) = (row for row in run.timings.step_rows if row.name == "adamw")
    assert update.gpu_us > 0
    assert update.phase == "optimizer"
    events = json.loads((run.folder / "trace.json").read_text())["traceEvents"]
    assert any(event["name"] == "adamw" and event["dur"] > 0 for event in events)


@pytest.mark.parametrize(
    ("ending", "exit_code", "error"),
    [
        ("1 / 0", 1, 'ZeroDivisionError: division by zero\nTraceback (most recent call last):\n  File "'),
        ("sys.exit(3)", 3, "it called sys.exit(3)"),
        ("gl.zeros(3)[gl.tensor([5])].sum()", 1, "IndexError"),
        (
            "while not gl.open_run(gl.run_folder()).metrics: time.sleep(0.02)\nos.kill(os.getpid(), 9)",
            128 + signal.SIGKILL,
            "the process was ended by signal 9",
        ),
    ],
    ids=["exception", "exit", "unread fault", "killed"],
)
def test_a_failed_run_keeps_what_it_had(launch, ending, exit_code, error):
    run = launch(f"import os, sys, time, gpulab as gl\nprint('größe')\ngl.record(score=2)\n{ending}")
    assert (run.status, run.record["exit_code"], run.metrics) == ("failed", exit_code, {"score": 2})
    assert run.error.startswith(error)
    assert run.recorded("score").tolist() == [2]
    assert (run.folder / "output.log").read_text("utf-8").startswith("größe\n")
    assert "traceEvents" in json.loads((run.folder / "trace.json").read_text())


VALIDATING = """import numpy as np, gpulab as gl
from gpulab.inspect.profiler import sampling
sampling._Work.stamping_cost = lambda work: 1e3  # as on a busy machine, the first sample uses up all the time for them
for size in range(1, 4):
    gl.ones(size).sum().item()
x = np.ones((400, 2), np.float32)
gl.fit(gl.nn.Linear(2, 2), x[:4], x[:4], batch_size=4, epochs=4, validation=(x, x))
"""


def test_the_step_is_a_training_step_however_long_validation_takes(launch):
    timings = launch(VALIDATING).timings
    assert {"forward", "backward", "optimizer"} <= {row.phase for row in timings.step_rows if row.gpu_us}
    assert timings.step.true_us > 0


GOING_ON = """import contextlib, numpy as np, gpulab as gl
ending = None
x, y = np.linspace(-1, 1, 258, dtype=np.float32).reshape(129, 2), np.arange(129) % 3
model, history = gl.nn.Linear(2, 3), None
for _ in range(3):
    history = gl.fit(model, x, y, history=history, lr=0.0, shuffle=False)
gl.record(true_loss=gl.evaluate(model, x, y).loss, true_accuracy=gl.evaluate(model, x, y).accuracy)
class Interrupt(gl.Callback):
    def on_progress(self, progress): raise KeyboardInterrupt
with contextlib.suppress(FloatingPointError, KeyboardInterrupt):
    if ending == "nan":
        gl.fit(model, x, y, epochs=5, loss=lambda output, target: (output - 1e9).log().mean())
    if ending == "interrupt":
        gl.fit(model, x, y, callbacks=[Interrupt()])
"""


def test_training_that_goes_on_is_recorded_once_and_weighted(launch):
    run = launch(GOING_ON)
    (history,) = run.histories
    assert (run.status, len(history.loss), history.epoch_ends) == ("finished", 9, [3, 6, 9])
    assert sum(path.stat().st_size for path in (run.folder / "series").iterdir()) == 8 * (4 * 9 + 3 + 2)
    for name in ("loss", "accuracy"):
        assert run.metrics[name] == history.latest()[name] == pytest.approx(run.metrics[f"true_{name}"], 1e-5)


@pytest.mark.parametrize(("ending", "status"), [("nan", "failed"), ("interrupt", "interrupted")])
def test_training_that_was_cut_short_has_not_finished_even_if_the_script_goes_on(launch, ending, status):
    run = launch(GOING_ON, {"ending": ending})
    assert (run.status, len(run.histories)) == (status, 2)
    if ending == "nan":
        assert run.error.startswith("NonFiniteError: the loss is NaN in step 1")
        assert run.histories[1] == gl.History()


SPAWNING = """import multiprocessing, gpulab as gl
rate = 1
def read(): return rate
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        gl.record(rate=pool.apply(read))
"""


def test_a_spawned_process_has_the_parameters_too(launch):
    assert launch(SPAWNING, {"rate": 5}).metrics == {"rate": 5}


def test_a_folder_takes_one_run_at_a_time(launch, tmp_path):
    with launching.claimed(tmp_path / "out", "run"), pytest.raises(FileExistsError, match="another run"):
        launch("", start="resume")
    assert not (tmp_path / "out" / record.FILE).exists()


def test_an_interrupt_that_comes_before_the_process_has_started_is_not_lost(launch):
    (stop := threading.Event()).set()
    run = launch("import time\ntime.sleep(1000)", stop=stop)
    assert (run.status, run.record["exit_code"]) == ("interrupted", 130)


def test_the_third_interrupt_kills_a_run_that_will_not_stop(launch):
    def press_ctrl_c(output):
        if "sleeping" in output:
            raise KeyboardInterrupt

    asleep = "try:\n        print('sleeping'), time.sleep(1000)\n    except KeyboardInterrupt:\n        pass"
    run = launch(f"import time\nwhile True:\n    {asleep}", watch=press_ctrl_c)
    assert (run.status, (run.folder / "output.log").read_text()) == ("interrupted", "sleeping\n" * 3)
