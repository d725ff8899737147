"""Report on a run, or compare several: a table here, and one HTML file that needs no network.

Each DIR is the folder of a run, of a sweep, or any that has runs directly inside.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from gpulab.runs import record
from gpulab.runs.comparing import open_runs
from gpulab.runs.terminal import command, tell


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="DIR", nargs="+", type=Path)
    parser.add_argument(
        "--out", metavar="FILE", type=Path, help="default: DIR/report.html, or comparison.html for several"
    )


@command
def run(arguments: argparse.Namespace) -> None:
    from gpulab.notebook.report import write_report  # late: the other commands need no plotly

    runs, first = open_runs(*arguments.folders), arguments.folders[0]
    home = first.parent if first.is_file() else first
    path = arguments.out or (home / record.REPORT if len(arguments.folders) == 1 else Path("comparison.html"))
    if path.expanduser().is_file() and path.suffix.lower() not in (".html", ".htm"):
        raise FileExistsError(f"{path} is there already, and is no report; give --out a name that ends in .html")
    print(runs)
    write_report(runs, path := path.expanduser().resolve())
    tell(f"report: {path}")
