"""A profile in Chrome's trace event format, for Perfetto."""

from __future__ import annotations

import functools
import json
import os
from pathlib import Path
from typing import Any

from gpulab.inspect.profiler.timeline import Timeline
from gpulab.inspect.text import device_label, place_label

VERSION = 1
_PROCESS, _HOST, _GPU = 1, 1, 2


def chrome_trace(profile: Timeline) -> dict[str, Any]:
    """A slice on the GPU's track for each dispatch, and a mark on the host's for each submission."""
    label = functools.cache(place_label)
    events = [
        _event("M", "process_name", _HOST, args={"name": device_label(profile.device)}),
        _event("M", "thread_name", _HOST, args={"name": "host"}),
        _event("M", "thread_name", _GPU, args={"name": "GPU"}),
    ]
    sent = [round(1e6 * (execution.submitted_at - profile.started_at), 3) for execution in profile.executions]
    for run, execution in enumerate(profile.executions):
        details: dict[str, Any] = {"run": run, "dispatches": len(execution.steps), "gpu_us": execution.gpu_us}
        events.append(_event("i", "submit", _HOST, ts=sent[run], s="t", args=details))
    free_from = 0.0
    for record in profile.dispatches:
        details = {
            name: getattr(record, name)
            for name in ("layer", "phase", "shader", "fused", "grid", "flops", "bytes", "run", "stamped")
        } | {"line": label(*record.origin[:2])}
        if record.start_us is None or record.gpu_us is None:
            events.append(_event("i", record.name, _GPU, cat=record.phase, ts=sent[record.run], s="t", args=details))
        else:  # Perfetto drops slices that overlap, even by a rounding error
            start = max(round(record.start_us, 3), free_from)
            free_from = max(round(record.start_us + record.gpu_us, 3), start)
            length = round(free_from - start, 3)
            events.append(_event("X", record.name, _GPU, cat=record.phase, ts=start, dur=length, args=details))
    about = {"version": VERSION, "device": profile.device.name, "software": profile.device.is_software}
    return {"traceEvents": events, "displayTimeUnit": "ns", "otherData": about | {"unrecorded": profile.unrecorded}}


def export(profile: Timeline, path: str | os.PathLike[str]) -> None:
    Path(path).write_text(json.dumps(chrome_trace(profile), separators=(",", ":")), encoding="utf-8")


def _event(kind: str, name: str, track: int, **fields: Any) -> dict[str, Any]:
    return {"ph": kind, "name": name, "pid": _PROCESS, "tid": track, **fields}
