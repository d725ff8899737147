"""What Windows and macOS need, as far as Linux can show it. `make test-windows` does the rest."""

import ast
import dataclasses
import json
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest

import gpulab as gl
from gpulab import filesystem
from gpulab.runtime.vulkan import adapters, loader

PACKAGE = Path(gl.__file__).parent
POSIX_ONLY = {"fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"}


def faults_in(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import) and POSIX_ONLY & {alias.name for alias in node.names}:
            yield node.lineno
        elif isinstance(node, ast.Call) and not any(keyword.arg == "encoding" for keyword in node.keywords):
            name = ast.unparse(node.func).replace("tokenize.open", "").replace("os.open", "").rpartition(".")[2]
            is_settled = any(re.search(r"'([rwa+]*b\+?|utf-8.*)'", ast.unparse(each)) for each in node.args)
            if name in ("read_text", "write_text", "open") and not is_settled:
                yield node.lineno


def test_text_files_have_an_encoding_and_no_module_is_posix_only():
    assert sorted(faults_in("open(a)\na.open('rb')\na.read_text('utf-8')\na.write_text(b)\nimport fcntl")) == [1, 4, 5]
    faults = [f"{path}:{line}" for path in PACKAGE.rglob("*.py") for line in faults_in(path.read_bytes())]
    assert faults == []


@pytest.mark.parametrize(
    ("system", "library", "advice"),
    [("darwin", "libvulkan.1.dylib", "brew install molten-vk"), ("win32", "vulkan-1.dll", "graphics driver")],
)
def test_the_loader_and_the_advice_follow_the_system(system, library, advice, monkeypatch):
    monkeypatch.setattr(sys, "platform", system)
    assert Path(loader.prepare_loader()).name == library
    assert advice in loader.install_help()
    assert "apt" not in loader.install_help()


def test_macos_finds_a_loader_where_the_system_does_not_look(monkeypatch, tmp_path):
    (tmp_path / "lib").mkdir()
    (library := tmp_path / "lib/libvulkan.1.dylib").touch()
    monkeypatch.setenv("VULKAN_SDK", str(tmp_path))
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "environment"))
    assert loader.prepare_loader() == str(library)


def test_a_portability_driver_is_found(tmp_path):
    """The loader hides such a driver, which MoltenVK is, from a program that does not ask for them."""
    original = next(Path(sys.prefix, "share/vulkan/icd.d").glob("*.json"))
    manifest = json.loads(original.read_bytes())
    library = manifest["ICD"]["library_path"]
    manifest["ICD"] |= {"library_path": str(original.parent / library) if "/" in library else library}
    manifest["ICD"]["is_portability_driver"] = True
    (tmp_path / "driver.json").write_text(json.dumps(manifest | {"file_format_version": "1.0.1"}))
    command = [sys.executable, "-c", "import gpulab as gl; print(len(gl.devices()))"]
    environment = os.environ | {"VK_DRIVER_FILES": str(tmp_path / "driver.json")}
    assert subprocess.check_output(command, env=environment, text=True) == "1\n"


def test_the_portability_subset_is_switched_on_where_it_is_offered():
    """Vulkan requires that."""
    info, subset = gl.devices()[0], "VK_KHR_portability_subset"
    facts, adapter = info.adapter.describe(), mock.Mock(wraps=info.adapter)
    adapter.describe.return_value = facts | {"extensions": [*facts["extensions"], subset]}
    with mock.patch.object(adapters._native, "Device") as device:
        adapters.open_device(dataclasses.replace(info, adapter=adapter))
    assert subset in device.call_args.args[2]


@pytest.mark.parametrize(("refusals", "content"), [(3, "new"), (4, "old")])
def test_a_file_is_replaced_once_its_readers_let_go(refusals, content, tmp_path, monkeypatch):
    (path := tmp_path / "record").write_text("old")
    replace, attempts = Path.replace, []

    def as_windows_does(source, target):
        attempts.append(target)
        if len(attempts) <= refusals:
            raise PermissionError("it is open in another process")
        return replace(source, target)

    monkeypatch.setattr(filesystem, "_PAUSES", [0] * 3)
    monkeypatch.setattr(Path, "replace", as_windows_does)
    with pytest.raises(PermissionError) if content == "old" else nullcontext(), filesystem.replacing(path) as partial:
        partial.write_text("new")
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(path, content)]
