"""The process of one run. It reads its job from standard input, and stops when whoever started it is gone."""

from __future__ import annotations

import atexit
import contextlib
import linecache
import pickle
import shutil
import signal
import sys
import tempfile
import traceback
import types
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path

from gpulab.runs import lifeline, record, recorder
from gpulab.runs.job import Job
from gpulab.training.history import History


def main() -> int:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    job, folder = lifeline.receive_job(), recorder.run_folder()
    if job.kind == "notebook":
        from gpulab.runs.notebooks import execute_notebook

        exit_code, error = execute_notebook(job, folder)
    else:
        exit_code, error = _execute(job, folder)
    record.conclude(folder, exit_code, error)
    return exit_code


def _execute(job: Job, folder: Path) -> tuple[int, str | None]:
    sys.path[:0] = [path for path in job.import_path if path not in sys.path]
    recorder.start(str(folder))
    try:
        try:
            (_run_script if job.kind == "script" else _call_function)(job)
        except SystemExit as request:
            if request.code:
                raise
        recorder.stop()
    except BaseException as error:
        with contextlib.suppress(Exception, KeyboardInterrupt):  # the first error is the one to report
            recorder.stop(error)
        return _outcome(error)
    return 0, None


def _outcome(error: BaseException) -> tuple[int, str | None]:
    if isinstance(error, KeyboardInterrupt):
        return record.INTERRUPTED, None
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return error.code % 256 or 1, f"it called sys.exit({error.code})"
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    details = "".join(traceback.format_exception(type(error), error, frames))
    print(details, end="", file=sys.stderr)
    summary = f"{type(error).__name__}: {error}".partition("\n")[0]
    return 1, f"{summary}\n{details}"


def _run_script(job: Job) -> None:
    code = job.content.decode()
    linecache.cache[job.target] = len(code), None, code.splitlines(keepends=True), job.target  # as it is run
    sys.argv = [job.target, *job.arguments]
    sys.modules["__main__"] = module = types.ModuleType("__main__")
    module.__file__ = job.target
    if job.parameters:
        module.__spec__ = _importable_copy(code, job.target)
    exec(compile(code, job.target, "exec", dont_inherit=True), vars(module))


def _importable_copy(code: str, file: str) -> ModuleSpec:
    """A process that `multiprocessing` spawns runs the script again. It must find the parameters in it too."""
    folder, name = tempfile.mkdtemp(), "gpulab_script"
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    stub = f"__file__ = {file!a}\nexec(compile({code!a}, __file__, 'exec'))\n"
    Path(folder, f"{name}.py").write_text(stub, encoding="ascii")
    sys.path.append(folder)
    return ModuleSpec(name, None)


def _call_function(job: Job) -> None:
    result = pickle.loads(job.content)(**job.parameters)
    if isinstance(result, Mapping):
        recorder.record(**result)
    elif hasattr(result, "_asdict"):
        recorder.record(**{name: value for name, value in result._asdict().items() if value is not None})
    elif result is not None and not isinstance(result, History):  # `fit` has recorded that
        recorder.record(result=result)
