"""Marks answers in a process of its own, which sees the teacher's lessons and no Python of any student.

A shader that never ends cannot be interrupted, and one that crashes the driver takes its process along. So that
process is killed or found dead, and the next answer gets a new one. Each message is a line of JSON.
"""

from __future__ import annotations

import io
import json
import os
import queue
import subprocess
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import astuple
from typing import IO, Any, NamedTuple

from gpulab.course.answers import Answer
from gpulab.course.exercise import Exercise
from gpulab.course.lesson import Lesson, exercises_of, open_lessons
from gpulab.course.marking import stages
from gpulab.errors import DeviceError, LimitError, ShaderError
from gpulab.kernels import Kernel
from gpulab.kernels.listing import Listing
from gpulab.runs import lifeline
from gpulab.runs.launching import describe_exit, start_python
from gpulab.runtime import device as runtime

_WORKER = "from gpulab.course.examiner import serve; serve()"


class Mark(NamedTuple):
    points: int
    reason: str = ""  # why not more


class Examiner:
    """Gives each answer `seconds`. Equal answers are marked once."""

    def __init__(self, lessons: list[Lesson], seconds: float, device: str | int | None = None) -> None:
        self._paths, self.seconds = [str(lesson.path) for lesson in lessons], seconds
        self._environment = os.environ | ({} if device is None else {"GPULAB_DEVICE": str(device)})
        self._process: subprocess.Popen[bytes] | None = None
        self._known: dict[Answer, Mark] = {}

    def mark(self, answer: Answer) -> Mark:
        if answer not in self._known:
            self._known[answer] = self._ask(answer)
        return self._known[answer]

    def _ask(self, answer: Answer) -> Mark:
        process = self._process or self.start()
        self._send(astuple(answer))
        points, deadline = 0, time.monotonic() + self.seconds
        try:
            while reply := self._replies.get(timeout=max(0, deadline - time.monotonic())):
                points = reply.get("points", points)
                if "reason" in reply:
                    return Mark(points, reply["reason"])
                if "error" in reply:
                    break
            reason = reply["error"] if reply else f"crashed: {describe_exit(process.wait())[1]}"
        except queue.Empty:
            reason = f"did not end in {self.seconds:g} s"
        self.close()  # after an error too, since the device may be lost
        return Mark(points, reason)

    def start(self) -> subprocess.Popen[bytes]:
        """Returns once the device is open. A failure here is no student's, so it raises."""
        self._process = process = start_python(
            _WORKER, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=self._environment
        )
        self._replies: queue.Queue[Any] = queue.Queue()
        self._reader = _listen(process.stdout, self._replies, lambda: self._replies.put(None))
        self._send(self._paths)
        reply = self._replies.get()
        if not reply or "error" in reply:
            raise DeviceError(f"cannot mark: {reply['error'] if reply else describe_exit(process.wait())[1]}")
        return process

    def _send(self, message: object) -> None:
        assert self._process is not None and self._process.stdin is not None
        lifeline.send(self._process.stdin, _line(message))

    def close(self) -> None:
        if self._process is not None:
            with self._process as process:
                process.kill()
                self._reader.join()
            self._process = None


def _line(message: object) -> bytes:
    return json.dumps(message).encode() + b"\n"


def _listen(pipe: Any, messages: queue.Queue[Any], at_end: Callable[[], object]) -> threading.Thread:
    """A thread, because Windows cannot wait on a pipe for a limited time."""

    def read(lines: Iterable[bytes]) -> None:
        try:
            for line in lines:
                if line.endswith(b"\n"):
                    messages.put(json.loads(line))
        finally:
            at_end()

    thread = threading.Thread(target=read, args=[io.BufferedReader(pipe)], daemon=True)
    thread.start()
    return thread


def serve() -> None:
    """The other end. It stops when the grader is gone, even in the middle of a shader."""
    requests: queue.Queue[Any] = queue.Queue()
    _listen(io.FileIO(os.dup(0)), requests, lambda: os._exit(0))
    with open(os.dup(1), "wb") as replies:
        nothing = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1):  # what a lesson or a driver prints is no reply
            os.dup2(nothing, stream)
        try:
            exercises = exercises_of(open_lessons(requests.get()))
            _reply(replies, device=runtime.current().info.name)
            while True:
                name, source, constants = requests.get()
                _mark(exercises[name], source, dict(constants), replies)
        except Exception as error:
            _reply(replies, error=f"{type(error).__name__}: {error}")


def _mark(exercise: Exercise, source: str, constants: dict[str, Any], replies: IO[bytes]) -> None:
    try:
        kernel = Kernel(Listing(source, "the cell", first_line=2), exercise.name).specialise(**constants)
    except (ShaderError, LimitError) as error:
        _reply(replies, reason=f"does not compile: {str(error).removeprefix(f'{exercise.name}: ')}")
        return
    for result in stages(exercise, kernel):
        _reply(replies, points=result.marks)
    _reply(replies, reason=f"{result.hint.kind}: {result.hint.message}" if result.hint else "")


def _reply(pipe: IO[bytes], **message: object) -> None:
    pipe.write(_line(message))
    pipe.flush()
