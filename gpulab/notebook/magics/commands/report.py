"""`%gpulab report`."""

from __future__ import annotations

import argparse
from typing import Any

from IPython.core.error import UsageError

from gpulab.notebook.magics.commands import Command
from gpulab.training.files import FormatError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", metavar="DIR", nargs="+", help="the folder of a run or a sweep; several are compared"
    )
    parser.add_argument("--follow", action="store_true", help="keep it up to date until the run ends")


def show_report(arguments: argparse.Namespace, cell: str | None, shell: Any) -> None:
    from gpulab.notebook.following import follow_runs, show_runs

    folders = [shell.var_expand(text) for text in arguments.folders]
    try:
        (follow_runs if arguments.follow else show_runs)(*folders)
    except (FileNotFoundError, FormatError) as error:
        raise UsageError(f"report: {error}") from None
    except KeyboardInterrupt:
        print("No longer following. The run goes on.")


COMMANDS = [
    Command("report", "open a headless run, follow one that is going, or compare several", show_report, configure)
]
