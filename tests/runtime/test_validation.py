"""The validation layer really watches the suite."""

import subprocess
import sys
from pathlib import Path

PLANTED = """
import gpulab as gl
from gpulab.runtime import _native

def test_without_barriers(monkeypatch):
    recipe = _native.Recipe
    monkeypatch.setattr(_native, "Recipe", lambda steps, host: recipe([(*s[:4], False) for s in steps], host))
    gl.ones(8, 8).softmax(-1).softmax(-1).numpy()

def test_with_barriers():
    gl.shutdown()
    gl.ones(8, 8).softmax(-1).softmax(-1).numpy()
"""


def test_a_planted_hazard_fails_its_test(tmp_path):
    (tmp_path / "test_planted.py").write_text(PLANTED)
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "-p", "no:cacheprovider", tmp_path]
    output = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True).stdout
    assert "SYNC-HAZARD-READ-AFTER-WRITE" in output
    assert "1 failed, 1 passed" in output
