import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
from gpulab.inspect.downsampling import Downsampled
from gpulab.runs.comparing import Runs
from gpulab.runs.curves import GrowingCurve, StoredCurve, all_values

VERSION_1 = Path(__file__).parents[1] / "fixtures/version1/run"


def test_a_run_of_version_1_opens():
    """The fixture may never be made anew."""
    run = gl.open_run(VERSION_1)
    assert (run.status, run.parameters, run.metrics["score"]) == ("finished", {"steps": 12}, 4)
    assert run.histories[0].validation_steps == [3, 6, 9, 12]
    assert run.histories[0].validation_loss[-1] == run.metrics["validation_loss"]
    assert run.recorded("score").tolist() == [0, 1, 4]
    assert "adamw" in run.timings.table(None)
    assert gl.open_runs(VERSION_1.parent, VERSION_1).records()[0]["steps"] == 12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:100], "damaged"),
        (lambda text: "[]", "not the record of a gpulab run"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "has format 2"),
        (lambda text: text.replace('"status"', '"state"'), "lacks 'status'"),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, change, message):
    (tmp_path / "run.json").write_text(change((VERSION_1 / "run.json").read_text()))
    with pytest.raises(gl.FormatError, match=f"{tmp_path.name}.*{message}"):
        gl.open_run(tmp_path)


def test_a_run_that_fell_silent_is_lost(tmp_path):
    silent = json.loads(Path(shutil.copy(VERSION_1 / "run.json", tmp_path)).read_text())
    (tmp_path / "run.json").write_text(json.dumps(silent | {"status": "running", "updated": "2020-01-01T00:00+00:00"}))
    assert gl.open_run(tmp_path).status == "lost"


@settings(max_examples=25)
@given(st.lists(st.integers(1, 700), min_size=1, max_size=4))
def test_a_stored_curve_is_the_live_one(tmp_path, gains):
    values, rng = [], np.random.default_rng(0)
    growing = GrowingCurve(tmp_path, 0, values)
    for gain in gains:
        values += np.where(rng.random(gain) < 0.1, np.inf, rng.random(gain)).tolist()
        stored = json.loads(json.dumps(growing.store(), allow_nan=False))
    assert all_values(tmp_path, stored).tolist() == values
    for name in ("steps", "mean", "low", "high"):
        np.testing.assert_allclose(
            getattr(StoredCurve(stored), name), getattr(Downsampled().follow(values), name), 1e-8
        )


@pytest.mark.parametrize(
    ("metric", "best"), [("val_acc", 1), ("accuracy@5", 1), ("F1", 1), ("score_loss", 0), ("x", 0)]
)
def test_the_best_run_is_not_the_worst(metric, best):
    runs = Runs(gl.open_run(VERSION_1) for _ in range(2))
    runs[0].metrics, runs[1].metrics = {metric: 0}, {metric: 1}
    assert runs.best(metric) is runs[best]


def test_record_takes_only_numbers():
    gl.record(a=1, b=np.float32(2), c=gl.tensor(3.0))
    for wrong in ("1", [1], np.zeros(2), gl.zeros(2), None):
        with pytest.raises(TypeError, match="loss must be one number"):
            gl.record(loss=wrong)
