"""What Vulkan does not tell of a GPU: its cores, its registers, and the subgroup size that suits it."""

from __future__ import annotations

import os
import re

from gpulab.runtime import _native
from gpulab.runtime.vulkan import structures as vk

VENDORS = {0x1002: "AMD", 0x106B: "Apple", 0x10DE: "NVIDIA", 0x13B5: "Arm", 0x5143: "Qualcomm", 0x8086: "Intel"}

# Of a thread's 128 or 256 registers, those that a kernel's sums may take. With more, `make test-drivers` finds spills.
_KEPT_REGISTERS = {"Intel": 51, "Apple": 51, "Qualcomm": 51, "Arm": 51, "AMD": 153}
_KEPT_ELSEWHERE = 128
_CORE_COUNTS = {
    "VK_NV_shader_sm_builtins": (vk.NVIDIA_CORES, "shaderSMCount"),
    "VK_AMD_shader_core_properties2": (vk.AMD_CORES, "activeComputeUnitCount"),
    "VK_ARM_shader_core_builtins": (vk.ARM_CORES, "shaderCoreCount"),
}
# Xe cores or subslices, by the PCI device number in hexadecimal. Where a chip is sold in several sizes, the fullest.
_INTEL_CORES = {
    "56a0|5690|56c0|56c2|e22.": 32,
    "56a1|5691|56be": 28,
    "56a2|56bf": 24,
    "e20b|e211": 20,
    "e20c": 18,
    "569[26]|56b[23]|e2..": 16,
    "5697|56a[34]|b08.": 12,
    "5694|56a6|56b[bd]": 6,
    "56..|64..|7d[5d].": 8,  # the small Arcs, Lunar Lake, and the H chips of Meteor Lake and Arrow Lake
    "9a(6.|70)|46[89d].|a78.|4c..|4[5e]..": 2,  # UHD Graphics of desktops and small laptops
    "9a..|46..|a7..|49..": 6,  # Iris Xe
    "7d..|b[06]..|8a..": 4,
    "(16|19|59|3e|9b|87)..": 3,  # HD and UHD Graphics, from Broadwell to Comet Lake
}
_CORES_BY_NAME = {
    r"Apple M\d+ Ultra": 64,
    r"Apple M\d+ Max": 32,
    r"Apple M\d+ Pro": 16,
    r"Apple M\d": 8,
    r"Adreno\D*(7[4-9]\d|8[3-9]\d)|Adreno.* X\d": 6,
    r"Adreno\D*(7[23]\d|6[89]\d)": 4,
    r"Adreno": 2,
}


def vendor_of(number: int, name: str) -> str:
    return "Apple" if name.startswith("Apple") else VENDORS.get(number, "")  # on Linux it has Mesa's number


def count_cores(adapter: _native.Adapter, vendor: str, kind: str) -> tuple[int, str]:
    """How many workgroups it takes to give the whole device something to do, and how that is known."""
    facts = adapter.describe()
    for extension, (structure, member) in _CORE_COUNTS.items():
        if extension in facts["extensions"]:
            return structure.read(adapter, member), "the driver says"
    if kind == "software":
        return os.cpu_count() or 1, "the CPU's"
    if cores := cores_of_model(vendor, facts["model"], facts["name"]):
        return cores, "by its model"
    return 32 if kind == "discrete" else 8, "a guess"


def cores_of_model(vendor: str, model: int, name: str) -> int | None:
    table, text = (_INTEL_CORES, f"{model:04x}") if vendor == "Intel" else (_CORES_BY_NAME, name)
    return next((cores for pattern, cores in table.items() if re.search(pattern, text)), None)


def best_subgroup_size(vendor: str, sizes: tuple[int, ...]) -> int:
    """32, for which the tiles were made, or the nearest. But on Intel a wider subgroup has fewer registers a lane."""
    return min(sizes) if vendor == "Intel" else min(sizes, key=lambda size: abs(size - 32))


def registers(vendor: str, subgroup_size: int, narrowest: int) -> int:
    """The floats that a thread can keep through a loop without spilling. The rest hold its operands and addresses."""
    kept = _KEPT_REGISTERS.get(vendor, _KEPT_ELSEWHERE)
    return kept * narrowest // subgroup_size if vendor == "Intel" else kept  # its subgroups all have the same bytes
