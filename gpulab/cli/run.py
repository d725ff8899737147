"""Run a script or a notebook with no browser, and record it.

The output folder gets run.json, trace.json, report.html and output.log, also if the run fails. The exit status is the
script's; 130 after Ctrl-C or SIGTERM, which let training save its checkpoint first.
"""

from __future__ import annotations

import argparse
import secrets
import time
from pathlib import Path

from gpulab.runs import record
from gpulab.runs.comparing import headline
from gpulab.runs.job import Program
from gpulab.runs.launching import launch
from gpulab.runs.parameters import parse_value, split_setting
from gpulab.runs.terminal import RunDisplay, command, tell


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="SCRIPT_OR_NOTEBOOK")
    add("--out", metavar="DIR", type=Path, help="the output folder (default: a new one in runs/)")
    add(
        "-p", "--parameter", metavar="NAME=VALUE", action="append", default=[],
        help='a new value for a top-level assignment of the script, or of the notebook\'s cell tagged "parameters"',
    )  # fmt: skip
    add("--seed", type=int, help="for gpulab, NumPy and random (default: a new one, which is recorded)")
    add("--device", help="an index, or part of a name")
    add("--resume", action="store_true", help="run again in DIR, with its seed and parameters; its record is kept")
    add("--quiet", action="store_true", help="show neither progress nor the run's output")
    add("--args", nargs=argparse.REMAINDER, default=[], help="all that follows is for the script's sys.argv")


@command
def run(arguments: argparse.Namespace) -> int:
    program = Program(arguments.target)
    if arguments.resume and arguments.out is None:
        raise ValueError("--resume needs --out, the folder of the run to go on with")
    folder = arguments.out and arguments.out.expanduser().resolve()
    earlier = record.read(folder) if arguments.resume and (folder / record.FILE).exists() else {}
    if earlier and Path(earlier["target"]).name != Path(program.name).name:
        raise ValueError(f"{folder} has a run of {earlier['target']}, not of {program.name}")
    given = {name: parse_value(text) for name, text in map(split_setting, arguments.parameter)}
    seed = earlier.get("first_seed", secrets.randbits(32)) if arguments.seed is None else arguments.seed
    job = program.job(earlier.get("parameters", {}) | given, seed, arguments.args or earlier.get("arguments", ()))
    folder = folder or _new_folder(Path(arguments.target).stem)
    with RunDisplay(folder, arguments.quiet) as display:
        ended = launch(job, folder, resume=arguments.resume, device=arguments.device, watch=display.update)

    from gpulab.notebook.report import write_report  # late: the other commands need no plotly

    write_report([ended], folder / record.REPORT)
    outcome = headline(ended.error) if ended.error else ended.position
    tell(f"{ended.status} after {ended.record['seconds']:.1f} s: {outcome}".rstrip(": "))
    tell(f"report: {folder / record.REPORT}")
    return ended.record["exit_code"]


def _new_folder(stem: str) -> Path:
    """The random end keeps apart the runs that start in the same second."""
    return Path("runs", f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}").resolve()
