import concurrent.futures
import multiprocessing
import os

import pytest

import gpulab as gl
from gpulab.runs.fingerprints import digest, function_parts


def make_trial():
    def trial(a, b=0):  # a local function, which travels as one from a notebook does
        with (gl.run_folder() / "visits").open("a") as visits:
            visits.write(os.environ.get("GPULAB_DEVICE", "?"))
        if a == 2 and (gl.run_folder() / "visits").stat().st_size == 1:
            os.kill(os.getpid(), 9)
        return {"loss": a + b, "seed": gl.initial_seed()}

    return trial


def visits(runs):
    return [(run.folder / "visits").read_text() for run in runs]


def test_a_crash_loses_no_other_trial_and_a_second_call_runs_what_is_missing(tmp_path, capsys):
    runs = gl.sweep(make_trial(), {"a": [2, 1], "b": 10}, tmp_path, devices=[3, 4], seed=5)
    assert [(run.name, run.status) for run in runs] == [("a=2,b=10", "failed"), ("a=1,b=10", "finished")]
    assert sorted(visits(runs)) == ["3", "4"]
    assert "signal 9" in capsys.readouterr().out

    runs = gl.sweep(make_trial(), {"a": [2, 1, 3], "b": 10}, tmp_path, seed=5)
    assert [len(each) for each in visits(runs)] == [2, 1, 1]
    assert [run.metrics for run in runs] == [{"loss": loss, "seed": 5} for loss in (12, 11, 13)]
    assert (runs.best("loss").parameters["a"], runs.best("loss", highest=True).parameters["a"]) == (1, 3)
    assert gl.open_runs(tmp_path).records() == runs.records()

    assert gl.sweep(make_trial(), {"a": 1, "b": 10}, tmp_path, keep_finished=True)[0].metrics["seed"] == 5
    (again,) = gl.sweep(make_trial(), {"a": 1, "b": 10}, tmp_path)
    assert "1 trial again that had finished with another seed" in capsys.readouterr().out
    assert (again.metrics["seed"], len(visits([again])[0])) == (0, 1)
    assert gl.open_run(again.folder / "attempts/1").metrics["seed"] == 5
    assert (again.folder / "attempts/1/visits").exists()
    assert all(run.name in (tmp_path / "report.html").read_text("utf-8") for run in runs)
    with pytest.raises(FileExistsError, match="has a sweep of"):
        gl.sweep(lambda a: None, {"a": 1}, tmp_path)


def test_trials_have_the_shaders_that_are_swapped(tmp_path):
    def trial(x):
        return gl.tensor([x]).relu().item()

    source = gl.kernels.shader_source("relu").replace("float op_relu(float x) {", "float op_relu(float x) { x += 7;")
    try:
        gl.kernels.swap_shader("relu", source)
        assert gl.sweep(trial, {"x": 2.0}, tmp_path)[0].metrics == {"result": 9}
    finally:
        gl.kernels.restore_shader()
    assert gl.sweep(trial, {"x": 2.0}, tmp_path)[0].metrics == {"result": 2}


def test_a_trial_runs_again_when_a_module_of_its_own_changes(tmp_path):
    (script := tmp_path / "a.py").write_text("import gpulab as gl, helper\nn = 1\ngl.record(loss=n * helper.K)")

    def run_with(helper):
        (tmp_path / "helper.py").write_text(helper)
        return gl.sweep(script, {"n": 2}, tmp_path / "out")[0]

    first = run_with("K = 3")
    script.write_text("# a remark\n" + script.read_text())
    assert run_with("K  =  3  # the same").record == first.record
    assert (first.metrics, run_with("K = 40").metrics) == ({"loss": 6}, {"loss": 80})


NOTEBOOK = """import dataclasses, numpy as np
@dataclasses.dataclass
class Config:
    depth: int = 2
class Net:
    def forward(self, x): return x + 1
def helper(x): return x * scale if x in {"a", "b"} else helper(x)
config, scale, data, loss = Config(), 3, np.arange(4), 5
def trial(lr, width=8): return helper(Net().forward(data)).loss + config.depth
"""


def fingerprint(code):
    exec(code, names := {"__name__": "__main__"})
    return digest(function_parts(names["trial"]))


def test_a_functions_fingerprint_covers_what_it_reaches_and_nothing_else():
    changes = [("= 2", "= 3"), ("x + 1", "x + 2"), ("x * scale", "x / scale"), ("(), 3", "(), 4"), ("(4)", "(5)")]
    changed = {fingerprint(NOTEBOOK.replace(*change)) for change in [*changes, ("=8", "=9"), ("Config()", "Config(1)")]}
    assert len(changed - {fingerprint(NOTEBOOK)}) == 7
    assert fingerprint("# a remark\n\n" + NOTEBOOK.replace(", 5\n", ", 6\n")) == fingerprint(NOTEBOOK)


def process_pool():
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def dask_cluster():
    from distributed import Client

    return Client(n_workers=1, threads_per_worker=1, host="127.0.0.1", scheduler_port=0, dashboard_address=None)


@pytest.mark.parametrize("make_executor", [process_pool, dask_cluster])
def test_a_crash_does_not_break_an_executor(tmp_path, make_executor):
    with make_executor() as executor:
        with pytest.warns(UserWarning, match="1 of 2 trials"):
            runs = gl.sweep(make_trial(), {"a": [2, 1]}, tmp_path, executor=executor, progress=False)
        assert [run.status for run in runs] == ["failed", "finished"]
        assert not gl.sweep(make_trial(), {"a": [2, 1]}, tmp_path, executor=executor).unfinished


class FarAway(concurrent.futures.ThreadPoolExecutor):
    """Its worker has none of our folders, and it loses the trial with a=0."""

    def submit(self, function, job, folder, *rest):
        def lose():
            raise ConnectionError("the worker has gone")

        return super().submit(function, job, folder / "no/such", *rest) if job.parameters["a"] else super().submit(lose)


def test_workers_need_no_shared_folder_and_may_be_lost(tmp_path):
    with FarAway() as executor:
        lost, done = gl.sweep(make_trial(), [{"a": 0}, {"a": 1}], tmp_path, executor=executor)
    assert lost.status == "failed"
    assert "the worker has gone" in lost.error
    assert (done.status, done.recorded("loss").tolist(), len(visits([done])[0])) == ("finished", [1], 1)


@pytest.mark.parametrize(("grid", "message"), [({"a": []}, "no points"), ([1], "list of dicts"), ({"c": 1}, "'c'")])
def test_a_bad_grid_starts_nothing(tmp_path, grid, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gl.sweep(make_trial(), grid, tmp_path / "out")
    assert not (tmp_path / "out").exists()
