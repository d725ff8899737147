"""Executes a notebook in a kernel of this Python, which records itself."""

from __future__ import annotations

import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

from gpulab.filesystem import replacing
from gpulab.inspect.text import shorten
from gpulab.runs import record, recorder
from gpulab.runs.job import Job


class _Client(NotebookClient):
    """Also prints each output's text as it comes."""

    def output(self, outs: Any, msg: Any, display_id: Any, cell_index: int) -> Any:
        out = super().output(outs, msg, display_id, cell_index)
        if out is not None and out.output_type == "stream":
            print(out.text, end="")
        elif out is not None and (text := out.get("data", {}).get("text/plain")):
            print(text)
        return out

    def call_recorder(self, call: str) -> str | None:
        """Runs a call in the kernel, leaving no name and no count there, and returns its error if it has one."""
        assert self.kc is not None
        code = f"__import__('importlib').import_module({recorder.__name__!r}).{call}"
        reply: Any = self.wait_for_reply(self.kc.execute(code, silent=True, store_history=False))
        content = reply["content"]
        return None if content["status"] == "ok" else f"{content.get('ename')}: {content.get('evalue')}"


@contextmanager
def private_kernel() -> Iterator[AsyncKernelManager]:
    """The manager of a kernel of this Python, which has yet to start."""
    with tempfile.TemporaryDirectory() as private:
        # Sockets in a folder of our own: no port is opened, and runs that start together cannot collide.
        # ZeroMQ has none on Windows, where the kernel listens on the loopback address for signed messages.
        sockets = {} if sys.platform == "win32" else {"transport": "ipc", "ip": f"{private}/kernel"}
        yield AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **sockets)


def execute_notebook(job: Job, folder: Path) -> tuple[int, str | None]:
    """The exit status and the error. The notebook is saved with its outputs after every cell."""
    notebook = nbformat.reads(job.content.decode(), as_version=4)
    with private_kernel() as manager:
        client = _Client(notebook, manager, startup_timeout=300, store_widget_state=False, coalesce_streams=True)
        with client.setup_kernel(cleanup_kc=True):
            if error := client.call_recorder(f"start({str(folder)!r})"):
                return 1, error
            try:
                exit_code, error = _execute_cells(client, folder, manager)
                late_error = client.call_recorder("stop_after_failed_cell()" if error else "stop()")
            except DeadKernelError:
                return 1, f"the kernel died in cell {client.code_cells_executed}"
    return (1, late_error) if late_error and not exit_code else (exit_code, error)


def _execute_cells(client: _Client, folder: Path, kernel: AsyncKernelManager) -> tuple[int, str | None]:
    interrupts = []

    def pass_on(number: int, frame: object) -> None:
        interrupts.append(number)
        run_sync(kernel.interrupt_kernel)()

    signal.signal(signal.SIGINT, pass_on)
    signal.signal(signal.SIGTERM, pass_on)
    cells = [(i, cell) for i, cell in enumerate(client.nb.cells) if cell.cell_type == "code" and cell.source.strip()]
    for number, (index, cell) in enumerate(cells, 1):
        print(f"[{number}/{len(cells)}] {shorten(cell.source.strip().splitlines()[0], 100)}")
        try:
            client.execute_cell(cell, index, execution_count=number)
        except CellExecutionError as error:
            if not interrupts:
                lines = (line for out in cell.outputs for line in out.get("traceback", ()))
                details = record.without_colours("\n".join(lines))
                print(details, file=sys.stderr)
                return 1, f"{error.ename} in cell {number}: {error.evalue}\n{details}"
        finally:
            with replacing(folder / record.NOTEBOOK) as partial:
                partial.write_text(nbformat.v4.writes(client.nb), encoding="utf-8")
        if interrupts:
            return record.INTERRUPTED, None
    return 0, None
