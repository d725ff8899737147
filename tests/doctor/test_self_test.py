"""The self-test and the doctor, on a driver with planted faults."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gpulab as gl
from gpulab.doctor.formulas import expect_close
from gpulab.doctor.report import report
from gpulab.runtime import device as runtime
from gpulab.runtime import self_test

FEATURES = runtime.as_offered(None).features
needs_matrices = pytest.mark.skipif(not gl.device_info().matrix_shape("float16"), reason="no cooperative matrices")
USER = """
import json, gpulab as gl
a = gl.ones(20, 40, dtype=gl.float16)
right = {
    "nan": gl.tensor([float("nan")]).isnan().item(),
    "overflow": gl.tensor([1e5]).half().item() == float("inf"),
    "sum": gl.arange(999).float().sum().item() == 999 * 499,
    "matmul": (a @ a.T).numpy().min().item() == 40,
}
off = sorted(name for name, reason in gl.device_info().missing.items() if "self-test" in reason)
print(json.dumps([[name for name in right if not right[name]], off]))
"""


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Processes started from now on have these faults, and an empty cache folder."""
    folder = Path(__file__).with_name("faulty_driver")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setenv("MESA_SHADER_CACHE_DIR", str(self_test.platformdirs.user_cache_path()))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "private cache"))
    monkeypatch.setenv("STARTS", str(tmp_path / "starts"))
    monkeypatch.delenv("GPULAB_SELF_TEST", raising=False)
    self_test.faulty_features.cache_clear()

    def set_faults(faults, only_check=None):
        monkeypatch.setenv("PLANTED", faults)
        if only_check:  # of the quick ones, to save time
            monkeypatch.setenv("ONLY_CHECK", only_check)

    yield set_faults
    self_test.faulty_features.cache_clear()


def start(*arguments, **variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *arguments], env=os.environ | variables, **pipes)


def switched_off():
    return {name for name, reason in runtime.as_used(None).missing.items() if "self-test" in reason}


@needs_matrices
def test_wrong_results_are_found_once_and_mended_for_every_process(plant, tmp_path):
    plant("nan truncation shuffles")
    unguarded = start("-c", USER, GPULAB_SELF_TEST="0")
    together = [process.communicate() for process in [start("-c", USER), start("-c", USER)]]
    assert json.loads(unguarded.communicate()[0]) == [["nan", "overflow", "sum"], []]
    assert [json.loads(out) for out, _ in together] == [[[], ["preserve_nan", "round_float16", "subgroups"]]] * 2
    assert sorted(errors.count("is switched off") for _, errors in together) == [0, 3]
    assert switched_off() == {"preserve_nan", "round_float16", "subgroups"}
    assert (tmp_path / "starts").read_text() == "xxxx"  # once, and again after each fault


@needs_matrices
@pytest.mark.parametrize(("fault", "said"), [("matrices", "values wrong"), ("crash", "SIGSEGV"), ("hang", "hung")])
def test_matrices_that_are_wrong_or_bring_the_driver_down_are_switched_off(plant, caplog, fault, said):
    plant(fault, "float16 matrices")
    record = self_test._path(runtime.as_offered(None))
    record.parent.mkdir(parents=True)
    record.write_text('{"findings": [{"che')  # a damaged one counts as none
    assert switched_off() == {"cooperative_matrix"}
    assert said in caplog.text


@needs_matrices
def test_a_self_test_that_is_stopped_blames_nothing_and_stores_nothing(plant, caplog, tmp_path):
    plant("killed", "float16 matrices")
    assert not switched_off() and "could not run" in caplog.text
    assert not list(tmp_path.rglob("*.json"))


@pytest.mark.skipif("storage16" not in FEATURES, reason="no 16-bit stores")
def test_the_doctor_finds_more_and_tells_nothing_private(plant, tmp_path):
    plant("stores refusal", "subgroups")
    doctor = start("-m", "gpulab", "doctor", VK_LOADER_DEBUG_FILE=str(tmp_path))
    text = " ".join(doctor.communicate()[0].split())
    assert doctor.returncode == 1
    assert "subgroups passed" in text and "16-bit stores FAILED, and passes without storage16" in text
    assert "sorting and indexing: ShaderError: cannot write '<path>'" in text and "VK_LOADER_DEBUG_FILE" in text
    assert gl.device_info().driver.strip() in text
    assert not any(private in text for private in (tmp_path.name, "private", sys.prefix))
    assert switched_off() == {"storage16"}


@pytest.mark.parametrize("path", [r"C:\Users\Zoë Ng\a.dll", "/home/zoë ng/a.so", "~/zoë/a", r"\\zoë\share"])
def test_no_kind_of_path_reaches_a_report(path):
    text = report(gl.device_report(), [self_test.Finding("check", 0, f"cannot open {path}")])
    assert "cannot open <path>" in text and "zoë" not in text.lower()


def test_a_gradient_with_one_wrong_row_is_caught():
    x, keep = np.random.default_rng(0).standard_normal((20, 20)), gl.arange(20)[:, None] > 0
    expect_close(lambda x: x * x, np.square, [x], gl.float32)
    with pytest.raises(AssertionError, match="gradient 0 is off"):
        expect_close(lambda x: x * gl.where(keep, x, x.detach()), np.square, [x], gl.float32)
