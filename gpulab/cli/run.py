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
from gpulab.runs.attempts import TakenBackError
from gpulab.runs.comparing import headline, open_runs
from gpulab.runs.job import Job, Program
from gpulab.runs.launching import Start, launch
from gpulab.runs.record import Run
from gpulab.runs.terminal import RunDisplay, command, tell
from gpulab.runs.values import parse_value, split_setting


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="SCRIPT_OR_NOTEBOOK")
    add("--out", metavar="DIR", type=Path, help="the output folder (default: a new one in runs/)")
    add(
        "-p",
        "--parameter",
        metavar="NAME=VALUE",
        action="append",
        default=[],
        help='a new value for a top-level assignment of the script, or of the notebook\'s cell tagged "parameters"',
    )
    add("--seed", type=int, help="for gpulab, NumPy and random (default: a new one, which is recorded)")
    add("--device", help="an index, or part of a name")
    add("--resume", action="store_true", help="run again in DIR, with its seed and parameters; its record is kept")
    add("--quiet", action="store_true", help="show neither progress nor the run's output")
    add("--args", nargs=argparse.REMAINDER, default=[], help="all that follows is for the script's sys.argv")


@command
def run(arguments: argparse.Namespace) -> int:
    if arguments.resume and arguments.out is None:
        raise ValueError("--resume needs --out, the folder of the run to go on with")
    folder = arguments.out.expanduser().resolve() if arguments.out else _new_folder(Path(arguments.target).stem)
    job = _job(arguments, record.open_run(folder) if arguments.resume and (folder / record.FILE).exists() else None)
    try:
        with RunDisplay(folder, arguments.quiet) as display:
            start: Start = "resume" if arguments.resume else "new"
            ended = launch(job, folder, start=start, device=arguments.device, watch=display.update)
    except TakenBackError as futile:
        tell(f"not resumed: {futile.attempt.error or futile.attempt.status}".partition("\n")[0])
        kept = f" This attempt's record is in {futile.kept_in}." if futile.kept_in else ""
        tell(f"The run in {folder} is as it was.{kept}")
        return futile.attempt.record["exit_code"] if futile.kept_in else 2

    from gpulab.notebook.report import write_report  # late: the other commands need no plotly

    write_report([ended], folder / record.REPORT)
    if (folder.parent / record.SWEEP).exists():
        write_report(open_runs(folder.parent), folder.parent / record.REPORT)
    outcome = headline(ended.error) if ended.error else ended.position
    tell(f"{ended.status} after {ended.record['seconds']:.1f} s: {outcome}".rstrip(": "))
    tell(f"report: {folder / record.REPORT}")
    return ended.record["exit_code"]


def _job(arguments: argparse.Namespace, earlier: Run | None) -> Job:
    """What the command asks for, and for the rest what the earlier run had."""
    before = earlier.record if earlier else {}
    program = Program(arguments.target, before.get("shaders"))
    if earlier and record.file_name(before["target"]) != record.file_name(program.name):
        raise ValueError(f"{earlier.folder} has a run of {before['target']}, not of {program.name}")
    parameters = dict(earlier.parameters) if earlier else {}
    for name, text in map(split_setting, arguments.parameter):
        parameters[name] = parse_value(name, text, program.default(name))
    seed = before.get("first_seed", secrets.randbits(32))
    if arguments.seed is not None:
        if before.get("fits") and arguments.seed != seed:
            raise ValueError(f"{arguments.out} was trained from seed {seed}; for another seed, name another folder")
        seed = arguments.seed
    return program.job(parameters, seed, arguments.args or before.get("arguments", ()))


def _new_folder(stem: str) -> Path:
    """The random end keeps apart the runs that start in the same second."""
    return Path("runs", f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}").resolve()
