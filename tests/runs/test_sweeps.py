import concurrent.futures
import multiprocessing
import os

import pytest

import gpulab as gl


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

    with pytest.warns(UserWarning, match="another seed"):
        gl.sweep(make_trial(), {"a": 1, "b": 10}, tmp_path)
    with pytest.raises(FileExistsError, match="has a sweep of"):
        gl.sweep(lambda a: None, {"a": 1}, tmp_path)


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
