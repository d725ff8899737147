"""The chooser, its store, and tuning a network. Times are planted, since speed belongs in the benchmarks."""

import dataclasses

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from IPython.core.error import UsageError

import gpulab as gl
from gpulab import nn
from gpulab.bench import fit_model
from gpulab.cli import main
from gpulab.kernels import network_tuning
from gpulab.ops.matmul import gemm
from gpulab.ops.matmul.gemm import GEMM, Gemm
from gpulab.runtime.compiler import variants
from gpulab.tuning import chooser, model, store
from tests.helpers import assert_close, recorded_steps
from tests.notebook.conftest import shell  # noqa: F401

OTHER = "#define TILE_M 64"  # of the larger of a CPU's two tiles, and of several of a GPU's


@pytest.fixture(autouse=True)
def own_store(tmp_path, monkeypatch):
    monkeypatch.setattr(store.platformdirs, "user_cache_path", lambda name: tmp_path)
    new_session()
    yield
    new_session()


def new_session():
    chooser.measured.cache_clear()
    gl.runtime.device.renew_captures()


@pytest.fixture
def planted_times(monkeypatch):
    """Each dispatch takes 10 us, or 5 with the other tile."""

    def microseconds(rivals, rounds=3, warm=True):
        with_steps = []
        for each in rivals:
            with recorded_steps() as steps:
                each.run()
            with_steps.append(sum(5.0 if OTHER in step.assembly.source else 10.0 for step in steps))
        return with_steps

    monkeypatch.setattr(network_tuning, "microseconds", microseconds)


def uses_other_tile(layer, x):
    with recorded_steps() as steps, gl.no_grad():
        y = layer(x)
    del y
    return any(OTHER in step.assembly.source for step in steps)


def test_a_gain_is_used_stored_and_reported(planted_times, tmp_path):
    layer, x = nn.Linear(20, 24), gl.randn(30, 20)
    expected = layer(x).numpy()
    assert not uses_other_tile(layer, x)
    found = gl.tune(layer, x, progress=False)
    assert found.after_us < found.before_us and found.tried == found.candidates and not found.rejected
    assert "30x24x20" in repr(found) and "× as fast" in repr(found)
    new_session()
    assert uses_other_tile(layer, x) and not uses_other_tile(layer, x[:29])
    assert_close(layer(x), expected)
    assert not gl.tune(layer, x, progress=False).changes

    (path,) = (tmp_path / "tuned").iterdir()
    whole = path.read_text()
    for damaged in (whole[:50], whole.replace("64x", "32x"), whole.replace('"version": 1', '"version": 2'), "[]"):
        path.write_text(damaged)
        new_session()
        assert not uses_other_tile(layer, x)


def test_a_stored_choice_that_is_no_candidate_is_ignored():
    problem, info = Gemm("matmul/tiled", 1, 30, 24, 20, None, True, True), gl.device_info()
    chooser.remember({(GEMM, problem): gemm.Tile(4096, 4096, 8, thread=(4, 4))})
    assert chooser.choose(GEMM, problem) == chooser.ranked(GEMM, problem, info)[0]
    assert chooser.measured(GEMM, dataclasses.replace(info, driver="a newer one")) == {}


def test_a_wrong_candidate_is_rejected_however_fast(planted_times):
    text = gl.kernels.shader_source("matmul/tiling.glsl")
    gl.kernels.swap_shader(
        "matmul/tiling.glsl", text.replace("m, n, sums);", "m, n, sums * (TILE_M == 64 ? 1.01 : 1.0));")
    )
    try:
        found = gl.tune(nn.Linear(20, 24), gl.randn(30, 20), backward=False, progress=False)
    finally:
        gl.kernels.restore_shader()
    assert not found.changes and {each.choice[:3] for each in found.rejected} == {"64x"}
    assert "its results are wrong" in repr(found)


def test_tuning_leaves_the_model_and_the_random_numbers_alone():
    net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.ReLU(), nn.Linear(8, 8))
    x = np.random.default_rng(0).standard_normal((16, 8))
    before, state = {key: value.numpy() for key, value in net.state_dict().items()}, gl.get_rng_state()
    found = gl.tune(net, x, autocast=True, seconds=5, progress=False)
    assert found.problems and not found.rejected
    assert gl.get_rng_state() == state and all(p.grad is None for p in net.parameters())
    for key, value in net.state_dict().items():
        assert_close(value, before[key], 0)


def test_targets_among_the_inputs_are_refused():
    with pytest.raises(TypeError, match="inputs alone, without targets"):
        gl.tune(nn.Linear(2, 2), gl.ones(3, 2), gl.ones(3))


def test_the_command(planted_times, tmp_path, capsys):
    (file := tmp_path / "net.py").write_text("from gpulab import nn\ndef make(): return nn.Linear(20, 24)\n")
    assert main(["tune", f"{file}:make", "--input", "30,20", "--no-backward"]) == 0
    assert "× as fast" in capsys.readouterr().out
    for words, cause in [
        ([f"{file}:make"], "needs --input"),
        ([f"{file}:other"], "defines no other"),
        (["nope"], "cnn"),
    ]:
        assert main(["tune", *words]) == 2
        assert cause in capsys.readouterr().err


def test_the_magic(planted_times, shell):  # noqa: F811
    shell.run("net, x = nn.Linear(20, 24), np.ones((100, 20))\n%gpulab tune net x[:30] --no-backward --into found")
    assert [change.problem.split()[1] for change in shell.user_ns["found"].changes] == ["30x24x20"]
    with pytest.raises(UsageError, match="needs a batch"):
        shell.run_line_magic("gpulab", "tune net")


@settings(max_examples=50)
@given(
    sizes=st.tuples(*[st.integers(1, 5000)] * 3),
    half=st.sampled_from([None, gl.float16]),
    limits=st.fixed_dictionaries(
        {
            "shared_bytes": st.sampled_from([16384, 32768, 65536]),
            "threads": st.sampled_from([256, 1024]),
            "subgroup_size": st.sampled_from([8, 16, 32, 64]),
            "vendor": st.sampled_from(["Intel", "NVIDIA"]),
            "cores": st.integers(1, 200),
        }
    ),
)
def test_every_gpu_gets_a_gemm_tile_that_fits_it(sizes, half, limits):
    info, problem = (
        dataclasses.replace(gl.device_info(), kind="discrete", **limits),
        Gemm("", 1, *sizes, half, True, True),
    )
    assume(info.vendor != "Intel" or info.subgroup_size <= 8)
    needs = GEMM.needs(chooser.ranked(GEMM, problem, info)[0], problem, info)
    assert needs.threads <= info.threads and needs.shared_bytes <= info.shared_bytes
    assert needs.registers <= info.registers


def test_the_model_has_every_tile_and_fitting_recovers_its_costs():
    names = {model.name_of(tile) for tile in gemm.THREAD_TILES + gemm.SUBGROUP_TILES + gemm.TILES_IN_PARTS}
    names |= {f"{gemm.CONVOLUTION}: {model.name_of(tile)}" for tile in gemm.SUBGROUP_TILES + gemm.NARROW_TILES}
    assert set(model.shipped()) == names
    tile, costs = gemm.THREAD_TILES[5], model.Costs(6.0, 1.1, 0.5, 0.2)
    sizes = [(np.prod(g.grid(tile)), g.k_tiles(tile), n) for g in fit_model.draw_gemms(20, None, 8192) for n in (1, 3)]
    samples = [(*each, variants.microseconds([costs.load(*each[:2])] * each[2], 132)) for each in sizes]
    assert fit_model.fit(samples, 132)[0] == costs
