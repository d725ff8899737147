"""Runs some of a dispatch's workgroups under the tracer, and reads the log."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpulab import dtypes
from gpulab.errors import LimitError
from gpulab.kernels import reflection
from gpulab.kernels.tracing.instrumenting import PREFIX, Tracer, with_tracer
from gpulab.kernels.tracing.subjects import Subject
from gpulab.ops.creation import tensor
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler.lowering import Slot
from gpulab.runtime.compiler.shaders import Shader
from gpulab.runtime.spirv.module import Mark, Module
from gpulab.runtime.spirv.specialization import specialise
from gpulab.runtime.vulkan.pipelines import compile_glsl
from gpulab.tensors.launch import dispatch
from gpulab.tensors.mapping import copy
from gpulab.tensors.tensor import Tensor, allocate

MOST_ACCESSES = 1 << 20
MOST_THREADS = 1 << 16
_MOST_GROUPS = 1 << 15  # along one axis of any device's grid


class Log(NamedTuple):
    """Threads are numbered through all the traced workgroups. Each one's accesses are together, and in order."""

    workgroups: list[int]
    thread: np.ndarray
    site: np.ndarray
    caller: np.ndarray
    byte: np.ndarray
    path: np.ndarray
    step: np.ndarray
    is_cut: np.ndarray  # for each thread, whether it made more accesses than are here
    barriers: int


class Recorder:
    def __init__(self, subject: Subject) -> None:
        self.subject, self.groups = subject, math.prod(subject.grid)
        self.module = module = Module(compile_glsl(with_tracer(subject.glsl), lines=True))
        specialise(module, dict(subject.specialisation))
        self.interface = interface = reflection.reflect(module)
        reflection.check_limits(module, interface, runtime.current().info)
        self.threads = math.prod(interface.workgroup)
        own = zip(interface.bindings, subject.buffers, strict=False)
        names = {variable: bound.name for binding, bound in own for variable in binding.variables}
        self.tracer = Tracer(module, names, subject.declared.operands if subject.declared else ())
        # Through such memory a workgroup may wait for an earlier one, which therefore has to run.
        self.waits = any(Mark.COHERENT in module.marks[module.pointee(each), 0] for each in names)
        slots = tuple(Slot(f"{n}", each.role, "float", (), frozenset()) for n, each in enumerate(interface.bindings))
        words = tuple((f"word {i}", "uint") for i in range(len(subject.push)))
        parts = PREFIX + subject.name, subject.glsl, slots, words
        self._shader = Shader(*parts, checked=True, subgroup_size=subject.subgroup_size, spirv=module.assemble())

    def record(self, chosen: Sequence[int] | None) -> Log:
        """By default of all workgroups if they fit in the log, or else of the first, a middle one and the last."""
        groups, most = self.groups, min(_MOST_GROUPS, MOST_THREADS // self.threads)
        sample = range(min(groups, 3)) if self.waits else sorted({0, groups // 2, groups - 1})
        wanted = sorted(set(sample if chosen is None else chosen))
        if (wanted[-1] + 1 if self.waits else len(wanted)) > most:
            which = "only the first" if self.waits else "at most"
            raise LimitError(f"{self.subject.name}: {which} {most:,} of its workgroups can be traced at once")
        counts = self._run(wanted)[0][:, 2]
        heaviest = counts.reshape(len(wanted), -1).sum(1).max()
        if chosen is None and len(wanted) < groups <= most and heaviest * groups <= MOST_ACCESSES:
            wanted = list(range(groups))
            counts = self._run(wanted)[0][:, 2]
        if chosen is None and counts.sum() > MOST_ACCESSES and len(wanted) <= len(sample):
            wanted, counts = wanted[:1], counts[: self.threads]
        room = counts if counts.sum() <= MOST_ACCESSES else np.minimum(counts, MOST_ACCESSES // counts.size)
        threads, log = self._run(wanted, room)
        start, _, made, barriers = threads.T
        thread = np.repeat(np.arange(room.size), room)
        is_written = np.arange(thread.size) - start[thread] < made[thread]  # atomics may make two runs differ
        word, byte, path, step = log.numpy().view(np.uint32)[: thread.size][is_written].astype(np.int64).T
        parts = thread[is_written], word & 0xFFFF, word >> 16, byte, path, step
        return Log(wanted, *parts, made > room, int(barriers.max()))

    def _run(self, wanted: list[int], room: np.ndarray | None = None) -> tuple[np.ndarray, Tensor]:
        """Each wanted thread's row, and the log. With no `room` for their accesses, they only count them."""
        subject = self.subject
        started = list(range(wanted[-1] + 1)) if self.waits else wanted
        rows = wanted if self.waits else slice(None)
        table = np.zeros((len(started), self.threads, 4), np.uint32)
        if room is not None:
            table[rows, :, :2] = np.stack([np.cumsum(room) - room, room], -1).reshape(-1, self.threads, 2)
        plan = np.array([*subject.grid, self.threads, *started], np.uint32)
        log = allocate((max(1, int(table[..., 1].sum())), 4), dtypes.int32)
        threads = tensor(table.view(np.int32), dtypes.int32)
        own = zip(self._shader.slots, subject.buffers, strict=False)
        buffers = [bound.memory if slot.access == "input" else copy(bound.memory) for slot, bound in own]
        buffers += [tensor(plan.view(np.int32), dtypes.int32), threads, log]
        arguments = {slot.name: x for slot, x in zip(self._shader.slots, buffers, strict=True)}
        words = {word: bits for (word, _), bits in zip(self._shader.constants, subject.push, strict=True)}
        dispatch(self._shader, subject.name, (len(started), 1, 1), 0, arguments | words)
        return threads.numpy().view(np.uint32)[rows].reshape(-1, 4).astype(np.int64), log
