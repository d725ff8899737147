"""Every tutorial runs to its end through `gpulab run`, with no display."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gpulab as gl

TUTORIALS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("tutorial", TUTORIALS, ids=lambda path: path.stem)
def test_runs_headless(tutorial, tmp_path):
    cells = [cell for cell in json.loads(tutorial.read_text(encoding="utf-8"))["cells"] if cell["cell_type"] == "code"]
    assert not any(cell["outputs"] for cell in cells), "tutorials are committed without outputs"

    environment = {name: value for name, value in os.environ.items() if name not in ("DISPLAY", "WAYLAND_DISPLAY")}
    command = ["gpulab", "run", shutil.copy(tutorial, tmp_path), "--out", "out", "-p", "size=0.05", "--seed", "0"]
    ended = subprocess.run(
        [sys.executable, "-m", *command], cwd=tmp_path, env=environment,
        capture_output=True, text=True, timeout=900,
    )  # fmt: skip
    assert ended.returncode == 0, ended.stdout[-4000:] + ended.stderr
    assert gl.open_run(tmp_path / "out").status == "finished"
    executed = json.loads((tmp_path / "out/executed.ipynb").read_text(encoding="utf-8"))["cells"]
    assert sum(bool(cell.get("execution_count")) for cell in executed) == len(cells)
    if tutorial.stem == "01_first_network":
        assert float(re.search(r"([\d.]+)% of 360 held-out", json.dumps(executed))[1]) >= 95
    assert "data-figure=" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
