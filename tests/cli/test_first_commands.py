"""`gpulab devices`, `demo` and `lab`."""

import io
import subprocess
import sys

import pytest
from rich.console import Console

import gpulab as gl
from gpulab import nn
from gpulab.cli import main
from gpulab.inspect.progress_bar import ProgressBar
from tests.systems.wheels import assert_the_demo_learned


def test_devices(capsys):
    assert main(["devices"]) == 0
    assert gl.device_info().name in capsys.readouterr().out
    assert main(["devices", "no such card"]) == 1
    assert "no device matches 'no such card'" in capsys.readouterr().err


def test_the_demo_learns_the_digits_and_lists_its_dispatches(tmp_path):
    ended = subprocess.run([sys.executable, "-m", "gpulab", "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert_the_demo_learned(ended.stdout)
    assert "step 220 / 220" in ended.stderr


@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_bar_is_drawn_only_in_a_terminal(is_terminal, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    console = Console(file=io.StringIO(), force_terminal=is_terminal, width=100)
    gl.fit(nn.Linear(2, 1), gl.ones(4, 2), gl.ones(4, 1), steps=3, callbacks=[ProgressBar(console)])
    text = console.file.getvalue()
    assert ("━" in text) == ("\x1b" in text) == is_terminal
    assert "step 3 / 3" in text.splitlines()[-1]


def test_lab_copies_the_tutorials_and_keeps_edits(tmp_path, monkeypatch):
    folder, started = tmp_path / "mes leçons", []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jupyterlab.labapp.LabApp.launch_instance", started.append)
    assert main(["lab", "--folder", str(folder), "--copy-only"]) == 0
    first, second, *_ = sorted(folder.glob("*.ipynb"))
    first.write_text("mine")
    second.unlink()
    assert main(["lab", "--folder", str(folder), "--", "--port", "8890"]) == 0
    assert (first.read_text(), second.exists()) == ("mine", True)
    assert started == [[f"--LabApp.default_url=/lab/tree/{first.name}", "--port", "8890"]]


def test_lab_says_why_it_cannot_copy(tmp_path, capsys):
    (tmp_path / "file").write_text("")
    assert main(["lab", "--folder", str(tmp_path / "file"), "--copy-only"]) == 1
    assert "cannot copy the tutorials" in capsys.readouterr().err
