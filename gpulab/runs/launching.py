"""Starts a run in a process of its own and sees it to its end, so that even a crash is recorded."""

from __future__ import annotations

import codecs
import contextlib
import itertools
import os
import pickle
import platform
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from gpulab.runs import curves, record, recorder, tracing
from gpulab.runs.job import Job
from gpulab.runs.record import Run
from gpulab.training.files import remove_partials

ATTEMPTS = "attempts"
_OURS = (record.TRACE, record.REPORT, record.LOG, record.NOTEBOOK, curves.FOLDER, record.FILE)
_WORKER = "import sys; from gpulab.runs.worker import main; sys.exit(main())"
_POLL_SECONDS = 0.1
_INTERRUPTS_TO_KILL = 3


@contextlib.contextmanager
def claimed(folder: Path, by: str) -> Iterator[None]:
    """Makes a folder, and keeps other runs and sweeps out of it."""
    if folder.is_file():
        raise FileExistsError(f"{folder} is a file, and a {by} needs a folder")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / f".{by}.lock").acquire(timeout=0)
    except filelock.Timeout:
        raise FileExistsError(f"another {by} is at work in {folder}") from None
    with lock:
        yield


def begin(job: Job, folder: Path, resume: bool) -> None:
    """Writes the first record. With `resume`, the earlier one moves to `attempts/`, and all other files stay."""
    from importlib.metadata import version  # late: it is slow to import

    if earlier := [name for name in _OURS if (folder / name).exists()]:
        if not resume:
            raise FileExistsError(
                f"{folder} already has {earlier[-1]}. Name another folder, or pass --resume to go on there."
            )
        shelf = next(path for n in itertools.count(1) if not (path := folder / ATTEMPTS / str(n)).exists())
        shelf.mkdir(parents=True)
        for name in earlier:
            (folder / name).rename(shelf / name)
    about = {"format": "gpulab run", "version": record.VERSION, "status": "running", "exit_code": None, "error": None}
    about |= {name: getattr(job, name) for name in ("kind", "target", "checksum", "parameters", "arguments", "seed")}
    about |= {"first_seed": job.seed, "started": record.now(), "updated": None, "seconds": 0}
    about |= {"host": platform.node(), "python": platform.python_version()}
    about |= {"gpulab": version("gpulab"), "device": None, "metrics": {}, "memory": None}
    about |= {"step": None, "counters": None, "fits": [], "recorded": {}, "dispatches": [], "readings": []}
    tracing.write_empty_trace(folder / record.TRACE)
    record.write(folder, about)


def launch(
    job: Job,
    folder: Path,
    *,
    resume: bool = False,
    device: str | int | None = None,
    watch: Callable[[str], None] = lambda output: None,
    stop: threading.Event | None = None,
) -> Run:
    """Runs a job to its end. `watch` is called ten times a second with what the job has printed meanwhile.

    Ctrl-C, or `stop`, interrupts the job, which can then save its checkpoint. The third Ctrl-C kills it.
    """
    environment = os.environ | {recorder.FOLDER_VARIABLE: str(folder), "PYTHONIOENCODING": "utf-8:backslashreplace"}
    environment |= {} if device is None else {"GPULAB_DEVICE": str(device)}
    with claimed(folder, "run"):
        begin(job, folder, resume)
        with (folder / record.LOG).open("ab") as log:
            # In a session of its own, or a terminal's Ctrl-C would reach it twice.
            process = subprocess.Popen(
                [sys.executable, "-Pu", "-X", "faulthandler", "-c", _WORKER], stdin=subprocess.PIPE, stdout=log,
                stderr=log, cwd=job.directory, env=environment, start_new_session=True, bufsize=0,
            )  # fmt: skip
        with process:
            assert process.stdin is not None
            with contextlib.suppress(BrokenPipeError), open(process.stdin.fileno(), "wb", closefd=False) as pipe:
                pickle.dump(job, pipe)
            interrupted = _wait(process, folder / record.LOG, watch, stop or threading.Event())
        for name in (record.FILE, record.TRACE, record.NOTEBOOK):
            remove_partials(folder / name)
        record.conclude(folder, *_outcome(process.returncode, interrupted, folder / record.LOG))
        return Run(folder)


def _wait(process: subprocess.Popen[bytes], log: Path, watch: Callable[[str], None], stop: threading.Event) -> bool:
    """Says whether it interrupted the process."""
    interrupts, decoder = 0, codecs.getincrementaldecoder("utf-8")("replace")
    with log.open("rb") as output:
        while True:
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
                watch(decoder.decode(output.read()))
                if process.returncode is not None:
                    return interrupts > 0
                if not stop.is_set() or interrupts:
                    continue
            except KeyboardInterrupt:
                stop.set()
            interrupts += 1
            process.send_signal(signal.SIGINT if interrupts < _INTERRUPTS_TO_KILL else signal.SIGKILL)


def _outcome(returncode: int, interrupted: bool, log: Path) -> tuple[int, str | None]:
    """The exit status, and the error of a process that had no time to record its own."""
    if returncode in (0, record.INTERRUPTED) or (interrupted and returncode < 0):
        return record.INTERRUPTED if returncode else 0, None
    what = f"the process ended with status {returncode}"
    if returncode < 0:
        what = f"the process was ended by signal {-returncode} ({signal.strsignal(-returncode)})"
        what += ", as happens when the machine runs out of memory" * (returncode == -signal.SIGKILL)
    with log.open("rb") as output:
        output.seek(max(0, log.stat().st_size - 3000))
        return returncode if returncode > 0 else 128 - returncode, f"{what}\n{output.read().decode(errors='replace')}"
