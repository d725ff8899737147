"""Finds the Vulkan devices, ranks them, and says what each can do."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpulab.errors import DeviceError
from gpulab.runtime import _native
from gpulab.runtime.vulkan import hardware, quirks
from gpulab.runtime.vulkan import structures as vk
from gpulab.runtime.vulkan.loader import install_help, prepare_loader

_KINDS = {2: "discrete", 1: "integrated", 3: "virtual", 0: "other", 4: "software"}  # VkPhysicalDeviceType, best first
_VULKAN_1_2 = 1 << 22 | 2 << 12
_COMPUTE_QUEUE, _COMPUTE_STAGE = 0x2, 0x20
_DEVICE_LOCAL, _HOST_CACHED_COHERENT = 0x1, 0xE
_SUBGROUP_OPERATIONS = 0x1F  # basic, vote, arithmetic, ballot, shuffle
_FLOAT32 = 1
_COMPONENTS = {0: "float16", _FLOAT32: "float32", 1000141000: "bfloat16"}  # VkComponentTypeKHR
_SUBGROUP_SCOPE = 3  # VkScopeKHR
_MATRIX_SIDES = {8, 16}  # shaders move halves in packs of eight, and their tiles are multiples of sixteen


class _Feature(NamedTuple):
    extension: str | None  # that offers it
    structure: vk.Structure
    flags: tuple[str, ...] = ()  # that it needs there; by default all

    def needed(self) -> Iterable[str]:
        return self.flags or self.structure.members


_FEATURES = {
    "robust_access": _Feature(None, vk.FEATURES, ("robustBufferAccess",)),
    "int16": _Feature(None, vk.FEATURES, ("shaderInt16",)),
    "storage16": _Feature(None, vk.VULKAN_1_1, ("storageBuffer16BitAccess",)),
    "storage8": _Feature(None, vk.VULKAN_1_2, ("storageBuffer8BitAccess",)),
    "float16": _Feature(None, vk.VULKAN_1_2, ("shaderFloat16",)),
    "host_query_reset": _Feature(None, vk.VULKAN_1_2, ("hostQueryReset",)),
    "memory_model": _Feature(None, vk.VULKAN_1_2, ("vulkanMemoryModel", "vulkanMemoryModelDeviceScope")),
    "subgroup_control": _Feature("VK_EXT_subgroup_size_control", vk.SUBGROUP_CONTROL),
    "robust_access2": _Feature("VK_EXT_robustness2", vk.ROBUSTNESS_2),
    "pipeline_robustness": _Feature("VK_EXT_pipeline_robustness", vk.PIPELINE_ROBUSTNESS),
    "pipeline_statistics": _Feature("VK_KHR_pipeline_executable_properties", vk.PIPELINE_STATISTICS),
    "maintenance4": _Feature("VK_KHR_maintenance4", vk.MAINTENANCE_4),  # for SPIR-V 1.6's LocalSizeId
    "cooperative_matrix": _Feature("VK_KHR_cooperative_matrix", vk.COOPERATIVE_MATRIX),
    "cooperative_matrix2": _Feature("VK_NV_cooperative_matrix2", vk.COOPERATIVE_MATRIX_2),
    "bfloat16": _Feature("VK_KHR_shader_bfloat16", vk.BFLOAT16),
}
_GLSL_EXTENSIONS = {
    "cooperative_matrix": "GL_KHR_cooperative_matrix",
    "cooperative_matrix2": "GL_NV_cooperative_matrix2",
    "bfloat16": "GL_EXT_bfloat16",
}


@dataclass(frozen=True)
class DeviceInfo:
    """What a device is and what gpulab may use on it. `missing` says why each absent feature is absent."""

    index: int
    name: str
    kind: str
    is_cpu: bool  # whichever kind it is opened as
    vendor: str
    driver: str
    vulkan: str
    memory_bytes: int
    allocation_bytes: int
    binding_bytes: int
    bindings: int
    push_bytes: int
    shared_bytes: int
    threads: int
    groups: tuple[int, int, int]
    cores: int
    cores_source: str = field(compare=False)  # how that is known
    subgroup_size: int
    subgroup_sizes: tuple[int, ...]
    sets_subgroup_size: bool  # whether a pipeline can ask for one
    most_subgroups: int  # in a workgroup that relies on their size
    timestamp_ns: float
    timestamp_bits: int
    features: frozenset[str]
    matrix_shapes: tuple[tuple[str, int, int, int], ...]  # input type, M, N, K; all accumulate in float32
    missing: dict[str, str] = field(compare=False, repr=False)
    adapter: _native.Adapter = field(compare=False, repr=False)
    most_registers: int = field(default=1 << 20, repr=False)  # a limit that the user has set

    @property
    def is_software(self) -> bool:
        return self.kind == "software"

    @property
    def was_timed(self) -> bool:
        """Whether the shipped choices were timed on this driver, so that some stand although they spill."""
        return "NVIDIA" in self.driver

    @property
    def registers(self) -> int:
        """The floats that a thread can keep through a loop without spilling."""
        own = hardware.registers(self.vendor, self.subgroup_size, min(self.subgroup_sizes))
        return min(self.most_registers, 1 << 20 if self.is_software else 255 if self.was_timed else own)

    @property
    def has_few_registers(self) -> bool:
        """Then shaders keep their loops rolled, prefetch less, and hold some arrays in shared memory instead."""
        return self.registers < 128 and self.shared_bytes >= 32768

    def matrix_shape(self, dtype_name: str) -> tuple[int, int, int] | None:
        """The cooperative matrix size that kernels use for inputs of this type, if there is one."""
        needs = {"cooperative_matrix", "subgroups", "memory_model", "float16", "storage16", dtype_name}
        shapes = [shape[1:] for shape in self.matrix_shapes if shape[0] == dtype_name and {*shape[1:]} <= _MATRIX_SIDES]
        return max(shapes) if shapes and needs <= self.features else None


@functools.cache
def devices() -> tuple[DeviceInfo, ...]:
    """Every usable device, best first: discrete, integrated, then software; newer Vulkan before older."""
    try:
        found = [(adapter, adapter.describe()) for adapter in _native.adapters(prepare_loader())]
    except RuntimeError as error:
        raise DeviceError(f"No Vulkan driver was found ({error}).\n{install_help()}") from None
    usable = [pair for pair in found if pair[1]["api_version"] >= _VULKAN_1_2]
    if not usable:
        raise DeviceError(f"No device offers Vulkan 1.2.\n{install_help()}")
    usable.sort(key=lambda pair: (list(_KINDS).index(pair[1]["type"]), -pair[1]["api_version"]))
    return tuple(_describe(index, adapter) for index, (adapter, _) in enumerate(usable))


def open_device(info: DeviceInfo) -> _native.Device:
    """A logical device with exactly the features in `info` switched on."""
    facts = info.adapter.describe()
    extensions = [name for name in ("VK_KHR_portability_subset", "VK_EXT_memory_budget") if name in facts["extensions"]]
    flags: dict[int, list[int]] = {}
    for name in info.features & _FEATURES.keys():
        extension, structure, _ = feature = _FEATURES[name]
        extensions += [extension] if extension else []
        for flag in feature.needed():
            flags.setdefault(structure.type, [0] * 64)[structure.members[flag]] = 1
    return _native.Device(info.adapter, _compute_family(facts), extensions, flags)


def cached_host_memory_types(info: DeviceInfo) -> int:
    """A mask of the memory types that the host reads quickly."""
    types, _ = info.adapter.memory(False)
    return sum(1 << i for i, (flags, _) in enumerate(types) if flags & _HOST_CACHED_COHERENT == _HOST_CACHED_COHERENT)


def memory_budget(info: DeviceInfo) -> tuple[int, int] | None:
    """The bytes that this process uses of the device's heap and the bytes that it may use, if the driver says."""
    if "memory_budget" not in info.features:
        return None
    _, used, budget = _device_heap(info.adapter, with_budget=True)
    return used, budget


def _compute_family(facts: dict) -> int:
    return next(i for i, (flags, _) in enumerate(facts["queue_families"]) if flags & _COMPUTE_QUEUE)


def _device_heap(adapter: _native.Adapter, with_budget: bool) -> list[int]:
    types, heaps = adapter.memory(with_budget)
    return heaps[next(heap for flags, heap in types if flags & _DEVICE_LOCAL)]


@functools.cache
def _compiler_knows(extension: str) -> bool:
    try:
        _native.compile_glsl(f"#version 460\n#extension {extension} : require\nvoid main() {{}}")
    except ValueError:
        return False
    return True


def _missing_features(adapter: _native.Adapter, extensions: set[str]) -> dict[str, str]:
    missing = {}
    for name, feature in _FEATURES.items():
        is_offered = feature.extension is None or feature.extension in extensions
        if not (is_offered and all(feature.structure.read(adapter, flag) for flag in feature.needed())):
            missing[name] = "the device lacks it"
        elif name in _GLSL_EXTENSIONS and not _compiler_knows(_GLSL_EXTENSIONS[name]):
            missing[name] = f"this build's glslang lacks {_GLSL_EXTENSIONS[name]}"
    return missing


def _describe(index: int, adapter: _native.Adapter) -> DeviceInfo:
    facts = adapter.describe()
    extensions = set(facts["extensions"])
    missing = _missing_features(adapter, extensions)

    subgroup_size, stages, operations = vk.SUBGROUPS.words(adapter, "subgroupSize")[:3]
    smallest, largest, most_subgroups, required_stages = subgroup_size, subgroup_size, 0, 0
    if "subgroup_control" not in missing:
        smallest, largest, most_subgroups, required_stages = vk.SUBGROUP_SIZES.words(adapter, "minSubgroupSize")[:4]
    sets_size = bool(required_stages & _COMPUTE_STAGE)
    sizes = tuple(1 << n for n in range(8) if smallest <= 1 << n <= largest) if sets_size else (subgroup_size,)
    vendor, kind = hardware.vendor_of(facts["vendor"], facts["name"]), _KINDS[facts["type"]]
    driver_id = vk.DRIVER.read(adapter, "driverID")
    timestamp_bits = facts["queue_families"][_compute_family(facts)][1]
    offered = {
        # Kernels use subgroups only where their size is certain.
        "subgroups": bool(stages & _COMPUTE_STAGE)
        and operations & _SUBGROUP_OPERATIONS == _SUBGROUP_OPERATIONS
        and "subgroup_control" not in missing
        and (sets_size or smallest == largest or vendor == "Apple"),  # MoltenVK says 4 to 32, and Metal uses 32
        "timestamps": timestamp_bits > 0 and "host_query_reset" not in missing,
        "preserve_nan": bool(vk.FLOAT_CONTROLS.read(adapter, "shaderSignedZeroInfNanPreserveFloat32")),
        "round_float16": bool(vk.FLOAT_CONTROLS.read(adapter, "shaderRoundingModeRTEFloat16")),
        "inner_timestamps": timestamp_bits > 0,  # between the dispatches of one command buffer
        "matrix_layout": "cooperative_matrix" not in missing,  # attention may ask which lane holds which element
        "carries": True,  # uaddCarry and usubBorrow
        "memory_budget": "VK_EXT_memory_budget" in extensions,
    }
    missing |= {feature: "the device lacks it" for feature, present in offered.items() if not present}
    missing = quirks.switched_off(driver_id, vendor, subgroup_size) | missing
    cores, cores_source = hardware.count_cores(adapter, vendor, kind)

    shapes = [] if "cooperative_matrix" in missing else adapter.matrix_shapes()
    driver = np.array(vk.DRIVER.words(adapter, "driverName")[:128], np.uint32).view("S256")  # and driverInfo
    allocation_low, allocation_high = vk.MAINTENANCE_3.words(adapter, "maxMemoryAllocationSize")[:2]
    version = facts["api_version"]
    return DeviceInfo(
        index=index,
        name=facts["name"],
        kind=kind,
        is_cpu=kind == "software",
        vendor=vendor,
        driver=" ".join(part.decode(errors="replace").partition("\0")[0] for part in driver),
        vulkan=f"{version >> 22}.{version >> 12 & 0x3FF}",
        memory_bytes=_device_heap(adapter, with_budget=False)[0],
        # A kp::Tensor counts its bytes in 32 bits.
        allocation_bytes=min(allocation_low | allocation_high << 32, (1 << 32) - (2 << 20)),
        binding_bytes=facts["binding_bytes"],
        bindings=min(facts["bindings"], 64),
        push_bytes=facts["push_bytes"],
        shared_bytes=facts["shared_bytes"],
        threads=facts["threads"],
        groups=tuple(facts["groups"]),
        cores=cores,
        cores_source=cores_source,
        subgroup_size=hardware.best_subgroup_size(vendor, sizes),
        subgroup_sizes=sizes,
        sets_subgroup_size=sets_size,
        most_subgroups=most_subgroups if sets_size else facts["threads"] // subgroup_size,
        timestamp_ns=facts["timestamp_period"],
        timestamp_bits=timestamp_bits,
        features=frozenset((_FEATURES.keys() | offered.keys()) - missing.keys()),
        matrix_shapes=tuple(
            (_COMPONENTS[a], m, n, k)
            for m, n, k, a, b, c, result, _, scope in shapes
            if a == b and a in _COMPONENTS and c == result == _FLOAT32 and scope == _SUBGROUP_SCOPE
        ),
        missing=missing,
        adapter=adapter,
    )
