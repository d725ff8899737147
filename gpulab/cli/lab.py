"""Copy the tutorials into a folder and open JupyterLab there.

A tutorial that is there already is never overwritten. Arguments after -- go to JupyterLab.
"""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from pathlib import Path
from urllib.parse import quote

from gpulab.runtime.compiler.shaders import ROOT

TUTORIALS = ROOT.with_name("notebooks")  # beside the shaders: inside a wheel's package, or at the top of a checkout


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--folder", type=Path, default=Path("gpulab-tutorials"), help="default: %(default)s")
    parser.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    parser.add_argument("jupyter", nargs="*", metavar="-- ARGUMENT", help="for JupyterLab, such as -- --port 8890")


def copy_tutorials(folder: Path) -> list[Path]:
    """Copies the files that the folder lacks, and returns the copies."""
    copies = []
    for source in sorted(TUTORIALS.rglob("*")):
        relative = source.relative_to(TUTORIALS)
        target = folder / relative
        if source.is_file() and not any(part[0] in "._" for part in relative.parts) and not os.path.lexists(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            copies.append(shutil.copyfile(source, target))  # without the mode: an installed file may be read-only
    return copies


def run(arguments: argparse.Namespace) -> int:
    folder = arguments.folder.resolve()
    try:
        copies = copy_tutorials(folder)
    except OSError as error:
        print(f"gpulab lab: cannot copy the tutorials: {error}", file=sys.stderr)
        return 1
    print(f"Tutorials are in {folder} ({len(copies)} new); any that were there are untouched.", flush=True)
    if not arguments.copy_only:
        open_lab(folder, min(TUTORIALS.glob("*.ipynb")).name, arguments.jupyter)
    return 0


def open_lab(folder: Path, notebook: str, options: list[str]) -> None:
    from jupyterlab.labapp import LabApp  # late: it is slow to import

    os.chdir(folder)
    LabApp.launch_instance([f"--LabApp.default_url=/lab/tree/{quote(notebook)}", *options])
