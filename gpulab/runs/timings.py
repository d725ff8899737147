"""A run's device, dispatch times and memory: to `run.json`, and back into the form that the views draw."""

from __future__ import annotations

import dataclasses
from types import SimpleNamespace
from typing import Any

from gpulab.inspect.profiler.dispatches import DispatchRow, StepTime
from gpulab.inspect.profiler.sampling import Reading, Snapshot
from gpulab.inspect.profiler.wall_time import WallTime
from gpulab.runtime.counters import Counters
from gpulab.runtime.device import Device
from gpulab.runtime.origin import Origin

_DEVICE_FIELDS = ("index", "name", "kind", "driver", "vulkan", "memory_bytes")
_ROW_FIELDS = (
    "name",
    "layer",
    "phase",
    "line",
    "shader",
    "fused",
    "is_chain",
    "grid",
    "level",
    "calls",
    "gpu_us",
    "flops",
    "bytes",
)
_MOST_OTHER_ROWS = 200


def store(snapshot: Snapshot, device: Device) -> dict[str, Any]:
    """The entries for `run.json`. It reads only counters, so it never waits for the device."""
    info, pool = snapshot.device, device.pool
    others = sorted(snapshot.other_rows, key=lambda row: -row.total_us)[:_MOST_OTHER_ROWS]
    return {
        "device": {name: getattr(info, name) for name in _DEVICE_FIELDS} | {"features": sorted(info.features)},
        "memory": {"live": pool.live, "pooled": pool.reserved - pool.live, "peak": pool.peak},
        "step": snapshot.step and dataclasses.asdict(snapshot.step),
        "dispatches": [
            {name: getattr(row, name) for name in _ROW_FIELDS} | {"in_step": rows is not others}
            for rows in (snapshot.step_rows, others)
            for row in rows
        ],
        "counters": dataclasses.asdict(snapshot.counters) | {"seconds": snapshot.wall.total},
        "readings": [list(reading) for reading in snapshot.readings],
    }


def with_training_step(record: dict[str, Any]) -> dict[str, Any]:
    """The entries that take the name "step" from other work, in a run whose `fit` had no step among the samples."""
    rows = record["dispatches"]
    if not record["fits"] or any(row["in_step"] and row["phase"] in ("backward", "optimizer") for row in rows):
        return {}
    return {"step": None, "dispatches": [row | {"in_step": False} for row in rows]}


def restore(record: dict[str, Any]) -> Snapshot:
    """The device and the rows are stand-ins, which have what was stored and so no GLSL or buffers."""
    device: Any = SimpleNamespace(**record["device"], is_software=record["device"]["kind"] == "software")
    counters = _known_fields(Counters, record["counters"])
    return Snapshot(
        device,
        WallTime.of(record["counters"]["seconds"], counters),
        counters,
        [Reading(*reading[:4]) for reading in record["readings"]],
        record["step"] and _known_fields(StepTime, record["step"]),
        [_row(row) for row in record["dispatches"] if row["in_step"]],
        [_row(row) for row in record["dispatches"] if not row["in_step"]],
    )


def _known_fields(kind: Any, stored: dict[str, Any]) -> Any:
    return kind(**{field.name: stored[field.name] for field in dataclasses.fields(kind) if field.name in stored})


def _row(stored: dict[str, Any]) -> DispatchRow:
    file, _, line = stored["line"].rpartition(":")
    assembly = SimpleNamespace(grid=tuple(stored["grid"]))
    facts = {"is_chain": False} | stored | {"fused": tuple(stored["fused"])}
    step: Any = SimpleNamespace(**facts, sources=(0,), assembly=assembly, stages=())
    execution: Any = SimpleNamespace(origins=[Origin(file, int(line), stored["layer"], stored["phase"])])
    return DispatchRow(step, execution, stored["gpu_us"], stored["calls"])
