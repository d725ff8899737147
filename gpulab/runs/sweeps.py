"""`gl.sweep`: a run for each point of a grid, on any executor."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import math
import os
import queue
import re
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from gpulab.filesystem import replacing
from gpulab.inspect.text import counted
from gpulab.kernels.editing import swapped_shaders
from gpulab.runs import attempts, launching, record
from gpulab.runs.comparing import Runs, headline
from gpulab.runs.fingerprints import file_checksum
from gpulab.runs.job import Job, Program, Target
from gpulab.runs.launching import Start
from gpulab.runs.record import SWEEP, Run
from gpulab.runs.values import as_code, as_json
from gpulab.runtime import device as runtime
from gpulab.training.files import FormatError

Grid = Mapping[str, Any] | Iterable[Mapping[str, Any]]
Files = dict[str, bytes]

_LONGEST_NAME = 100
_HEARTBEAT_SECONDS = 20
_WAIT_SECONDS = 0.2  # Ctrl-C does not end a wait on Windows
_WORD = re.compile("(?!true$|false$|none$)[a-z][a-z0-9_]*")


class Trial(NamedTuple):
    job: Job
    start: Start


def sweep(
    target: Target,
    grid: Grid,
    out: str | os.PathLike[str],
    *,
    executor: Any = None,
    devices: Sequence[str | int] | None = None,
    seed: int = 0,
    keep_finished: bool = False,
    progress: bool = True,
) -> Runs:
    """Runs a function, script or notebook for each combination of parameters, and returns the runs in that order.

        runs = gl.sweep(train, {"lr": [1e-3, 1e-2], "width": [64, 256]}, "runs/widths")
        runs.best("validation_accuracy").parameters

    grid: lists of values by name, or a list with a dict for each trial.
    out: a folder, in which each trial gets its own. A second call runs only the trials that have not finished
        there, or that finished with other code, data, shaders or another seed. Their results move to `attempts/`.
    executor: any `concurrent.futures` executor, or a Dask client. By default one trial runs on each local GPU.
    devices: the local devices to use instead, by index or name. Name one twice to run two trials on it at once.
    seed: every trial starts from this one, so that only the parameters differ.
    keep_finished: takes every finished trial as it is, for a change that you know does not touch them.

    Each trial has a process of its own, so one that crashes loses no other. Its metrics are those of `fit` and
    `gl.record`, and the number or the dict of numbers that a function returns. It has the shaders that are swapped
    here. The folder's `report.html` compares all of its trials, also after an interrupt.
    """
    if executor is not None and devices is not None:
        raise ValueError("sweep: devices= is for local trials; an executor's workers choose theirs by GPULAB_DEVICE")
    program, folder = Program(target, swapped_shaders()), Path(out).expanduser().resolve()
    jobs = {trial_name(job.parameters): job for job in (program.job(point, seed) for point in _points(grid))}
    if not jobs:
        raise ValueError("sweep: the grid has no points")
    if devices is not None and (isinstance(devices, str) or not devices):
        raise ValueError(f"sweep: devices must be a list of indices or names, got {devices!r}")
    _index(folder, program, jobs)  # before the lock's file is made, so that a refusal leaves no trace
    with launching.claimed(folder, "sweep"):
        index = _index(folder, program, jobs)
        missing = _trials_to_run(jobs, folder, keep_finished, progress)

        def announce(running: bool) -> None:
            record.write_json(folder / SWEEP, index | {"running": running, "updated": record.now()})

        announce(True)
        try:
            _run_trials(missing, folder, index["created"], executor, devices, progress, lambda: announce(True))
        finally:
            announce(False)
            if missing or not (folder / record.REPORT).exists():
                _write_report(folder)
    runs = Runs(Run(folder / name) for name in jobs)
    if runs.unfinished and not progress:
        warnings.warn(f"sweep: {len(runs.unfinished)} of {len(runs)} trials did not finish", stacklevel=2)
    return runs


def _write_report(folder: Path) -> None:
    """Of every trial in the folder. In a process of its own, since the views are built on this package."""
    if any(folder.glob(f"*/{record.FILE}")):
        command = [sys.executable, "-Pm", "gpulab", "report", str(folder)]
        ended = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if ended.returncode:
            warnings.warn(f"sweep: no report was written. {ended.stderr.strip()[-500:]}", stacklevel=3)


def _points(grid: Grid) -> list[dict[str, Any]]:
    if not isinstance(grid, Mapping):
        points = list(grid)
        if not all(isinstance(point, Mapping) for point in points):
            raise TypeError("sweep: the grid is a dict of lists, or a list of dicts")
        return [dict(point) for point in points]
    axes = [[v] if isinstance(v, str | Mapping) or not isinstance(v, Iterable) else list(v) for v in grid.values()]
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*axes)]


def trial_name(parameters: Mapping[str, Any]) -> str:
    """`lr=0.01,width=64`. Where that would not be safe or unique as a folder's name, it ends in a hash."""
    pairs = sorted(parameters.items())
    name = ",".join(f"{key}={_in_name(value)}" for key, value in pairs) or "defaults"
    safe = re.sub(r"[^\w.,=+-]+", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
    # Text could pass for a number, or differ from other text only in a case that the file system ignores.
    if safe == name and all(not isinstance(v, str) or _WORD.fullmatch(v) for _, v in pairs):
        return name
    return f"{safe}-{hashlib.sha256(repr(pairs).encode()).hexdigest()[:8]}"


def _in_name(value: Any) -> Any:
    """A number that is not finite gets a sign, which tells it from the text "inf"."""
    return f"{value:+}" if isinstance(value, float) and not math.isfinite(value) else value


def _index(folder: Path, program: Program, jobs: dict[str, Job]) -> dict[str, Any]:
    earlier: dict[str, Any] = {"format": "gpulab sweep", "version": record.VERSION, "created": record.now()}
    earlier |= {"target": program.name, "trials": {}}
    if (folder / SWEEP).exists():
        earlier = record.read_json(folder / SWEEP, "sweep")
    elif (folder / record.FILE).exists():
        raise FileExistsError(f"{folder} has a run in it; name another folder for the sweep")
    if record.file_name(earlier["target"]) != record.file_name(program.name):
        raise FileExistsError(f"{folder} has a sweep of {earlier['target']}; name another folder for {program.name}")
    return earlier | {"trials": earlier["trials"] | {name: as_json(job.parameters) for name, job in jobs.items()}}


def _trials_to_run(jobs: dict[str, Job], folder: Path, keep_finished: bool, progress: bool) -> dict[str, Trial]:
    trials, changes = {}, collections.Counter[str]()
    checksum_of = functools.cache(file_checksum)
    for name, job in jobs.items():
        try:
            run = record.open_run(folder / name)
        except (FileNotFoundError, FormatError):
            trials[name] = Trial(job, "retry")
            continue
        change = _other_settings(run, job)
        if run.status != "finished":  # its code may have been mended, and its checkpoint knows what it can go on with
            trials[name] = Trial(job, "restart" if change else "retry")
        elif not keep_finished and (change := change or _other_code(run, job, checksum_of)):
            trials[name] = Trial(job, "restart")
            changes[change] += 1
    if progress and len(trials) < len(jobs):
        print(f"{len(jobs) - len(trials)} of {len(jobs)} trials have finished before.", flush=True)
    for change, count in changes.items() if progress else ():
        print(
            f"Running {counted(count, 'trial')} again that had finished with {change}. The earlier results move to "
            "attempts/. keep_finished=True, or --keep-finished, takes them as they are.",
            flush=True,
        )
    return trials


def _other_settings(run: Run, job: Job) -> str | None:
    if run.record["first_seed"] != job.seed:
        return "another seed"
    if run.record.get("shaders", {}) != job.shaders:
        return "other shaders"
    codes = [{name: as_code(value) for name, value in each.parameters.items()} for each in (run, job)]
    is_same = codes[0] == codes[1] if "parameter_code" in run.record else run.parameters == as_json(job.parameters)
    return None if is_same else "other parameters"


def _other_code(run: Run, job: Job, checksum_of: Callable[[str], str | None]) -> str | None:
    for file, checksum in run.record.get("modules", {}).items():
        if checksum_of(file) not in (checksum, None):  # one that is not here says nothing: the folder may have moved
            return f"another {Path(file).name}"
    key = "fingerprint" if "fingerprint" in run.record else "checksum"
    return None if run.record[key] == getattr(job, key) else "other code" + " or data" * (job.kind == "function")


def local_devices() -> Sequence[str | int]:
    """The chosen device; or else every GPU of the best kind there is, so that no trial waits on a slow one."""
    if chosen := os.environ.get("GPULAB_DEVICE"):
        return [chosen]
    found = runtime.devices()
    return [info.index for info in found if info.kind == found[0].kind][: 1 if found[0].is_software else None]


def _run_trials(
    trials: dict[str, Trial],
    folder: Path,
    created: str,
    executor: Any,
    devices: Sequence[str | int] | None,
    progress: bool,
    heartbeat: Callable[[], None],
) -> None:
    if not trials:
        return
    futures: dict[Future[Any], str] = {}
    stop, began = threading.Event(), record.now()
    with contextlib.ExitStack() as stack:
        trial: Callable[..., Files | None] = run_trial
        if executor is None:
            devices = local_devices() if devices is None else devices
            threads = concurrent.futures.ThreadPoolExecutor(len(devices))  # each only waits for a trial's process
            executor, trial = stack.enter_context(threads), _on_free_device(devices, stop)
        elif hasattr(executor, "get_executor"):  # Dask, which would otherwise remember a trial's failure
            executor = executor.get_executor(pure=False)
        stack.callback(stop.set)
        stack.callback(lambda: [future.cancel() for future in futures])
        for name, (job, start) in trials.items():
            futures[executor.submit(trial, job, folder / name, created, start)] = name
        beat = time.monotonic()
        while futures:
            for future in concurrent.futures.wait(futures, _WAIT_SECONDS, "FIRST_COMPLETED").done:
                name = futures.pop(future)
                run = _collect(future, trials[name], folder / name, began)
                if progress:
                    outcome = f"{run.status}: {headline(run.error) if run.error else run.position}".rstrip(": ")
                    print(f"[{len(trials) - len(futures)}/{len(trials)}] {name} {outcome}", flush=True)
            if time.monotonic() >= beat + _HEARTBEAT_SECONDS:
                beat = time.monotonic()
                heartbeat()


def _on_free_device(devices: Sequence[str | int], stop: threading.Event) -> Callable[..., None]:
    free: queue.SimpleQueue[str | int] = queue.SimpleQueue()
    for device in devices:
        free.put(device)

    def trial(job: Job, folder: Path, created: str, start: Start) -> None:
        device = free.get()
        try:
            _launch(job, folder, start, device=device, stop=stop)
        finally:
            free.put(device)

    return trial


def _launch(job: Job, folder: Path, start: Start, **options: Any) -> None:
    is_retried = start == "retry" and (folder / record.FILE).exists()
    run = launching.launch(job, folder, start=start, **options)
    if is_retried and attempts.is_refused(run):  # the checkpoint is of other code, and the trial must begin again
        launching.launch(job, folder, start="restart", **options)


def run_trial(job: Job, folder: Path, created: str, start: Start) -> Files | None:
    """What an executor's worker does. One that cannot see the sweep's folder sends the trial's files back."""
    index = folder.parent / SWEEP
    if index.is_file() and record.read_json(index, "sweep")["created"] == created:
        _launch(job, folder, start)
        return None
    with tempfile.TemporaryDirectory() as name:
        own = Path(name)
        launching.launch(
            dataclasses.replace(job, directory=job.directory if os.path.isdir(job.directory) else name), own
        )
        return {path.relative_to(own).as_posix(): path.read_bytes() for path in own.rglob("*") if path.is_file()}


def _collect(future: Future[Files | None], trial: Trial, folder: Path, began: str) -> Run:
    try:
        files = future.result()
    except Exception as error:  # the worker was lost, or could not start the trial
        with contextlib.suppress(FileExistsError), launching.claimed(folder, "run"):
            if not (folder / record.FILE).exists() or record.read(folder)["started"] < began:
                launching.begin(trial.job, folder, trial.start)
            if record.read(folder)["status"] == "running":
                record.conclude(folder, 1, f"{type(error).__name__} from the executor: {error}")
        return Run(folder)
    if files is not None:
        folder.mkdir(exist_ok=True)
        launching.begin(trial.job, folder, "restart")
        for name in sorted(files, key=lambda name: name == record.FILE):  # it says "finished", so it comes last
            with replacing(folder / name) as partial:
                partial.write_bytes(files[name])
    return Run(folder)
