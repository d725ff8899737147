"""The devices in words: their limits, the kernel paths that they take, and why a feature is missing."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from gpulab.inspect.text import text_table
from gpulab.runtime import device as runtime
from gpulab.runtime.memory.pool import format_bytes
from gpulab.runtime.vulkan.adapters import DeviceInfo

COLUMNS = ("", "index", "name", "kind", "driver", "Vulkan", "memory")
_MATRIX_NEEDS = ("cooperative_matrix", "subgroups", "memory_model", "float16", "storage16")


class KernelPath(NamedTuple):
    """How some kind of work runs. If that is not the best way, `lacking` says what is missing, and where."""

    work: str
    path: str
    lacking: str = ""


class DeviceReport(NamedTuple):
    """`rows` lists every device under COLUMNS; the rest describes the current one."""

    rows: list[list[str]]
    current: DeviceInfo
    limits: dict[str, str]
    paths: list[KernelPath]

    def missing(self) -> list[str]:
        """A line for each reason why features are missing."""
        reasons = defaultdict(list)
        for feature, reason in sorted(self.current.missing.items()):
            reasons[reason].append(feature)
        return [f"{', '.join(features)}: {reason}" for reason, features in reasons.items()]

    def __str__(self) -> str:
        sections = [
            text_table(COLUMNS, self.rows),
            text_table(("limit", f"on device {self.current.index}"), self.limits.items()),
            text_table(("work", "kernel path", "a better one needs"), self.paths),
            "\n".join(
                [f"Features: {', '.join(sorted(self.current.features))}", *(f"Missing {m}" for m in self.missing())]
            ),
        ]
        return "\n\n".join(sections)


def device_report(device: DeviceInfo | None = None) -> DeviceReport:
    """Every device, and what the current one, or that one, can do. `print` it for the text."""
    current = device or runtime.device_info()
    rows = [
        [
            "*" * (d.index == current.index),
            str(d.index),
            d.name,
            d.kind,
            d.driver,
            d.vulkan,
            format_bytes(d.memory_bytes),
        ]
        for d in runtime.devices()
    ]
    return DeviceReport(rows, current, _limits(current), _paths(current))


def _limits(info: DeviceInfo) -> dict[str, str]:
    return {
        "cores": f"{info.cores} ({info.cores_source})",
        "subgroup": f"{info.subgroup_size} threads",
        "workgroup": f"{info.threads:,} threads",
        "shared memory": format_bytes(info.shared_bytes),
        "largest tensor": format_bytes(info.allocation_bytes),
        "largest binding": format_bytes(info.binding_bytes),
        "bindings": str(info.bindings),
        "push constants": format_bytes(info.push_bytes),
        "grid": " × ".join(f"{size:,}" for size in info.groups),
    }


def _paths(info: DeviceInfo) -> list[KernelPath]:
    def lacking(*features: str) -> str:
        return "; ".join(f"{feature} ({info.missing[feature]})" for feature in features if feature in info.missing)

    def either(work: str, feature: str, best: str, fallback: str) -> KernelPath:
        return KernelPath(work, best if feature in info.features else fallback, lacking(feature))

    def matmuls(dtype: str) -> KernelPath:
        if shape := info.matrix_shape(dtype):
            return KernelPath(f"{dtype} matmuls", f"cooperative matrices of {'×'.join(map(str, shape))}")
        reason = lacking(*dict.fromkeys([*_MATRIX_NEEDS, dtype])) or f"a matrix shape for {dtype} (the device has none)"
        return KernelPath(f"{dtype} matmuls", "register tiles, in float32", reason)

    return [
        KernelPath("float32 matmuls", "register tiles"),
        matmuls("float16"),
        matmuls("bfloat16"),
        either("reductions", "subgroups", f"subgroups of {info.subgroup_size}", "shared memory"),
        either("rounding to float16", "round_float16", "the device's conversion", "by hand"),
        either("half storage", "storage16", "16-bit stores", "stores into 32-bit words"),
        either("timing", "timestamps", f"timestamps in steps of {info.timestamp_ns:g} ns", "none for dispatches"),
    ]
