"""Runs a student's cells for the kernels that they hand in, and steps round those that hang or crash."""

from __future__ import annotations

import logging
import math
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from nbclient import NotebookClient
from nbclient.exceptions import CellTimeoutError, DeadKernelError
from nbformat import v4

from gpulab.course import handing_in
from gpulab.course.answers import Answer
from gpulab.inspect.text import shorten
from gpulab.runs.notebooks import private_kernel

_MOST_STARTS = 4
# The imports are not on the student's time. A cell's exit() would end the kernel a moment later, in the next cell.
_WARM_UP = "%load_ext gpulab\n%gpulab --help\nget_ipython().ask_exit = lambda: None"
_SILENT = logging.Logger(__name__, logging.CRITICAL)  # the remarks say what nbclient would


class _Client(NotebookClient):
    """Keeps no outputs, of which a loop may print without end, but each cell's error."""

    errors: dict[int, str]

    def output(self, outs: Any, msg: Any, display_id: Any, cell_index: int) -> None:
        if msg["msg_type"] == "error":
            error = f"{msg['content'].get('ename')}: {msg['content'].get('evalue')}"
            self.errors[cell_index] = "raised " + shorten(error.partition("\n")[0], 100)


class Execution:
    """After a cell that hangs or crashes, a new kernel runs all the others. `answers` are by cell."""

    def __init__(self, cells: list[str], folder: Path, seconds: float, device: str | int | None) -> None:
        self._cells, self._folder, self._seconds = cells, folder, seconds
        self._environment = os.environ | ({} if device is None else {"GPULAB_DEVICE": str(device)})
        self.answers: dict[int, list[Answer]] = {}
        self._errors: dict[int, str] = {}
        self._fatal: dict[int, str] = {}

    def run(self) -> list[str]:
        """Returns remarks."""
        last = []
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as private:
            try:
                if not any(self._attempt(Path(private, f"answers{number}")) for number in range(_MOST_STARTS)):
                    last = [f"no cell after code cell {max(self._fatal) + 1} was run"]
            except (RuntimeError, OSError) as error:  # as when a file beside the notebook hides a module
                last = [f"its Python could not be run: {error}"]
        troubles = sorted((self._errors | self._fatal).items())
        return [*(f"code cell {index + 1} {trouble}" for index, trouble in troubles), *last]

    def _attempt(self, inbox: Path) -> bool:
        """Says whether it reached the last cell. If not, one more is known to be fatal."""
        notebook = v4.new_notebook(cells=[v4.new_code_cell(cell) for cell in self._cells])
        environment = self._environment | {handing_in.VARIABLE: str(inbox)}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with private_kernel() as manager:
            client = _Client(notebook, manager, log=_SILENT, startup_timeout=300, allow_errors=True)
            client.errors, client.shutdown_kernel, client.store_widget_state = self._errors, "immediate", False
            with client.setup_kernel(cleanup_kc=True, cwd=str(self._folder), env=environment, **quiet):
                assert client.kc is not None
                client.timeout = client.startup_timeout
                client.wait_for_reply(client.kc.execute(_WARM_UP, silent=True))
                client.timeout_func = lambda cell: math.ceil(self._seconds)
                for index in sorted(set(range(len(self._cells))) - self._fatal.keys()):
                    try:
                        client.execute_cell(notebook.cells[index], index)
                    except CellTimeoutError:
                        self._fatal[index] = f"did not end in {self._seconds:g} s"
                    except DeadKernelError:
                        self._fatal[index] = "crashed its process"
                    self.answers.setdefault(index, []).extend(handing_in.take(inbox))
                    if index in self._fatal:
                        return index == len(self._cells) - 1
        return True
