"""Every tutorial runs to its end through `gpulab run`, with no display and only the packages that it may count on."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import gpulab as gl

ROOT = Path(__file__).parents[1]
TUTORIALS = sorted(ROOT.glob("notebooks/*.ipynb"))
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
HIDING = """
import sys
from importlib.machinery import PathFinder

class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in {hidden} else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
"""


def installed_by(requirements):
    """The distributions that pip brings for these."""
    seen, waiting = set(), [(line, "") for line in requirements]
    while waiting:
        line, parents_extra = waiting.pop()
        wanted = Requirement(line)
        if wanted.marker is None or wanted.marker.evaluate({"extra": parents_extra}):
            for name, extra in {(canonicalize_name(wanted.name), extra) for extra in ("", *wanted.extras)} - seen:
                seen.add((name, extra))
                waiting += [(line, extra) for line in metadata.requires(name) or ()]
    return {name for name, _ in seen}


def bare_environment(folder, extras, packages=()):
    """Variables under which Python, and every Python that it starts, finds only gpulab and what it declares."""
    optional = [line for extra in extras for line in PROJECT["optional-dependencies"][extra]]
    optional += ["torch[optree]"] * ("torch" in extras)  # hiding leaves its metadata, and PyTorch goes by that
    allowed = installed_by([*PROJECT["dependencies"], *optional, *packages]) | {"gpulab"}
    owners = metadata.packages_distributions()
    hidden = {module for module, names in owners.items() if allowed.isdisjoint(map(canonicalize_name, names))}
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(HIDING.format(hidden=hidden - sys.stdlib_module_names - {"sitecustomize"}))
    environment = {name: value for name, value in os.environ.items() if name not in ("DISPLAY", "WAYLAND_DISPLAY")}
    return environment | {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}


@pytest.mark.parametrize(("extras", "found"), [([], "numpy"), (["models"], "numpy tokenizers")])
def test_a_bare_environment_hides_what_is_not_declared(extras, found, tmp_path):
    code = "from importlib.util import find_spec; print(*filter(find_spec, ['numpy', 'tokenizers', 'torch', 'pytest']))"
    environment = bare_environment(tmp_path / "bare", extras)
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip() == found


@pytest.mark.parametrize(
    "tutorial",
    [pytest.param(path, marks=[pytest.mark.slow] * path.name.startswith(("06", "07", "10"))) for path in TUTORIALS],
    ids=lambda path: path.stem,
)
def test_runs_headless(tutorial, tmp_path):
    cells = [cell for cell in json.loads(tutorial.read_text(encoding="utf-8"))["cells"] if cell["cell_type"] == "code"]
    assert not any(cell["outputs"] for cell in cells), "tutorials are committed without outputs"

    extras = set(re.findall(r"gpulab\[(\w+)\]", tutorial.read_text(encoding="utf-8")))
    assert len(extras) <= 1 and "dev" not in extras
    packages = re.findall(r'gpulab\[\w+\]\\" (\w+)`', tutorial.read_text(encoding="utf-8"))  # in the same pip command
    environment = bare_environment(tmp_path / "bare", extras, packages)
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
