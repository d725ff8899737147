"""Installs micromamba into a folder, on a machine that has only Python: `python3 tools/micromamba.py FOLDER`."""

from __future__ import annotations

import asyncio
import importlib
import importlib.util
import subprocess
import sys
import tempfile
import venv
from pathlib import Path


def python_with_pip(scratch: Path) -> str | Path:
    if importlib.util.find_spec("pip"):
        return sys.executable
    venv.create(scratch / "venv", with_pip=True)
    return scratch / "venv/bin/python"


async def install(folder: str) -> None:
    rattler = importlib.import_module("rattler")  # the conda project's library for making environments
    records = await rattler.solve(["conda-forge"], ["micromamba"], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, folder, show_progress=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        pip = [python_with_pip(Path(scratch)), "-m", "pip", "install", "--quiet", "--only-binary=:all:"]
        subprocess.run([*pip, "--target", f"{scratch}/packages", "py-rattler"], check=True)
        sys.path.insert(0, f"{scratch}/packages")
        asyncio.run(install(sys.argv[1]))
