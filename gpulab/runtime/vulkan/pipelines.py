"""Compiles complete shaders into pipelines, several at a time, and remembers them."""

from __future__ import annotations

import functools
import logging
import os
import time
from collections import OrderedDict
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from gpulab.errors import ShaderError
from gpulab.runtime import _native
from gpulab.runtime.cache import WeighedCache
from gpulab.runtime.compiler.codegen import Assembly
from gpulab.runtime.compiler.shaders import Shader, is_edited
from gpulab.runtime.counters import Counters
from gpulab.runtime.memory.pool import ALIGNMENT
from gpulab.runtime.spirv.bounds import confine
from gpulab.runtime.spirv.module import Module
from gpulab.runtime.spirv.specialization import specialise
from gpulab.runtime.vulkan.adapters import DeviceInfo
from gpulab.runtime.vulkan.executables import DriverReport

log = logging.getLogger("gpulab")

_REMEMBERED = 1024
_REMEMBERED_REPORTS = 64
_CAPTURE_STATISTICS, _CAPTURE_TEXTS = 0x40, 0x80  # VkPipelineCreateFlagBits
_FULL_SUBGROUPS = 0x2  # VkPipelineShaderStageCreateFlagBits


class Wanted(NamedTuple):
    shader: Shader
    assembly: Assembly


@functools.lru_cache(maxsize=_REMEMBERED)
def compile_glsl(source: str, lines: bool = False) -> bytes:
    """SPIR-V for a complete compute shader. With `lines`, it says where each instruction came from."""
    # Vulkan demands this memory model of cooperative matrices, and glslang does not always declare it.
    if "#extension GL_KHR_cooperative_matrix" in source:
        source += "\n#pragma use_vulkan_memory_model\n"
    try:
        return _native.compile_glsl(source, lines)
    except ValueError as error:
        raise ShaderError(str(error).strip()) from None


def _is_checked(shader: Shader, assembly: Assembly) -> bool:
    return shader.checked or (shader.built_in and is_edited(assembly.source))


def _key(wanted: Wanted) -> Hashable:
    shader, assembly = wanted
    return shader.spirv or assembly.source, shader.specialisation, _is_checked(shader, assembly)


class Pipelines:
    def __init__(self, device: _native.Device, info: DeviceInfo, counters: Counters) -> None:
        self.device, self.info, self.counters = device, info, counters
        self.with_statistics = False  # whether those built from now on can tell their registers and spills
        self._placeholder = device.slab(ALIGNMENT, False, 0)  # Kompute wants tensors before it builds a pipeline
        self._built: OrderedDict[Hashable, _native.Pipeline] = OrderedDict()
        self._reports: WeighedCache[Hashable, DriverReport] = WeighedCache(_REMEMBERED_REPORTS)

    def get(self, wanted: list[Wanted]) -> list[_native.Pipeline]:
        keys = list(map(_key, wanted))
        missing = {key: pair for key, pair in zip(keys, wanted, strict=True) if key not in self._built}
        if missing:
            started = time.perf_counter()
            with ThreadPoolExecutor(min(len(missing), os.cpu_count() or 1)) as workers:
                self._built.update(zip(missing, workers.map(self._build, missing.values()), strict=True))
            self.counters.compile += time.perf_counter() - started
            self.counters.pipelines += len(missing)
        pipelines = [self._built[key] for key in keys]
        for key in keys:
            self._built.move_to_end(key)
        while len(self._built) > _REMEMBERED:
            self._built.popitem(last=False)
        return pipelines

    def reports(self, wanted: list[Wanted]) -> list[DriverReport]:
        """What the driver tells of each. They are built once more for this, so that those that run keep no extras."""
        if "pipeline_statistics" not in self.info.features:
            silence = "VK_KHR_pipeline_executable_properties is not available"
            return [DriverReport(self.info.name, silence=silence)] * len(wanted)
        distinct = {_key(each): each for each in wanted}
        found = {key: report for key in distinct if (report := self._reports.get(key))}
        missing = {key: each for key, each in distinct.items() if key not in found}
        build = functools.partial(self._build, flags=_CAPTURE_STATISTICS | _CAPTURE_TEXTS)
        with ThreadPoolExecutor(os.cpu_count()) as workers:
            for key, pipeline in zip(missing, workers.map(build, missing.values()), strict=True):
                found[key] = DriverReport.of(self.info.name, pipeline)
                self._reports.add(key, found[key], 1)
        return [found[_key(each)] for each in wanted]

    def _build(self, wanted: Wanted, flags: int = 0) -> _native.Pipeline:
        shader, assembly = wanted
        started = time.perf_counter()
        # Built-in shaders check their own indices, so they need not pay for the device's checks.
        checked = _is_checked(shader, assembly)
        unchecked = not checked and "pipeline_robustness" in self.info.features
        sizes = len(assembly.bindings), len(assembly.push), assembly.subgroup_size * self.info.sets_subgroup_size
        flags |= _CAPTURE_STATISTICS * self.with_statistics
        stage_flags = _FULL_SUBGROUPS if assembly.subgroup_size else 0
        code = shader.spirv or compile_glsl(assembly.source)
        if shader.specialisation:
            specialise(module := Module(code), dict(shader.specialisation))
            code = module.assemble()
        if checked:
            code = confine(code, self.info)
        try:
            pipeline = _native.Pipeline(self.device, self._placeholder, code, *sizes, unchecked, flags, stage_flags)
        except _native.VulkanError as error:
            raise ShaderError(f"{self.info.name} cannot build {shader.name}: {error}") from None
        log.debug("compile %s in %.1f ms", shader.name, 1e3 * (time.perf_counter() - started))
        return pipeline
