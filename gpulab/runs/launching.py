"""Starts a run in a process of its own and sees it to its end, so that even a crash is recorded."""

from __future__ import annotations

import codecs
import contextlib
import os
import platform
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import filelock

from gpulab.filesystem import remove_partials
from gpulab.runs import attempts, lifeline, record, recorder, tracing
from gpulab.runs.job import Job
from gpulab.runs.record import Run
from gpulab.runs.values import as_code, as_json

# What becomes of a run that the folder has. "resume" takes the new run back if it comes to nothing, and "retry" keeps
# it even so. Both leave a checkpoint in its place, which "restart" puts aside too.
Start = Literal["new", "resume", "retry", "restart"]

_WORKER = "import sys; from gpulab.runs.worker import main; sys.exit(main())"
_POLL_SECONDS = 0.1
_INTERRUPTS_TO_KILL = 3
_SIGKILL = 9
_WINDOWS_CRASHES = 0xC0000000  # its exit statuses from here up, such as that for a bad address


@contextlib.contextmanager
def claimed(folder: Path, by: str) -> Iterator[None]:
    """Makes a folder, and keeps other runs and sweeps out of it."""
    if folder.is_file():
        raise FileExistsError(f"{folder} is a file, and a {by} needs a folder")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / record.lock_name(by)).acquire(timeout=0)
    except filelock.Timeout:
        raise FileExistsError(f"another {by} is at work in {folder}") from None
    with lock:
        yield


def _check_folder(folder: Path, start: Start) -> None:
    if (folder / record.SWEEP).exists():
        raise FileExistsError(
            f"{folder} has a sweep. `gpulab sweep` goes on with that, and `gpulab run` with one trial's folder."
        )
    if not (folder / record.FILE).exists() and any(folder.glob(f"*/{record.FILE}")):
        raise FileExistsError(f"{folder} has the folders of other runs. Name one of them, or a new one inside it.")
    if start == "new" and (earlier := [name for name in attempts.RECORD_FILES if (folder / name).exists()]):
        raise FileExistsError(
            f"{folder} already has {earlier[-1]}. Name another folder, or pass --resume to go on there."
        )


def begin(job: Job, folder: Path, start: Start) -> Path | None:
    """Writes the first record, and returns the folder in `attempts/` to which an earlier one has moved."""
    from importlib.metadata import version  # late: it is slow to import

    shelf = attempts.shelve(folder, everything=start == "restart")
    about = {"format": "gpulab run", "version": record.VERSION, "status": "running", "exit_code": None, "error": None}
    about |= {name: getattr(job, name) for name in ("kind", "target", "checksum", "fingerprint", "arguments", "seed")}
    about |= {"parameters": as_json(job.parameters), "defaults": job.defaults, "shaders": job.shaders, "modules": {}}
    about |= {"parameter_code": {name: as_code(value) for name, value in job.parameters.items()}}
    about |= {"first_seed": job.seed, "started": record.now(), "updated": None, "seconds": 0}
    about |= {"host": platform.node(), "python": platform.python_version()}
    about |= {"gpulab": version("gpulab"), "device": None, "metrics": {}, "memory": None}
    about |= {"step": None, "counters": None, "fits": [], "recorded": {}, "dispatches": [], "readings": []}
    tracing.write_empty_trace(folder / record.TRACE)
    record.write(folder, about)
    return shelf


def start_python(code: str, **options: Any) -> subprocess.Popen[bytes]:
    """Runs `code` in a process of this Python, with an unbuffered pipe to its standard input."""
    # In a session of its own, or on Windows a hidden console, or a terminal's Ctrl-C would reach it twice.
    return subprocess.Popen(
        [sys.executable, "-Pu", "-X", "faulthandler", "-c", code],
        stdin=subprocess.PIPE,
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        bufsize=0,
        **options,
    )


def launch(
    job: Job,
    folder: Path,
    *,
    start: Start = "new",
    device: str | int | None = None,
    watch: Callable[[str], None] = lambda output: None,
    stop: threading.Event | None = None,
) -> Run:
    """Runs a job to its end. `watch` is called ten times a second with what the job has printed meanwhile.

    Ctrl-C, or `stop`, interrupts the job, which can then save its checkpoint. The third Ctrl-C kills it.
    """
    environment = os.environ | {recorder.FOLDER_VARIABLE: str(folder), "PYTHONIOENCODING": "utf-8:backslashreplace"}
    environment |= {} if device is None else {"GPULAB_DEVICE": str(device)}
    _check_folder(folder, start)  # before the lock's file is made, so that a refusal leaves no trace
    with claimed(folder, "run"):
        _check_folder(folder, start)
        shelf = begin(job, folder, start)
        with (folder / record.LOG).open("ab") as log:
            process = start_python(_WORKER, stdout=log, stderr=log, cwd=job.directory, env=environment)
        with process:
            assert process.stdin is not None
            lifeline.send_job(process.stdin, job)
            interrupts = _wait(process, folder / record.LOG, watch, stop or threading.Event())
        for name in (record.FILE, record.TRACE, record.NOTEBOOK):
            remove_partials(folder / name)
        record.conclude(folder, *_outcome(process.returncode, interrupts, folder / record.LOG))
        run = Run(folder)
        if start == "resume" and shelf is not None:
            attempts.take_back_if_futile(run, shelf)
        return run


def _wait(process: subprocess.Popen[bytes], log: Path, watch: Callable[[str], None], stop: threading.Event) -> int:
    """Says how many times it interrupted the process."""
    assert process.stdin is not None
    interrupts, decoder = 0, codecs.getincrementaldecoder("utf-8")("replace")
    with log.open("rb") as output:
        while True:
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
                watch(decoder.decode(output.read()).replace(os.linesep, "\n"))
                if process.returncode is not None:
                    return interrupts
                if not stop.is_set() or interrupts:
                    continue
            except KeyboardInterrupt:
                stop.set()
            interrupts += 1
            if interrupts < _INTERRUPTS_TO_KILL:
                lifeline.send_interrupt(process.stdin)
            else:
                process.kill()


def _outcome(returncode: int, interrupts: int, log: Path) -> tuple[int, str | None]:
    """The exit status, and the error of a process that had no time to record its own."""
    was_cut_off = not 0 <= returncode < _WINDOWS_CRASHES or interrupts >= _INTERRUPTS_TO_KILL
    if returncode in (0, record.INTERRUPTED) or (interrupts and was_cut_off):
        return record.INTERRUPTED if returncode else 0, None
    exit_code, what = describe_exit(returncode)
    with log.open("rb") as output:
        output.seek(max(0, log.stat().st_size - 3000))
        return exit_code, f"{what}\n{output.read().decode(errors='replace')}"


def describe_exit(returncode: int) -> tuple[int, str]:
    """The exit status to pass on, and how the process ended."""
    exit_code, what = returncode, f"the process ended with status {returncode}"
    if returncode >= _WINDOWS_CRASHES:
        exit_code, what = 1, f"the process crashed with Windows status 0x{returncode:X}"
    elif returncode < 0:
        exit_code = 128 - returncode
        what = f"the process was ended by signal {-returncode} ({signal.strsignal(-returncode)})"
        what += ", as happens when the machine runs out of memory" * (returncode == -_SIGKILL)
    return exit_code, what
