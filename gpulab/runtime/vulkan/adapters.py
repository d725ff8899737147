"""Finds the Vulkan devices, ranks them, and says what each can do."""

from __future__ import annotations

import functools
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gpulab.errors import DeviceError
from gpulab.runtime import _native

INSTALL_HELP = (
    "Install your GPU's Vulkan driver, or Mesa's lavapipe to run on the CPU:\n"
    "  Debian, Ubuntu:  apt install libvulkan1 mesa-vulkan-drivers\n"
    "  Fedora:          dnf install vulkan-loader mesa-vulkan-drivers\n"
    "  conda:           conda install -c conda-forge libvulkan-loader mesa-lavapipe"
)
_KINDS = {2: "discrete", 1: "integrated", 3: "virtual", 0: "other", 4: "software"}  # VkPhysicalDeviceType, best first
_VULKAN_1_2 = 1 << 22 | 2 << 12
_COMPUTE_QUEUE, _COMPUTE_STAGE = 0x2, 0x20
_DEVICE_LOCAL, _HOST_CACHED_COHERENT = 0x1, 0xE
_SUBGROUP_OPERATIONS = 0x1F  # basic, vote, arithmetic, ballot, shuffle
_COMPONENTS = {0: "float16", 1: "float32", 1000141000: "bfloat16"}  # VkComponentTypeKHR

# Feature name: the extension that offers it, its structure's type, and the flags that it needs there.
_FEATURES: dict[str, tuple[str | None, int, tuple[int, ...]]] = {
    "robust_access": (None, 1000059000, (0,)),
    "int16": (None, 1000059000, (41,)),
    "storage16": (None, 49, (0,)),
    "storage8": (None, 51, (2,)),
    "float16": (None, 51, (7,)),
    "host_query_reset": (None, 51, (36,)),
    "memory_model": (None, 51, (41, 42)),
    "subgroup_control": ("VK_EXT_subgroup_size_control", 1000225002, (0, 1)),
    "robust_access2": ("VK_EXT_robustness2", 1000286000, (0,)),
    "pipeline_robustness": ("VK_EXT_pipeline_robustness", 1000068001, (0,)),
    "maintenance4": ("VK_KHR_maintenance4", 1000413000, (0,)),  # SPIR-V 1.6 gives a workgroup's size by LocalSizeId
    "cooperative_matrix": ("VK_KHR_cooperative_matrix", 1000506000, (0,)),
    "cooperative_matrix2": ("VK_NV_cooperative_matrix2", 1000593000, (0, 1, 2, 3, 4, 5)),
    "bfloat16": ("VK_KHR_shader_bfloat16", 1000141000, (0, 2)),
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
    subgroup_size: int
    subgroup_sizes: tuple[int, ...]
    most_subgroups: int  # in a workgroup that requires their size
    timestamp_ns: float
    timestamp_bits: int
    features: frozenset[str]
    matrix_shapes: tuple[tuple[str, int, int, int], ...]  # input type, M, N, K; all accumulate in float32
    missing: dict[str, str] = field(compare=False, repr=False)
    adapter: _native.Adapter = field(compare=False, repr=False)

    @property
    def is_software(self) -> bool:
        return self.kind == "software"

    @property
    def registers(self) -> int:
        """The floats that a thread can hold without spilling. Intel's subgroups share 128 registers of eight floats."""
        return 1024 // self.subgroup_size if "Intel" in self.driver else 1 << 20 if self.is_software else 255

    def matrix_shape(self, dtype_name: str) -> tuple[int, int, int] | None:
        """The cooperative matrix size that kernels use for inputs of this type, if there is one."""
        needs = {"cooperative_matrix", "subgroups", "memory_model", "float16", "storage16", dtype_name}
        shapes = [shape[1:] for shape in self.matrix_shapes if shape[0] == dtype_name and max(shape[1:]) <= 16]
        return max(shapes) if shapes and needs <= self.features else None


@functools.cache
def devices() -> tuple[DeviceInfo, ...]:
    """Every usable device, best first: discrete, integrated, then software; newer Vulkan before older."""
    try:
        found = [(adapter, adapter.describe()) for adapter in _native.adapters(_prepare_loader())]
    except RuntimeError as error:
        raise DeviceError(f"No Vulkan driver was found ({error}).\n{INSTALL_HELP}") from None
    usable = [pair for pair in found if pair[1]["api_version"] >= _VULKAN_1_2]
    if not usable:
        raise DeviceError(f"No device offers Vulkan 1.2.\n{INSTALL_HELP}")
    usable.sort(key=lambda pair: (list(_KINDS).index(pair[1]["type"]), -pair[1]["api_version"]))
    return tuple(_describe(index, adapter) for index, (adapter, _) in enumerate(usable))


def open_device(info: DeviceInfo) -> _native.Device:
    """A logical device with exactly the features in `info` switched on."""
    facts = info.adapter.describe()
    extensions = [name for name in ("VK_KHR_portability_subset", "VK_EXT_memory_budget") if name in facts["extensions"]]
    flags: dict[int, list[int]] = {}
    for feature in info.features & _FEATURES.keys():
        extension, structure, positions = _FEATURES[feature]
        extensions += [extension] if extension else []
        for position in positions:
            flags.setdefault(structure, [0] * 64)[position] = 1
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


def _prepare_loader() -> str:
    """Points the loader at a conda environment's drivers and layers, which it does not find by itself."""
    prefix = Path(sys.prefix)
    for variable, folder in [("VK_ADD_DRIVER_FILES", "icd.d"), ("VK_ADD_LAYER_PATH", "explicit_layer.d")]:
        path = prefix / "share" / "vulkan" / folder
        known = [entry for entry in os.environ.get(variable, "").split(os.pathsep) if entry]
        if path.is_dir() and str(path) not in known:
            os.environ[variable] = os.pathsep.join([*known, str(path)])
    name = "libvulkan.1.dylib" if sys.platform == "darwin" else "libvulkan.so.1"
    return str(prefix / "lib" / name) if (prefix / "lib" / name).exists() else name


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
    for feature, (extension, structure, positions) in _FEATURES.items():
        if (extension and extension not in extensions) or not all(adapter.features(structure)[i] for i in positions):
            missing[feature] = "the device lacks it"
        elif feature in _GLSL_EXTENSIONS and not _compiler_knows(_GLSL_EXTENSIONS[feature]):
            missing[feature] = f"this build's glslang lacks {_GLSL_EXTENSIONS[feature]}"
    return missing


def _describe(index: int, adapter: _native.Adapter) -> DeviceInfo:
    facts = adapter.describe()
    extensions = set(facts["extensions"])
    missing = _missing_features(adapter, extensions)

    subgroup_size, stages, operations = adapter.properties(1000094000)[:3]
    smallest, largest, most_subgroups = subgroup_size, subgroup_size, 0
    if "subgroup_control" not in missing:
        smallest, largest, most_subgroups, required_stages = adapter.properties(1000225000)[:4]
        if not required_stages & _COMPUTE_STAGE:
            missing["subgroup_control"] = "the device lacks it"
    sizes = tuple(size for size in (4, 8, 16, 32, 64, 128) if smallest <= size <= largest)
    timestamp_bits = facts["queue_families"][_compute_family(facts)][1]
    offered = {
        # Kernels use subgroups only where their size is certain.
        "subgroups": bool(stages & _COMPUTE_STAGE)
        and operations & _SUBGROUP_OPERATIONS == _SUBGROUP_OPERATIONS
        and "subgroup_control" not in missing,
        "timestamps": timestamp_bits > 0 and "host_query_reset" not in missing,
        "preserve_nan": bool(adapter.properties(1000197000)[3]),
        "memory_budget": "VK_EXT_memory_budget" in extensions,
    }
    missing |= {feature: "the device lacks it" for feature, present in offered.items() if not present}

    shapes = [] if "cooperative_matrix" in missing else adapter.matrix_shapes()
    driver = np.array(adapter.properties(1000196000)[1:129], np.uint32).view("S256")
    allocation = adapter.properties(1000168000)
    version = facts["api_version"]
    return DeviceInfo(
        index=index,
        name=facts["name"],
        kind=_KINDS[facts["type"]],
        is_cpu=_KINDS[facts["type"]] == "software",
        driver=" ".join(part.decode(errors="replace").partition("\0")[0] for part in driver),
        vulkan=f"{version >> 22}.{version >> 12 & 0x3FF}",
        memory_bytes=_device_heap(adapter, with_budget=False)[0],
        # A kp::Tensor counts its bytes in 32 bits.
        allocation_bytes=min(allocation[2] | allocation[3] << 32, (1 << 32) - (2 << 20)),
        binding_bytes=facts["binding_bytes"],
        bindings=min(facts["bindings"], 64),
        push_bytes=facts["push_bytes"],
        shared_bytes=facts["shared_bytes"],
        threads=facts["threads"],
        groups=tuple(facts["groups"]),
        cores=_count_cores(adapter, extensions, _KINDS[facts["type"]]),
        subgroup_size=32 if 32 in sizes else subgroup_size,
        subgroup_sizes=sizes,
        most_subgroups=most_subgroups,
        timestamp_ns=facts["timestamp_period"],
        timestamp_bits=timestamp_bits,
        features=frozenset((_FEATURES.keys() | offered.keys()) - missing.keys()),
        matrix_shapes=tuple(
            (_COMPONENTS[a], m, n, k)
            for m, n, k, a, b, c, result, _, scope in shapes
            if a == b and a in _COMPONENTS and c == result == 1 and scope == 3  # float32 sums, subgroup scope
        ),
        missing=missing,
        adapter=adapter,
    )


def _count_cores(adapter: _native.Adapter, extensions: set[str], kind: str) -> int:
    """How many workgroups it takes to give the whole device something to do."""
    if "VK_NV_shader_sm_builtins" in extensions:
        return adapter.properties(1000154001)[0]
    if "VK_AMD_shader_core_properties2" in extensions:
        return adapter.properties(1000227000)[1]
    return {"software": os.cpu_count() or 1, "discrete": 32}.get(kind, 12)
