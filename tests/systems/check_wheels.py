"""`make test-wheels`: this system's wheels, installed with pip for each Python, away from the clone."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpulab.cli.lab import TUTORIALS
from tests.notebook.front_ends import front_end, tour
from tests.notebook.jupyterlab import running_lab
from tests.systems.wheels import assert_complete, assert_the_demo_learned, wheel_for

# Colab's own, on Python 3.13, from its published list. Its kernel is already running on them, so pip must leave them.
COLAB = [
    *("anywidget==0.9.21", "ipykernel==6.17.1", "ipython==7.34.0", "ipywidgets==7.7.1", "jupyter_client==7.4.9"),
    *("notebook==6.5.7", "numpy==2.1.3", "pandas==2.2.3", "rich==13.9.4", "traitlets==5.7.1"),
]


def install(folder, version, *others):
    assert_complete(wheel := wheel_for(version, "linux", "macosx"))
    subprocess.run([Path(os.environ["GPULAB_TOOLS"], f"python{version}/bin/python"), "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", "--no-compile", wheel, *others], check=True)
    (folder / "share").mkdir(exist_ok=True)
    for part in [*Path(sys.prefix).glob("lib/libvulkan.*"), Path(sys.prefix, "share/vulkan")]:  # Vulkan, and no glslang
        (folder / part.relative_to(sys.prefix)).symlink_to(part)
    return folder / "bin"


@pytest.mark.parametrize("version", ["3.11", "3.12", "3.14"])
def test_the_demo_learns_the_digits(version, tmp_path):
    assert_the_demo_learned(subprocess.check_output([install(tmp_path, version) / "gpulab", "demo"], text=True))


@pytest.fixture(scope="module")
def colab(tmp_path_factory):
    return install(tmp_path_factory.mktemp("colab"), "3.13", *COLAB)


def test_the_views_work_on_colabs_packages(colab, tmp_path):
    with running_lab(tmp_path, python=colab / "python") as lab, front_end(lab, "Colab") as host:
        tour(host)


@pytest.mark.parametrize("number", ["02", "03", "04"])
def test_a_tutorial_runs_on_colabs_packages(colab, number, tmp_path):
    tutorial = shutil.copy(next(TUTORIALS.glob(f"{number}_*.ipynb")), tmp_path)
    subprocess.run([colab / "gpulab", "run", tutorial, "--out", tmp_path / "run"], check=True)
