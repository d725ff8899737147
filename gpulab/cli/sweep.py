"""Run a script or a notebook for every combination of some parameters, and compare the runs.

    gpulab sweep train.py --out runs/widths -p lr=1e-3,1e-2 -p width=64,256

One trial runs on each GPU. The same command again runs only the trials that have not finished, or whose
code has changed. The report compares every trial in the folder.
"""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path
from typing import Any

from gpulab.runs import record
from gpulab.runs.comparing import open_runs
from gpulab.runs.job import Program
from gpulab.runs.sweeps import sweep
from gpulab.runs.terminal import command, tell
from gpulab.runs.values import parse_value, split_setting, split_values


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="SCRIPT_OR_NOTEBOOK")
    add("--out", metavar="DIR", type=Path, required=True, help="each trial gets a folder in it")
    add("-p", "--parameter", metavar="NAME=A,B,...", action="append", required=True, help="the values to try")
    add("--seed", type=int, default=0, help="the seed that every trial starts from (default: 0)")
    add("--keep-finished", action="store_true", help="do not run finished trials again, though the code has changed")
    where = parser.add_mutually_exclusive_group().add_argument
    where("--devices", metavar="A,B,...", help="indices or names; one that is named twice runs two trials at once")
    where("--dask", metavar="ADDRESS", help="run on the Dask cluster with this scheduler; needs gpulab[dask]")


@command
def run(arguments: argparse.Namespace) -> int:
    program, folder = Program(arguments.target), arguments.out.expanduser().resolve()
    grid: dict[str, list[Any]] = {}
    for name, texts in map(split_setting, arguments.parameter):
        grid.setdefault(name, []).extend(parse_value(name, text, program.default(name)) for text in split_values(texts))
    options = {"seed": arguments.seed, "keep_finished": arguments.keep_finished}
    options["devices"] = arguments.devices and split_values(arguments.devices)
    try:
        with _dask_client(arguments.dask) if arguments.dask else contextlib.nullcontext() as executor:
            runs = sweep(arguments.target, grid, folder, executor=executor, **options)
    except KeyboardInterrupt:
        with contextlib.suppress(FileNotFoundError):  # no trial had begun
            _show(folder)
        raise
    _show(folder)
    return int(bool(runs.unfinished))


def _show(folder: Path) -> None:
    print(f"\n{open_runs(folder)}")
    if (folder / record.REPORT).exists():
        tell(f"report: {folder / record.REPORT}")


def _dask_client(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise ValueError("--dask needs Dask: pip install 'gpulab[dask]'") from None
    return Client(address)
