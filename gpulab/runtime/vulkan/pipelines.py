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
from gpulab.runtime.compiler.codegen import Assembly
from gpulab.runtime.compiler.shaders import Shader, is_edited
from gpulab.runtime.counters import Counters
from gpulab.runtime.memory.pool import ALIGNMENT
from gpulab.runtime.spirv.bounds import confine
from gpulab.runtime.spirv.module import Module
from gpulab.runtime.spirv.specialization import specialise
from gpulab.runtime.vulkan.adapters import DeviceInfo

log = logging.getLogger("gpulab")

_REMEMBERED = 1024
_CAPTURE_STATISTICS = 0x40  # VkPipelineCreateFlagBits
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


class Pipelines:
    def __init__(self, device: _native.Device, info: DeviceInfo, counters: Counters) -> None:
        self.device, self.info, self.counters = device, info, counters
        self.with_statistics = False  # whether those built from now on can tell their registers and spills
        self._placeholder = device.slab(ALIGNMENT, False, 0)  # Kompute wants tensors before it builds a pipeline
        self._built: OrderedDict[Hashable, _native.Pipeline] = OrderedDict()

    def get(self, wanted: list[Wanted]) -> list[_native.Pipeline]:
        keys: list[Hashable] = [
            (shader.spirv or assembly.source, shader.specialisation, _is_checked(shader, assembly))
            for shader, assembly in wanted
        ]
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

    def _build(self, wanted: Wanted) -> _native.Pipeline:
        shader, assembly = wanted
        started = time.perf_counter()
        # Built-in shaders check their own indices, so they need not pay for the device's checks.
        checked = _is_checked(shader, assembly)
        unchecked = not checked and "pipeline_robustness" in self.info.features
        sizes = len(assembly.bindings), len(assembly.push), assembly.subgroup_size * self.info.sets_subgroup_size
        flags = _CAPTURE_STATISTICS * self.with_statistics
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
