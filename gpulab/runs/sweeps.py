"""`gl.sweep`: a run for each point of a grid, on any executor."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import hashlib
import itertools
import os
import queue
import re
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from gpulab.runs import launching, record
from gpulab.runs.comparing import SWEEP, Runs, headline
from gpulab.runs.job import Job, Program, Target
from gpulab.runs.record import Run
from gpulab.runtime import device as runtime
from gpulab.training.files import FormatError, replacing

Grid = Mapping[str, Any] | Iterable[Mapping[str, Any]]
Files = dict[str, bytes]

_LONGEST_NAME = 100
_HEARTBEAT_SECONDS = 20
_WORD = re.compile("(?!true$|false$|none$)[a-z][a-z0-9_]*")


def sweep(
    target: Target,
    grid: Grid,
    out: str | os.PathLike[str],
    *,
    executor: Any = None,
    devices: Sequence[str | int] | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Runs:
    """Runs a function, script or notebook for each combination of parameters, and returns the runs in that order.

        runs = gl.sweep(train, {"lr": [1e-3, 1e-2], "width": [64, 256]}, "runs/widths")
        runs.best("validation_accuracy").parameters

    grid: lists of values by name, or a list with a dict for each trial.
    out: a folder, in which each trial gets its own. A second call runs only the trials that have not finished there.
    executor: any `concurrent.futures` executor, or a Dask client. By default one trial runs on each local GPU.
    devices: the local devices to use instead, by index or name. Name one twice to run two trials on it at once.
    seed: every trial starts from this one, so that only the parameters differ.

    Each trial has a process of its own, so one that crashes loses no other. Its metrics are those of `fit` and
    `gl.record`, and the number or the dict of numbers that a function returns.
    """
    if executor is not None and devices is not None:
        raise ValueError("sweep: devices= is for local trials; an executor's workers choose theirs by GPULAB_DEVICE")
    program, folder = Program(target), Path(out).expanduser().resolve()
    jobs = {trial_name(job.parameters): job for job in (program.job(point, seed) for point in _points(grid))}
    if not jobs:
        raise ValueError("sweep: the grid has no points")
    with launching.claimed(folder, "sweep"):
        index = _index(folder, program, jobs)
        missing = {name: job for name, job in jobs.items() if not _is_finished(folder / name, job)}
        if progress and len(missing) < len(jobs):
            print(f"{len(jobs) - len(missing)} of {len(jobs)} trials have finished before.", flush=True)

        def announce(running: bool) -> None:
            record.write_json(folder / SWEEP, index | {"running": running, "updated": record.now()})

        announce(True)
        try:
            _run_trials(missing, folder, index["created"], executor, devices, progress, lambda: announce(True))
        finally:
            announce(False)
    runs = Runs(Run(folder / name) for name in jobs)
    if runs.unfinished and not progress:
        warnings.warn(f"sweep: {len(runs.unfinished)} of {len(runs)} trials did not finish", stacklevel=2)
    return runs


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
    name = ",".join(f"{key}={value}" for key, value in pairs) or "defaults"
    safe = re.sub(r"[^\w.,=+-]+", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
    # Text could pass for a number, or differ from other text only in a case that the file system ignores.
    if safe == name and all(not isinstance(v, str) or _WORD.fullmatch(v) for _, v in pairs):
        return name
    return f"{safe}-{hashlib.sha256(repr(pairs).encode()).hexdigest()[:8]}"


def _index(folder: Path, program: Program, jobs: dict[str, Job]) -> dict[str, Any]:
    earlier: dict[str, Any] = {"format": "gpulab sweep", "version": record.VERSION, "created": record.now()}
    earlier |= {"target": program.name, "trials": {}}
    if (folder / SWEEP).exists():
        earlier = record.read_json(folder / SWEEP, "sweep")
    if (folder / record.FILE).exists():
        raise FileExistsError(f"{folder} has a run in it; name another folder for the sweep")
    if Path(earlier["target"]).name != Path(program.name).name:
        raise FileExistsError(f"{folder} has a sweep of {earlier['target']}; name another folder for {program.name}")
    return earlier | {"trials": earlier["trials"] | {name: job.parameters for name, job in jobs.items()}}


def _is_finished(folder: Path, job: Job) -> bool:
    try:
        run = record.open_run(folder)
    except (FileNotFoundError, FormatError):
        return False
    if run.status == "finished" and (run.record["checksum"], run.record["first_seed"]) != (job.checksum, job.seed):
        warnings.warn(
            f"sweep: trials in {folder.parent} finished with other code or another seed, and are not run again. "
            "To repeat them, name another folder.",
            stacklevel=4,
        )
    return run.status == "finished"


def local_devices() -> Sequence[str | int]:
    """The chosen device; or else every GPU of the best kind there is, so that no trial waits on a slow one."""
    if chosen := os.environ.get("GPULAB_DEVICE"):
        return [chosen]
    found = runtime.devices()
    return [info.index for info in found if info.kind == found[0].kind][: 1 if found[0].is_software else None]


def _run_trials(
    jobs: dict[str, Job],
    folder: Path,
    created: str,
    executor: Any,
    devices: Sequence[str | int] | None,
    progress: bool,
    heartbeat: Callable[[], None],
) -> None:
    if not jobs:
        return
    futures: dict[Future[Any], str] = {}
    stop = threading.Event()
    with contextlib.ExitStack() as stack:
        trial: Callable[..., Files | None] = run_trial
        if executor is None:
            devices = local_devices() if devices is None else devices
            executor, trial = stack.enter_context(_thread_for_each(devices)), _on_free_device(devices, stop)
        elif hasattr(executor, "get_executor"):  # Dask, which would otherwise remember a trial's failure
            executor = executor.get_executor(pure=False)
        stack.callback(stop.set)
        stack.callback(lambda: [future.cancel() for future in futures])
        futures |= {executor.submit(trial, job, folder / name, created): name for name, job in jobs.items()}
        while futures:
            for future in concurrent.futures.wait(futures, _HEARTBEAT_SECONDS, "FIRST_COMPLETED").done:
                name = futures.pop(future)
                run = _collect(future, jobs[name], folder / name)
                if progress:
                    outcome = f"{run.status}: {headline(run.error) if run.error else run.position}".rstrip(": ")
                    print(f"[{len(jobs) - len(futures)}/{len(jobs)}] {name} {outcome}", flush=True)
            heartbeat()


def _thread_for_each(devices: Sequence[str | int]) -> concurrent.futures.Executor:
    if isinstance(devices, str) or not devices:
        raise ValueError(f"sweep: devices must be a list of indices or names, got {devices!r}")
    return concurrent.futures.ThreadPoolExecutor(len(devices))  # each only waits for a trial's process


def _on_free_device(devices: Sequence[str | int], stop: threading.Event) -> Callable[..., None]:
    free: queue.SimpleQueue[str | int] = queue.SimpleQueue()
    for device in devices:
        free.put(device)

    def trial(job: Job, folder: Path, created: str) -> None:
        device = free.get()
        try:
            launching.launch(job, folder, resume=True, device=device, stop=stop)
        finally:
            free.put(device)

    return trial


def run_trial(job: Job, folder: Path, created: str) -> Files | None:
    """What an executor's worker does. One that cannot see the sweep's folder sends the trial's files back."""
    index = folder.parent / SWEEP
    if index.is_file() and record.read_json(index, "sweep")["created"] == created:
        launching.launch(job, folder, resume=True)
        return None
    with tempfile.TemporaryDirectory() as name:
        own = Path(name)
        launching.launch(
            dataclasses.replace(job, directory=job.directory if os.path.isdir(job.directory) else name), own
        )
        return {path.relative_to(own).as_posix(): path.read_bytes() for path in own.rglob("[!.]*") if path.is_file()}


def _collect(future: Future[Files | None], job: Job, folder: Path) -> Run:
    try:
        files = future.result()
    except Exception as error:  # the worker was lost, or could not start the trial
        with contextlib.suppress(FileExistsError), launching.claimed(folder, "run"):
            if not (folder / record.FILE).exists():
                launching.begin(job, folder, resume=True)
            record.conclude(folder, 1, f"{type(error).__name__} from the executor: {error}")
        return Run(folder)
    if files is not None:
        launching.begin(job, folder, resume=True)
        for name in sorted(files, key=lambda name: name == record.FILE):  # it says "finished", so it comes last
            with replacing(folder / name) as partial:
                partial.write_bytes(files[name])
    return Run(folder)
