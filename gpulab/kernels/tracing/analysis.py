"""Sorts a log into requests, and those into source lines."""

from __future__ import annotations

import math
import re
from collections import defaultdict

import numpy as np

from gpulab.arithmetic import ceil_div
from gpulab.kernels.rewriting import Site
from gpulab.kernels.tracing import costs
from gpulab.kernels.tracing.costs import Costs, MemoryModel
from gpulab.kernels.tracing.recording import Log, Recorder
from gpulab.kernels.tracing.report import Accesses, Array, Line, Request, Trace
from gpulab.kernels.tracing.subjects import Subject
from gpulab.runtime.compiler.scanning import locate, without_comments
from gpulab.runtime.spirv.module import Op

_SUBGROUP_WORDS = re.compile(r"\b(gl_SubgroupID|gl_SubgroupInvocationID|gl_SubgroupSize|SUBGROUP_SIZE)\b")


def analyse(recorder: Recorder, log: Log, model: MemoryModel) -> Trace:
    subject, tracer, size = recorder.subject, recorder.tracer, recorder.threads
    arrays = _arrays(recorder)
    in_accessor = np.array([reach.in_accessor for reach in tracer.reaches])
    instruction = log.site << 16 | log.caller * in_accessor[log.site]
    subgroup = log.thread // size * ceil_div(size, model.subgroup_size) + log.thread % size // model.subgroup_size
    _, instance = np.unique(instruction << 32 | log.path, return_inverse=True)
    _, request = np.unique(instance << 32 | subgroup, return_inverse=True)
    kept = _whole_requests(log, request, subgroup)

    by_line: dict[Site, list[np.ndarray]] = defaultdict(list)  # the accesses of each of its instructions
    order = kept[np.argsort(instruction[kept], kind="stable")]
    for own in np.split(order, np.flatnonzero(np.diff(instruction[order])) + 1) if order.size else ():
        site, caller = tracer.sites[log.site[own[0]]], instruction[own[0]] & 0xFFFF
        file, line = tracer.callers[caller] if caller else site[:2]
        if "." not in file and subject.declared and (operand := subject.declared.operands.get(site.array)):
            file, line = locate(subject.declared.text, operand.position)
        by_line[site._replace(file=file, line=line)].append(own)

    lines: list[Line] = []
    line_of, element, count = np.zeros((3, log.site.size), np.int64)
    for site in sorted(by_line, key=lambda site: (site.file != subject.listing.mark, *site[:2], site.kind, site.array)):
        array, parts = arrays[site.array, site.is_shared], []
        for own in by_line[site]:
            width = tracer.reaches[log.site[own[0]]].width
            line_of[own], element[own] = len(lines), log.byte[own] // array.itemsize
            count[own] = max(1, width // array.itemsize)
            parts.append(_judge(model, site, request[own], log.thread[own] % size, log.byte[own], width))
        lines.append(_line(subject, site, sum(int(count[own].sum()) for own in by_line[site]), parts))

    columns = np.array(log.workgroups)[log.thread // size], log.thread % size, log.step, line_of, element, count
    accesses = Accesses(*(column[kept] for column in columns))
    layout = subject.grid, recorder.interface.workgroup, log.workgroups, log.barriers
    notes = _left_out(recorder, log), _strays(arrays, lines, accesses) + _remarks(subject, model)
    return Trace(subject.name, subject.label, model, *layout, list(arrays.values()), lines, accesses, *notes)


def _whole_requests(log: Log, request: np.ndarray, subgroup: np.ndarray) -> np.ndarray:
    """The accesses to keep. Where threads' logs were cut, those end with the last request that has them all."""
    is_cut, positions = log.is_cut[log.thread], np.arange(request.size)
    if not is_cut.any():
        return positions
    firsts = is_cut & (np.diff(log.thread, prepend=-1) > 0)
    is_whole = np.bincount(request, is_cut)[request] == np.bincount(subgroup, firsts)[subgroup]
    last = np.full(log.is_cut.size, -1)
    np.maximum.at(last, log.thread[is_whole], positions[is_whole])
    is_partial = np.bincount(request, is_cut & (positions > last[log.thread])) > 0
    return positions[~is_partial[request]]


def _judge(
    model: MemoryModel, site: Site, request: np.ndarray, thread: np.ndarray, byte: np.ndarray, width: int
) -> tuple[Costs, Request]:
    """The costs of one instruction's requests, and the fullest of those that waste most."""
    _, request, lanes = np.unique(request, return_inverse=True, return_counts=True)
    if site.is_shared:
        found = costs.bank_costs(model, request, thread % model.subgroup_size, byte, width, site.kind == "atomic")
    else:
        found = costs.buffer_costs(model, request, byte, width)
    first_bytes = np.empty_like(lanes)
    first_bytes[request[::-1]] = byte[::-1]
    worst = request == np.lexsort((first_bytes, -lanes, found.ideal - found.needed))[0]
    return found, Request(thread[worst], byte[worst], width)


def _line(subject: Subject, site: Site, accesses: int, parts: list[tuple[Costs, Request]]) -> Line:
    needed, ideal, ways = map(np.concatenate, zip(*(found for found, _ in parts), strict=True))
    _, example = max(parts, key=lambda part: (part[0].needed - part[0].ideal).max())
    listing, place = subject.listing, site[:2]
    text = listing.excerpt(*place).partition("| ")[2].strip()
    totals = accesses, needed.size, int(needed.sum()), int(ideal.sum()), int(ways.max())
    return Line(listing.place(*place), *place, text, site.array, site.kind, site.is_shared, *totals, example)


def _arrays(recorder: Recorder) -> dict[tuple[str, bool], Array]:
    module, tracer = recorder.module, recorder.tracer
    found = [Array(name, False, x.numel(), x.dtype.itemsize, columns) for name, x, columns in recorder.subject.buffers]
    for site, reach in zip(tracer.sites, tracer.reaches, strict=True):
        if site.is_shared:
            whole = module.pointee(reach.variable)
            itemsize, rows, row = min(map(module.size, module.scalars(whole))), 1, whole
            while module.defined[row][0] == Op.ARRAY and module.defined[module.defined[row][2]][0] == Op.ARRAY:
                rows, row = rows * (module.length(row) or 1), module.defined[row][2]
            elements = module.padded(whole)[0] // itemsize
            found.append(Array(site.array, True, elements, itemsize, elements // rows if rows > 1 else 0))
    return {(array.name, array.is_shared): array for array in found}


def _left_out(recorder: Recorder, log: Log) -> list[str]:
    notes, groups = [], math.prod(recorder.subject.grid)
    if len(log.workgroups) < groups:
        which = ", ".join(map(str, log.workgroups[:8])) + ", ..." * (len(log.workgroups) > 8)
        notes.append(f"Of the {groups:,} workgroups, only these were traced: {which}. Choose others with workgroups=.")
    if log.is_cut.any():
        most = np.bincount(log.thread).max(initial=0)
        notes.append(f"The log was full: a thread's accesses after its first {most:,} are left out.")
    if unseen := recorder.tracer.unseen:
        names = ", ".join(sorted(unseen))
        notes.append(f"Cooperative-matrix accesses to {names} are left out: the driver chooses their threads.")
    return notes


def _strays(arrays: dict[tuple[str, bool], Array], lines: list[Line], accesses: Accesses) -> list[str]:
    """A kernel that leaves its arrays is wrong, whatever its costs are."""
    lengths = np.array([arrays[line.array, line.is_shared].elements for line in lines], np.int64)
    strays = accesses.line[(accesses.element < 0) | (accesses.element >= lengths[accesses.line])]
    if not strays.size:
        return []
    line = lines[strays[0]]
    return [f"Some accesses lie outside {line.array}, as on {line.place}; `check` finds them all."]


def _remarks(subject: Subject, model: MemoryModel) -> list[str]:
    notes = []
    own = without_comments(subject.declared.text) if subject.declared else ""
    if subject.subgroup_size not in (0, model.subgroup_size) and _SUBGROUP_WORDS.search(own):
        notes.append(f"The shader shares out its work for this device's subgroups of {subject.subgroup_size}.")
    if subject.others:
        notes.append(f"The function also ran {', '.join(subject.others)}; choose one with op=.")
    return notes
