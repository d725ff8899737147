import json

import numpy as np
import pytest

import gpulab as gl
from gpulab.kernels import bench, remembered, tune
from gpulab.kernels.timing import Timing
from tests.helpers import assert_close, recorded_steps, weaker_device
from tests.kernels.sources import NAIVE, SAXPY, SCALE, TILED

# Right only if PIECE divides n.
PIECES = """#define PIECE 1
input float x[n]; output float y[n];
threads n / PIECE;
for (uint j = i * PIECE; j < (i + 1) * PIECE; j++) y[j] = x[j] + 1;
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "gpulab" / "tuned"


@pytest.fixture
def later_is_faster(monkeypatch):
    monkeypatch.setattr("gpulab.kernels.tuning.time_calls", lambda calls, _: [[9.0 - i] for i in range(len(calls))])


def grid_of(call):
    with recorded_steps() as steps:
        _held = call()
    return next(step.assembly.grid for step in steps if step.name == "kernel")


def test_variants_side_by_side():
    naive, tiled = gl.Kernel(NAIVE, "naive"), gl.Kernel(TILED, "tiled")
    result = bench(naive, tiled.specialise(TILE=4), gl.matmul, lambda a, b: a @ b + 1, m=8, n=16, k=32, repeats=3)
    assert [each.name for each in result.timings] == ["naive", "tiled TILE=4", "built-in matmul", "lambda"]
    assert (result.flops, result.bytes) == (2 * 8 * 16 * 32, 4 * (256 + 512 + 128))
    assert all(len(each.times_us) == 3 and min(each.times_us) > 0 for each in result.timings)
    assert result.warnings == ["lambda does not give the results of naive."]
    assert "m=8 k=32 n=16" in repr(result) and result["naive"].spread in repr(result)


def test_median_and_spread():
    timing = Timing("t", [9, 10, 11, 8, 1000])
    assert (timing.median_us, timing.quartiles_us, timing.spread) == (10, (9, 11), "±10.0%")


def test_times_are_the_devices_and_the_users_tensors_stay():
    y = gl.ones(64)
    before = gl.counters()
    result = bench(gl.Kernel(SAXPY), x=y, y=y, a=1.0, n=64, threads=64, repeats=2)
    assert sum(result.timings[0].times_us) <= 1e6 * (gl.counters() - before).compute
    assert y.tolist() == [1] * 64 and "declares its `flops`" in result.notes[0]
    with weaker_device(without=["timestamps"]):
        assert len(tune(gl.Kernel(SCALE), local_size_x=[32], n=8, repeats=1).trials[0].timing.times_us) == 1


def test_what_cannot_be_timed_is_refused():
    with pytest.raises(TypeError, match=r"at least one gl\.Kernel"):
        bench(gl.matmul)
    with pytest.raises(ValueError, match="lambda ran nothing on the GPU"):
        bench(gl.Kernel(SCALE), lambda x: x, n=8)
    with pytest.raises(ValueError, match="asarray ran nothing on the GPU"):
        bench(gl.Kernel(SCALE), np.asarray, n=8)
    with pytest.raises(ValueError, match="give values to try for TILE"):
        tune(gl.Kernel(TILED))


def test_wrong_variants_are_rejected_and_the_best_is_remembered(later_is_faster, cache):
    kernel, a = gl.Kernel(TILED.replace("j < TILE", "j < min(TILE, 8)")), gl.randn(20, 20)
    step = gl.capture(lambda: kernel(a, a))
    assert grid_of(step) == (3, 3, 1)
    result = tune(kernel, np.matmul, TILE=[2, 4, 16, 64], m=32, n=32, k=32)
    reasons = {trial.constants["TILE"]: trial.rejected for trial in result.trials}
    assert reasons[16] == "wrong results" and "64 x 64 x 1 threads" in reasons[64] and not reasons[8]
    assert result.best == {"TILE": 4} and result.general and result.saved
    assert grid_of(step) == grid_of(lambda: gl.Kernel(kernel.source)(a, a)) == (5, 5, 1)
    assert grid_of(lambda: kernel(a, a, TILE=8)) == (3, 3, 1)
    assert_close(step(), a.numpy() @ a.numpy())
    assert json.loads(next(cache.iterdir()).read_text())["version"] == 1
    with weaker_device(threads=128):
        assert gl.Kernel(kernel.source).choices() == []


def test_a_choice_that_is_right_at_one_size_is_used_only_there(later_is_faster):
    kernel = gl.Kernel(PIECES)
    result = tune(kernel, PIECE=[4], n=4096)
    assert result.best == {"PIECE": 4} and not result.general and "Only calls with these shapes" in result.headline
    x = gl.ones(4096)
    assert grid_of(lambda: kernel(x)) == (4, 1, 1)
    assert kernel(gl.ones(4099)).tolist() == [2] * 4099


def test_a_variant_that_is_right_by_luck_is_rejected(later_is_faster):
    kernel = gl.Kernel(
        "#define SPARE 0\ninput float x[n]; output float y[n]; y[i] = x[i]; if (SPARE > 0) y[n] = x[n - 1];"
    )
    result = tune(kernel, SPARE=[1], n=64)
    assert result.best == {"SPARE": 0} and "writes y at index 64" in result.trials[1].rejected
    assert tune(kernel, np.negative, SPARE=[1], n=64).best is None


def test_a_damaged_or_unwritable_cache_does_no_harm(later_is_faster, cache):
    assert tune(gl.Kernel(PIECES), PIECE=[2], n=8).saved
    (path,) = cache.iterdir()
    for text in (path.read_text().replace('"PIECE": 2', '"PIECE": 3'), "[]", "{", ""):
        path.write_text(text)
        assert remembered.load(path) == []
    path.unlink()
    cache.rmdir()
    cache.write_text("a file where the folder should be")
    kernel = gl.Kernel(PIECES)
    assert "could not be saved" in tune(kernel, PIECE=[2], n=8).headline and len(kernel.choices()) == 1


TWO_KNOBS = """#define THREADS 8
#define PIECE 1
#define GAIN 1
layout(local_size_x = THREADS) in;
input float x[n]; output float y[n];
threads ceil_div(n, PIECE);
for (uint j = i * PIECE; j < min(n, (i + 1) * PIECE); j++) y[j] = GAIN * x[j];
"""


def test_a_second_tune_keeps_the_first_ones_constants(later_is_faster):
    kernel, x = gl.Kernel(TWO_KNOBS), gl.ones(256)
    tune(kernel, THREADS=[32], n=256)
    result = tune(kernel, PIECE=[2], n=256)
    assert result.best == {"THREADS": 32, "PIECE": 2} and "as tuned before" in repr(result)
    assert grid_of(lambda: gl.Kernel(TWO_KNOBS)(x)) == (4, 1, 1)
    assert "workgroups of 32" in repr(kernel) and "THREADS = 32\n  tunable  PIECE = 2" in repr(kernel)
    assert tune(kernel, THREADS=[16], n=512).best == {"THREADS": 16, "PIECE": 2}
    assert "THREADS = 32 or 16" in repr(kernel) and "THREADS=16 PIECE=2 at x (512,)" in repr(kernel)


def test_a_choice_for_one_size_leaves_the_others_tuned(later_is_faster):
    kernel = gl.Kernel(PIECES)
    assert tune(kernel, local_size_x=[32], n=256).general and not tune(kernel, PIECE=[4], n=256).general
    assert [grid_of(lambda n=n: kernel(gl.ones(n)))[0] for n in (256, 320)] == [2, 10]
    assert "PIECE = 1\n" in repr(kernel) and "only for x (256,)" in repr(kernel)


def test_tuning_a_specialised_kernel_leaves_the_plain_one_alone(later_is_faster):
    kernel, x = gl.Kernel(TWO_KNOBS), gl.ones(64)
    triple = kernel.specialise(GAIN=3)
    assert tune(triple, THREADS=[32], n=64).best == {"THREADS": 32}
    assert (kernel(x)[0].item(), triple(x)[0].item()) == (1, 3)
    assert (grid_of(lambda: kernel(x)), grid_of(lambda: triple(x))) == ((8, 1, 1), (2, 1, 1))
    with pytest.raises(ValueError, match="GAIN was fixed by specialise"):
        tune(triple, GAIN=[2])


def test_tune_compares_inside_the_domain(later_is_faster):
    kernel = gl.Kernel("""#define TERMS 4
        input float x[n][4]; output float y[n]; y[i] = 0;
        for (uint j = 0; j < TERMS; j++) y[i] += sqrt(x(i, j) - 6);
    """)
    assert tune(kernel, TERMS=[2], n=8).best == {"TERMS": 4}
