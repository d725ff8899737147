"""Run a script or a notebook for every combination of some parameters, and compare the runs.

    gpulab sweep train.py --out runs/widths -p lr=1e-3,1e-2 -p width=64,256

One trial runs on each GPU. The same command again runs only the trials that have not finished.
"""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path
from typing import Any

from gpulab.runs import record
from gpulab.runs.parameters import parse_values, split_setting
from gpulab.runs.sweeps import sweep
from gpulab.runs.terminal import command, tell


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="SCRIPT_OR_NOTEBOOK")
    add("--out", metavar="DIR", type=Path, required=True, help="each trial gets a folder in it")
    add("-p", "--parameter", metavar="NAME=A,B,...", action="append", required=True, help="the values to try")
    add("--seed", type=int, default=0, help="the seed that every trial starts from (default: 0)")
    where = parser.add_mutually_exclusive_group().add_argument
    where("--devices", metavar="A,B,...", help="indices or names; one that is named twice runs two trials at once")
    where("--dask", metavar="ADDRESS", help="run on the Dask cluster with this scheduler; needs gpulab[dask]")


@command
def run(arguments: argparse.Namespace) -> int:
    grid: dict[str, list[Any]] = {}
    for name, text in map(split_setting, arguments.parameter):
        grid.setdefault(name, []).extend(parse_values(text))
    devices = arguments.devices and arguments.devices.split(",")
    with _dask_client(arguments.dask) if arguments.dask else contextlib.nullcontext() as executor:
        runs = sweep(arguments.target, grid, arguments.out, executor=executor, devices=devices, seed=arguments.seed)

    from gpulab.notebook.report import write_report  # late: the other commands need no plotly

    print(f"\n{runs}")
    write_report(runs, path := arguments.out.expanduser().resolve() / record.REPORT)
    tell(f"report: {path}")
    return int(bool(runs.unfinished))


def _dask_client(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise ValueError("--dask needs Dask: pip install 'gpulab[dask]'") from None
    return Client(address)
