"""What a trace found, as plain data and in words."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpulab.inspect.text import counted, shorten, text_table
from gpulab.kernels.rewriting import VERBS
from gpulab.kernels.tracing.costs import MemoryModel
from gpulab.runtime.compiler.sizes import Grid

_TOTALS = {"loads": "read", "stores": "write", "atomics": "atomic"}


class Array(NamedTuple):
    """A buffer or a shared array, as it lies in memory. Its elements are scalars."""

    name: str
    is_shared: bool
    elements: int
    itemsize: int
    columns: int  # elements from one row to the next, or 0 if it has no rows


class Accesses(NamedTuple):
    """Columns with an entry for each access. A thread's are together, in the order that it made them."""

    workgroup: np.ndarray
    thread: np.ndarray  # its gl_LocalInvocationIndex
    step: np.ndarray  # how many barriers the thread had passed
    line: np.ndarray  # an index into the trace's `lines`
    element: np.ndarray  # the first that it touches
    width: np.ndarray  # in elements: 4 for a vec4 of floats

    def touched(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Every element of the chosen accesses, and the thread of each."""
        count = self.width[chosen]
        within = np.arange(count.sum()) - np.repeat(np.cumsum(count) - count, count)
        return np.repeat(self.element[chosen], count) + within, np.repeat(self.thread[chosen], count)


class Request(NamedTuple):
    """What the threads of a subgroup ask for with one instruction."""

    threads: np.ndarray
    bytes: np.ndarray  # where each one's access starts
    width: int

    @property
    def stride(self) -> int | None:
        """The bytes from one thread's access to the next one's, if they are the same for most."""
        gaps, counts = np.unique(np.diff(self.bytes), return_counts=True)
        return int(gaps[counts.argmax()]) if gaps.size and 2 * counts.max() > counts.sum() else None


@dataclass(frozen=True)
class Line:
    """One kind of access to one array, on one line. For shared memory, a transaction is a pass through the banks."""

    place: str
    file: str
    line: int
    text: str
    array: str
    kind: str  # read, write or atomic
    is_shared: bool
    accesses: int  # in elements
    requests: int
    transactions: int
    ideal: int  # the fewest transactions that could move the same bytes
    ways: int  # of its worst bank conflict
    example: Request = field(repr=False, compare=False)  # the one that wastes most

    @property
    def waste(self) -> int:
        return self.transactions - self.ideal

    @property
    def conflicts(self) -> int:
        return self.waste if self.is_shared else 0

    @property
    def finding(self) -> str:
        """In a word or two."""
        if self.is_shared:
            return f"{self.ways}-way conflict" if self.waste else "no conflict"
        if self.waste:
            return "misaligned" if (np.diff(self.example.bytes) == self.example.width).all() else "uncoalesced"
        return "broadcast" if self.example.stride == np.ptp(self.example.bytes) == 0 else "coalesced"

    @property
    def each(self) -> tuple[str, str]:
        """The transactions of a request, on average: those that it needs, and the fewest."""
        return f"{self.transactions / self.requests:.3g}", f"{self.ideal / self.requests:.3g}"

    @property
    def verdict(self) -> str:
        start = f"{re.sub('^line ', 'Line ', self.place)} {VERBS[self.kind]} {self.array}"
        (needed, ideal), stride = self.each, self.example.stride
        if not self.waste:
            return f"{start} {'with no bank conflict' if self.is_shared else 'in the fewest transactions possible'}."
        cause = f"neighbouring threads are {abs(stride):,} bytes apart" if stride else "its threads are scattered"
        if stride == self.example.width:
            cause = "a subgroup touches several separate runs of elements"
        if not self.is_shared:
            cure = "let consecutive threads touch consecutive elements"
            if self.finding == "misaligned":
                cause, cure = "its run of elements starts inside a transaction", "align where the run starts"
            return f"{start} in {needed} transactions a subgroup where {ideal} would do, as {cause}: {cure}."
        cure = "pad the rows or change the index, so that they fall in different banks"
        if self.kind == "atomic" and np.unique(self.example.bytes).size < self.example.bytes.size:
            cause, cure = "threads update the same element", "add their shares up first"
        conflict = f"with {self.ways}-way bank conflicts, in {needed} passes a subgroup where {ideal} would do"
        return f"{start} {conflict}, as {cause}: {cure}."


@dataclass(frozen=True, repr=False, eq=False)
class Trace:
    """What `trace` found. Every count is of the traced `workgroups`; `left_out` says what that leaves out."""

    name: str
    label: str
    model: MemoryModel
    grid: Grid
    workgroup_size: Grid
    workgroups: list[int]  # numbered along x first
    barriers: int  # the most that a thread passed
    arrays: list[Array]
    lines: list[Line]
    accesses: Accesses
    left_out: list[str]
    remarks: list[str]

    @property
    def complete(self) -> bool:
        """Whether every access of the whole grid is here."""
        return not self.left_out

    @property
    def loads(self) -> dict[str, int]:
        """The elements that were read from each buffer. A vec4 counts as four."""
        return self._totals("read", is_shared=False)

    @property
    def stores(self) -> dict[str, int]:
        return self._totals("write", is_shared=False)

    @property
    def atomics(self) -> dict[str, int]:
        return self._totals("atomic", is_shared=False)

    @property
    def shared_loads(self) -> dict[str, int]:
        return self._totals("read", is_shared=True)

    @property
    def shared_stores(self) -> dict[str, int]:
        return self._totals("write", is_shared=True)

    @property
    def shared_atomics(self) -> dict[str, int]:
        return self._totals("atomic", is_shared=True)

    def _totals(self, kind: str, is_shared: bool) -> dict[str, int]:
        totals = {array.name: 0 for array in self.arrays if array.is_shared == is_shared}
        for line in self.lines:
            if (line.kind, line.is_shared) == (kind, is_shared):
                totals[line.array] += line.accesses
        return totals

    @property
    def most_by_a_thread(self) -> dict[str, int]:
        """Under the names of the six totals above, over all arrays."""
        made, found = self.accesses, {}
        thread = np.searchsorted(self.workgroups, made.workgroup) * math.prod(self.workgroup_size) + made.thread
        for prefix, is_shared in (("", False), ("shared_", True)):
            for name, kind in _TOTALS.items():
                own = np.array([(line.kind, line.is_shared) == (kind, is_shared) for line in self.lines], bool)
                found[prefix + name] = int(np.bincount(thread, made.width * own[made.line]).max(initial=0))
        return found

    def rereads(self, array: str) -> float:
        """How often an element of a buffer is read, on average, if it is read at all."""
        own = np.array([(line.array, line.kind, line.is_shared) == (array, "read", False) for line in self.lines], bool)
        touched, _ = self.accesses.touched(own[self.accesses.line])
        return touched.size / max(1, np.unique(touched).size)

    @property
    def transactions(self) -> int:
        """With buffers, over all lines."""
        return sum(line.transactions for line in self.lines if not line.is_shared)

    @property
    def conflicts(self) -> int:
        """The passes through the banks beyond the fewest, over all lines."""
        return sum(line.conflicts for line in self.lines)

    @property
    def worst(self) -> Line | None:
        """The line that wastes most, if any wastes anything."""
        return max((line for line in self.lines if line.waste), key=lambda line: line.waste, default=None)

    @property
    def verdict(self) -> str:
        if self.worst:
            return self.worst.verdict
        if not self.lines:
            return "No access to a buffer or to shared memory was seen."
        banks = ", and none has a bank conflict" * any(line.is_shared for line in self.lines)
        return f"Every access takes the fewest transactions possible{banks}."

    @property
    def scope(self) -> str:
        size = " x ".join(str(n) for axis, n in enumerate(self.workgroup_size) if n > 1 or not axis)
        return f"{counted(len(self.workgroups), 'workgroup')} of {size} threads, judged for {self.model}."

    def __repr__(self) -> str:
        header = "place", "code", "access", "requests", "transactions each", "fewest", "finding"
        rows = [
            (x.place, shorten(x.text, 48), f"{VERBS[x.kind]} {x.array}", f"{x.requests:,}", *x.each, x.finding)
            for x in self.lines
        ]
        title = f"{self.name}{f' ({self.label})' * bool(self.label)}: {self.verdict}"
        return "\n".join([title, text_table(header, rows, header[3:6]), self.scope, *self.left_out, *self.remarks])
