import gc
import itertools
import json
import math
import runpy

import numpy as np
import pytest

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn, optim
from gpulab.inspect.profiler.sources import GENERATED, source_files
from tests.helpers import weaker_device


def training_step():
    model = nn.Sequential(nn.Linear(12, 20), nn.ReLU(), nn.Linear(20, 3))
    optimizer, x, y = optim.SGD(model.parameters(), 0.1), gl.ones(16, 12), gl.zeros(16, dtype=gl.int32)

    def step():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def profiled(work, times=1, **options):
    with gl.profile(**options) as profile:
        for _ in range(times):
            work()
    return profile


def test_a_dispatch_is_linked_to_its_line_layer_shader_and_buffers():
    profile = profiled(training_step())
    first, second = (each for each in profile.dispatches if each.name == "linear")
    assert (first.layer, first.phase, first.fused) == ("0", "forward", ("bias", "relu"))
    assert first.line.startswith("test_profile.py:")
    assert first.code == "loss = F.cross_entropy(model(x), y)"
    assert first.flops == 2 * 16 * 12 * 20 + 2 * 16 * 20
    assert first.bytes == 4 * (16 * 12 + 12 * 20 + 20 + 16 * 20)
    assert first.gpu_us > 0
    assert "void main()" in first.source
    writers = [second.writer_of(use.buffer) for use in second.buffers if use.access == "read"]
    assert [writer.step for writer in writers if writer] == [first.step]

    places = {(each.name, each.layer, each.phase, each.code) for each in profile.dispatches}
    assert ("linear_grad_weight", "2", "backward", first.code) in places
    assert ("sgd", "", "optimizer", "optimizer.step()") in places


def test_the_source_is_taken_apart_into_its_files():
    linear = next(each for each in profiled(training_step()).dispatches if each.name == "linear")
    files = source_files(linear)
    assert list(files)[:2] == [f"{linear.shader}.comp", GENERATED]
    assert "relu" in files[GENERATED]
    assert not any("#line" in text for text in files.values())


def test_replays_are_gathered_and_some_give_the_true_time():
    step = gl.capture(training_step())
    step(), step()
    profile = profiled(step, 8)
    (timing,) = profile.steps
    assert (timing.runs, len(profile.dispatches)) == (8, 8 * timing.dispatches)
    assert sum(row.calls for row in profile.rows) == len(profile.dispatches) == profile.counters.dispatches
    assert sorted({each.run for each in profile.dispatches if not each.stamped}) == [2, 6]
    assert timing.true_us == min(profile.executions[run].gpu_us for run in (2, 6))
    assert profile.gpu_us == pytest.approx(1e6 * profile.counters.compute)
    assert ("software device" in str(profile)) == gl.device_info().is_software


def test_profiling_changes_no_result():
    def losses():
        gl.manual_seed(0)
        step = gl.capture(training_step())
        return [step().item() for _ in range(5)]

    plain = losses()
    with gl.profile():
        assert losses() == plain


def test_only_the_work_inside_is_recorded_and_an_error_keeps_it():
    x = gl.ones(8).exp()
    with pytest.raises(ZeroDivisionError), gl.profile() as outer:
        y = x.sin()
        with gl.profile() as inner:
            z = y.cos()
        raise ZeroDivisionError
    z.tanh().numpy()
    assert [[each.name for each in profile.dispatches] for profile in (outer, inner)] == [["sin", "cos"], ["cos"]]


def test_the_wall_time_is_split():
    with gl.profile() as profile:
        (gl.tensor(np.ones(70_000, np.float32)).erf().cos().ceil() * 3).numpy()
    wall, counters = profile.wall, profile.counters
    assert (counters.uploaded_bytes, counters.downloaded_bytes) == (280_000, 280_000)
    assert min(wall.python, wall.compile, wall.upload, wall.download, wall.waiting, wall.compute) > 0
    assert sum(wall.host.values()) == pytest.approx(wall.total)


def test_a_profile_keeps_no_memory_and_outlives_the_device():
    gc.collect()
    before = gl.memory_stats()
    profile = profiled(lambda: gl.ones(1 << 18).sum().item())
    assert (gl.memory_stats() - before).live < 1 << 12
    text = str(profile)
    gl.shutdown()
    assert str(profile) == text
    assert "void main()" in profile.rows[0].source


def test_recording_ends_at_the_limit_and_says_so():
    profile = profiled(gl.capture(lambda: gl.ones(4)), 10, limit=3)
    assert (len(profile.dispatches), profile.unrecorded) == (3, 7)
    assert "The last 7 dispatches were not recorded" in str(profile)


def test_a_comparison_shows_what_fusion_saves():
    x = gl.ones(1000)

    def work():
        (x.exp() + 1).log().numpy()

    with gl.fusion(False):
        before = profiled(work, 2)
    comparison = profiled(work, 2).compare(before)
    calls = {change.name: (change.calls_before, change.calls_after) for change in comparison.changes}
    assert sorted(calls[name] for name in ("exp", "add", "log")) == [(2, 0), (2, 0), (2, 2)]
    assert str(comparison).count("gone") >= 2
    assert {name: change for name, _, _, change in comparison.totals()}["bytes moved"].startswith("-")


@pytest.mark.parametrize("restrictions", [{}, {"timestamp_bits": 32}])
def test_the_trace_has_a_slice_for_each_dispatch_within_the_wall_time(tmp_path, restrictions):
    with weaker_device(**restrictions):
        profile = profiled(gl.capture(training_step()), 5)
    profile.export_chrome_trace(tmp_path / "trace.json")
    trace = json.loads((tmp_path / "trace.json").read_text())
    slices = [event for event in trace["traceEvents"] if event["ph"] == "X"]
    assert trace["otherData"]["version"] == 1
    assert [(s["name"], s["args"]["layer"]) for s in slices] == [(each.name, each.layer) for each in profile.dispatches]
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in itertools.pairwise(slices))
    assert 0 <= slices[0]["ts"] < slices[-1]["ts"] < 1e6 * profile.wall.total


def test_without_timestamps_dispatches_are_listed_with_no_times(tmp_path):
    with weaker_device(without=["timestamps"]):
        profile = profiled(lambda: gl.ones(4).numpy(), 4)
        assert gl.ceilings().bandwidth > 0
    assert {each.gpu_us for each in profile.dispatches} == {None}
    assert "cannot be timed" in str(profile)
    assert profile.compare(profile).speedup is None
    profile.export_chrome_trace(tmp_path / "trace.json")


def test_a_capture_cannot_hold_a_profile():
    with pytest.raises(gl.CaptureError, match="profile"):
        gl.capture(lambda: profiled(lambda: None))()


def test_each_dispatch_has_its_nearest_ceiling():
    before, ceilings = gl.memory_stats(), gl.ceilings()
    assert gl.memory_stats().peak == before.peak
    assert gl.ceilings() is ceilings
    square, long = gl.ones(512, 512), gl.ones(1 << 21)
    with gl.profile() as profile:
        results = square @ square, long.sin(), long[:4].cos()
    del results
    ceilings = type(ceilings)(ceilings.device, flops=1e12, matrix_flops=None, bandwidth=1e11, latency_us=2.0)
    bounds = {each.name: ceilings.bound(each)[:2] for each in profile.dispatches}
    assert bounds["matmul"] == ("arithmetic", pytest.approx(2 * 512**3 / 1e6, rel=0.02))
    assert bounds["sin"] == ("memory", pytest.approx(2**24 / 1e5))
    assert bounds["cos"] == ("latency", 2.0)


def names_by_size(dispatch):
    return {(use.name, math.prod(use.shape)) for use in dispatch.buffers}


# Each way that a matmul can run: in tiles, as few rows, transposed for few columns, and as a single line of either.
@pytest.mark.parametrize(("rows", "outputs"), [(16, 20), (3, 20), (16, 3), (1, 20), (16, 1)])
def test_a_linear_layers_buffers_are_named_for_what_they_hold(rows, outputs):
    model, x = nn.Sequential(nn.Linear(12, outputs)), gl.ones(rows, 12, requires_grad=True)
    gradient = gl.ones(rows, outputs)
    profile = profiled(lambda: (y := model(x), y.backward(gradient), y.numpy()))
    sizes = {"input": rows * 12, "weight": 12 * outputs, "bias": outputs, "output": rows * outputs}
    forward = next(each for each in profile.dispatches if each.name == "linear")
    assert names_by_size(forward) == {(f"{part} of 0", size) for part, size in sizes.items()}
    for each in (each for each in profile.dispatches if each.layer == "0"):
        for name, size in names_by_size(each):
            assert size == sizes.get(name.split()[0], size) or " in " in name, (each, name)


def test_a_convolutions_buffers_are_named_for_what_they_hold():
    model, x = nn.Sequential(nn.Conv2d(2, 5, 3), nn.ReLU()), gl.ones(3, 2, 6, 6)
    (forward,) = (each for each in profiled(lambda: model(x).numpy()).dispatches if each.name == "conv2d")
    sizes = {"input": 3 * 2 * 36, "weight": 5 * 2 * 9, "bias": 5, "output": 3 * 5 * 16}
    assert names_by_size(forward) == {(f"{part} of 0", size) for part, size in sizes.items()}
    assert all(use.glsl_name in forward.source for use in forward.buffers)


def test_each_profile_shows_the_line_that_it_ran(tmp_path):
    path, profiles = tmp_path / "work.py", []
    for text in ("def work(x):\n    return x.sin()\n", "\ndef work(x):\n    return x.cos()  # größer\n"):
        path.write_text(text, encoding="utf-8")
        work, x = runpy.run_path(str(path))["work"], gl.ones(4)
        profiles.append(profiled(lambda: work(x)))  # noqa: B023
    assert [profile.rows[0].code for profile in profiles] == ["return x.sin()", "return x.cos()  # größer"]


def changes_of(comparison):
    return {name: change for name, _, _, change in comparison.totals()}


@pytest.mark.parametrize("prepare", [gl.capture, lambda step: step])
def test_unequal_numbers_of_steps_are_compared_step_for_step(prepare):
    step = prepare(training_step())
    step(), step(), step()
    few, many = profiled(step, 2), profiled(step, 8)
    comparison = many.compare(few)
    assert (comparison.steps, few.compare(many).steps) == ((2, 8), (8, 2))
    assert changes_of(comparison)["dispatches"] == changes_of(comparison)["bytes moved"] == "+0%"
    assert sum(change.after_us for change in comparison.changes) == pytest.approx(
        sum(r.total_us for r in many.rows) / 8
    )
    assert "for one step: 2 steps ran before and 8 after" in str(comparison)


def test_a_loop_that_was_batched_is_not_taken_for_fewer_steps():
    x, weight = gl.ones(8, 16, 16), gl.ones(16, 16)
    looped, batched = profiled(lambda: [(each @ weight).numpy() for each in x]), profiled(lambda: (x @ weight).numpy())
    assert batched.compare(looped).steps == (1, 1)
