"""The pipe from `gpulab run` to a run's process. It carries the job, and then a byte for each interrupt.

Windows has no signals between processes, and a pipe also tells the run when whoever started it is gone.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import sys
import threading
from typing import IO

from gpulab.runs.job import Job

_LENGTH_BYTES = 8
_CHUNK_BYTES = 1 << 16


def send_job(pipe: IO[bytes], job: Job) -> None:
    content = pickle.dumps(job)
    send(pipe, len(content).to_bytes(_LENGTH_BYTES) + content)


def send_interrupt(pipe: IO[bytes]) -> None:
    send(pipe, b"!")


def send(pipe: IO[bytes], content: bytes) -> None:
    # If the process has died, its exit status says why.
    with contextlib.suppress(OSError), open(pipe.fileno(), "wb", closefd=False) as buffered:
        buffered.write(content)


def receive_job() -> Job:
    """Takes the pipe away from standard input. From now on its bytes, and its end, act as Ctrl-C does."""
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with open(pipe, "rb", buffering=0, closefd=False) as raw:  # a buffer would swallow an early interrupt
        job = pickle.loads(_read(raw, int.from_bytes(_read(raw, _LENGTH_BYTES))))
    threading.Thread(target=_listen, args=[pipe], name="lifeline", daemon=True).start()
    return job


def _read(pipe: IO[bytes], count: int) -> bytearray:
    content = bytearray()
    while chunk := pipe.read(min(count - len(content), _CHUNK_BYTES)):
        content += chunk
    return content


def _listen(pipe: int) -> None:
    while os.read(pipe, 1):
        _press_ctrl_c()
    _press_ctrl_c()


def _press_ctrl_c() -> None:
    """Unlike `_thread.interrupt_main`, this also wakes a main thread that sleeps."""
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGINT)
    else:
        os.kill(os.getpid(), signal.SIGINT)
