"""Timed dispatches as plain data: one at a time, and gathered over their repeats."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

from gpulab.inspect.profiler.buffer_names import is_general, role
from gpulab.inspect.text import (
    ABSENT,
    code_at,
    counted,
    format_count,
    format_time,
    place_label,
    shorten,
    shorten_path,
    text_table,
)
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler.accessors import Binding
from gpulab.runtime.compiler.plan import Step
from gpulab.runtime.origin import Origin
from gpulab.runtime.vulkan.executables import DriverReport
from gpulab.runtime.vulkan.pipelines import Wanted
from gpulab.runtime.vulkan.queue import Execution

_PLAIN_NAMES = {"pick_rows": "next batch", "log_step": "record loss"}


class BufferUse(NamedTuple):
    """A dispatch's use of a buffer. Equal `buffer` numbers within one run are the same memory."""

    name: str  # such as "weight of body.0"
    access: str  # read, write or read and write
    dtype: str
    shape: tuple[int, ...]  # as the shader indexes it, or of the distinct values that are broadcast
    contiguous: bool
    bytes: int
    buffer: int
    glsl_name: str


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class TimedDispatch:
    """What a dispatch was, where it came from and how long it took. `gpu_us` is None without timestamps."""

    step: Step
    execution: Execution  # the submission that it was part of
    gpu_us: float | None
    file_lines: Sequence[str] | None = field(default=None, kw_only=True)  # of the user's file when it ran, if kept

    @property
    def origin(self) -> Origin:
        return self.execution.origins[self.step.sources[0]]

    @property
    def name(self) -> str:
        return self.step.name

    @property
    def label(self) -> str:
        """Its name in tables and charts: work that no op of the user's stands for is called by what it is for."""
        return f"{self.name} chain" if self.is_chain else _PLAIN_NAMES.get(self.name, self.name)

    @property
    def fused(self) -> tuple[str, ...]:
        """The other ops that run inside this dispatch."""
        return self.step.fused

    @property
    def fused_text(self) -> str:
        return ", ".join(f"{name} ×{n}" if n > 1 else name for name, n in Counter(self.fused).items())

    @property
    def layer(self) -> str:
        return self.origin.layer

    @property
    def phase(self) -> str:
        """forward, backward, optimizer or transfer."""
        return "transfer" if self.name in ("upload", "download") and not self.fused else self.origin.phase

    @property
    def line(self) -> str:
        """The user's line, as `file:number`. Backward work has the line of its forward op."""
        return place_label(self.origin.file, self.origin.line)

    @property
    def code(self) -> str:
        """The text of the user's line."""
        return code_at(self.origin.file, self.origin.line, self.file_lines)

    @property
    def shader(self) -> str:
        return self.step.shader

    @property
    def source(self) -> str:
        """The complete GLSL that ran, with the fused ops in it."""
        return self.step.assembly.source

    def driver_report(self) -> DriverReport:
        """Its registers, spills, shared memory and assembly, as far as the driver tells. It is compiled for this."""
        return driver_reports([self])[0]

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.step.assembly.grid

    @property
    def grid_text(self) -> str:
        x, y, z = self.grid
        return "×".join(map(str, (x, y, z) if z > 1 else (x, y) if y > 1 else (x,)))

    @property
    def level(self) -> int:
        """Dispatches of one run on the same level have no barrier between them."""
        return self.step.level

    @property
    def flops(self) -> int:
        return self.step.flops

    @property
    def bytes(self) -> int:
        """The least that it must move: each operand once."""
        return self.step.bytes

    @property
    def flops_per_second(self) -> float | None:
        return 1e6 * self.flops / self.gpu_us if self.gpu_us else None

    @property
    def bytes_per_second(self) -> float | None:
        return 1e6 * self.bytes / self.gpu_us if self.gpu_us else None

    @property
    def is_chain(self) -> bool:
        return self.step.is_chain

    @property
    def stages(self) -> list[TimedDispatch]:
        """Of a chain, in order. Each has its own ops, origin and buffers, but no time."""
        return [TimedDispatch(step, self.execution, None) for step in self.step.stages]

    @property
    def buffers(self) -> list[BufferUse]:
        uses = [use for stage in self.stages for use in stage.buffers]
        if uses:
            return uses
        for binding in self.step.assembly.bindings:
            view = binding.view
            access = " and ".join(["read"] * binding.reads + ["write"] * binding.writes)
            distinct = view._replace(dims=tuple(dim for dim in view.dims if dim[1]))
            sizes = binding.sizes if distinct == view else tuple(size for size, _ in distinct.dims)
            nbytes = min(view.span[1] - view.span[0], view.count * view.dtype.itemsize)
            facts = access, view.dtype.name, sizes or (distinct.count,), distinct.is_contiguous, nbytes, view.buffer
            uses.append(BufferUse(self._name_of(binding), *facts, binding.name))
        return uses

    def _name_of(self, binding: Binding) -> str:
        """By its part in this op; or, where that does not show, as the dispatch that made it calls it."""
        piece = f"{self.label} in {self.layer}" if self.layer else self.label
        if part := role(self.step, binding):
            owner = piece if is_general(self.step) else self.layer or self.label
            return part if self.name in _PLAIN_NAMES else f"{part} of {owner}"
        if writer := self.writer_of(binding.view.buffer):
            made = (b for b in writer.step.assembly.bindings if b.writes and b.view.buffer == binding.view.buffer)
            return writer._name_of(next(made))
        return f"operand of {piece}"

    def writer_of(self, buffer: int) -> TimedDispatch | None:
        """The dispatch or stage that last wrote one of its `buffers`, if that was in the same submission."""
        earlier = [each for step in self.execution.steps if step.level < self.level for each in step.stages or [step]]
        for step in reversed(earlier):
            if any(b.writes and b.view.buffer == buffer for b in step.assembly.bindings):
                return TimedDispatch(step, self.execution, None)
        return None

    def __repr__(self) -> str:
        where = " ".join(filter(None, (self.phase, self.layer, self.line)))
        return f"<{' + '.join([self.name, *self.fused])}: {format_time(self.gpu_us)}, {where}>"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class DispatchRecord(TimedDispatch):
    """One execution of a dispatch, in the profile's submission number `run`.

    `start_us` counts from the start of the profile. A run that was left to overlap, to learn its true time, has no
    stamps inside: `stamped` is False, and `gpu_us` is the share of that time that the dispatch had when last stamped.
    """

    start_us: float | None
    run: int
    stamped: bool


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class DispatchRow(TimedDispatch):
    """All the executions of the same work from the same place. `gpu_us` is the median of one."""

    calls: int

    @property
    def total_us(self) -> float:
        return self.calls * (self.gpu_us or 0.0)


@dataclass(frozen=True)
class StepTime:
    """Work that is submitted together, such as a training step.

    `serial_us` is the sum of its dispatches, timed one after another; `true_us` is what it takes when they overlap.
    """

    runs: int
    dispatches: int
    levels: int
    serial_us: float | None
    true_us: float | None

    @property
    def size(self) -> str:
        return f"{self.runs:,} × {counted(self.dispatches, 'dispatch')} on {counted(self.levels, 'level')}"

    def __str__(self) -> str:
        times = [f"true time {format_time(self.true_us)}"] if self.true_us else []
        times += [f"sum of dispatches {format_time(self.serial_us)}"] if self.serial_us else []
        return ", ".join([self.size, *times])


def driver_reports(dispatches: Sequence[TimedDispatch]) -> list[DriverReport]:
    """Of dispatches that ran on one device. They are compiled side by side."""
    steps, device = [each.step for each in dispatches], runtime.current_if_open()
    if device is None or any(step.device != device.info for step in steps):
        return [DriverReport(step.device.name, silence="it is no longer in use") for step in steps]
    with device.stream.lock:
        return device.stream.pipelines.reports([Wanted(step.made_from, step.assembly) for step in steps])


def work_key(step: Step, origin: Origin) -> tuple[object, ...]:
    """Equal for the dispatches that belong in one row."""
    return step.name, step.shader, step.fused, step.assembly.grid, step.flops, step.bytes, origin


def typical_times(runs: Sequence[Sequence[float]]) -> list[float]:
    """Each dispatch's median over some stamped runs of the same work: the lower of two, as a first run is slow."""
    return [sorted(each)[(len(runs) - 1) // 2] for each in zip(*runs, strict=True)]


def slowest_first(rows: Iterable[DispatchRow]) -> list[DispatchRow]:
    return sorted(rows, key=lambda row: -row.total_us)


COLUMNS = ("dispatch", "layer", "phase", "line", "grid", "calls", "GPU time", "share", "FLOP/s", "GB/s", "fused")
NUMERIC_COLUMNS = COLUMNS[4:10]


def row_cells(row: DispatchRow, total_us: float) -> list[str]:
    """A row's text under COLUMNS."""
    share = f"{row.total_us / total_us:.1%}" if total_us else ABSENT
    rate = (row.bytes_per_second or 0) / 1e9
    gigabytes = ABSENT if not rate else "<0.01" if rate < 0.01 else f"{rate:,.{(rate < 100) + (rate < 10)}f}"
    return [
        *(row.label, row.layer, row.phase, row.line, row.grid_text, f"{row.calls:,}", format_time(row.gpu_us), share),
        *(format_count(row.flops_per_second), gigabytes, row.fused_text),
    ]


def rows_table(rows: Sequence[DispatchRow], limit: int | None, without: Collection[str] = ()) -> str:
    """The slowest rows as text, `without` some of the columns."""
    total = sum(row.total_us for row in rows)
    ordered = slowest_first(rows)
    shown = ordered[:limit]
    kept = [name not in without for name in COLUMNS]
    cuts = [shorten_path if name == "layer" else shorten for name in COLUMNS]
    cells = (
        compress([cut(cell, 40) for cut, cell in zip(cuts, row_cells(row, total), strict=True)], kept) for row in shown
    )
    text = text_table(list(compress(COLUMNS, kept)), map(list, cells), NUMERIC_COLUMNS)
    if rest := ordered[len(shown) :]:
        text += f"\n… and {len(rest)} more"
        text += f", {sum(row.total_us for row in rest) / total:.1%} of the time" if total else ""
    return text
