"""Every pipeline of the benchmark's networks compiles with Mesa's drivers, quickly and with no spill."""

import json

import pytest

from tests.drivers import mesa
from tests.drivers.compiling import passes


def compiled(device, *arguments):
    ended = mesa.run_python(device, ["-m", "tests.drivers.compiling", *arguments], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr[-3000:]
    print(*(line for line in ended.stdout.splitlines() if not line.startswith("{")), sep="\n")
    return [json.loads(line) for line in ended.stdout.splitlines() if line.startswith("{")]


@pytest.mark.parametrize("device", mesa.DEVICES)
def test_no_spill_and_no_slow_pipeline(device):
    results = compiled(device)
    print(f"{device}: {len(results)} pipelines, the slowest in {max(each['seconds'] for each in results)} s")
    assert len(results) > 1000
    assert [each for each in results if not passes(each)] == []


@pytest.mark.parametrize("device", ["navi31", "gfx1201", "dg2", "lnl", "turing"])
def test_attention_takes_cooperative_matrices(device):
    results = compiled(device, "attention_64_mixed", "--shader", "^attention/")
    assert len(results) == 2 and all("SUBGROUP_M" in each["pipeline"] for each in results)


@pytest.mark.parametrize("device", ["navi31", "tgl", "turing", "adreno", "m1"])
def test_each_driver_tells_of_a_spill(device):
    (result,) = compiled(device, "greedy", "--shader", "^greedy")
    assert result["spills"] and not passes(result)


@pytest.mark.parametrize(
    ("device", "printing", "rounded"),
    [("adreno", "IR3_SHADER_DEBUG=cs", "cov.f32f16 (even)"), ("turing", "NAK_DEBUG=print", "f2f.f16.f32.re")],
)
def test_conversions_to_float16_round_to_even(device, printing, rounded, monkeypatch):
    monkeypatch.setenv(*printing.split("="))
    code = "import gpulab as gl; x = gl.empty(64).half(); gl.synchronize()"
    ended = mesa.run_python(device, ["-c", code], capture_output=True, text=True)
    assert rounded in ended.stdout + ended.stderr
