import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

class VulkanError(RuntimeError): ...

class Timing(enum.Enum):
    NONE = 0
    WHOLE = 1
    EACH = 2

class Adapter:
    def describe(self) -> dict[str, Any]: ...
    def features(self, structure: int) -> list[int]: ...
    def properties(self, structure: int) -> list[int]: ...
    def matrix_shapes(self) -> list[list[int]]: ...
    def memory(self, with_budget: bool) -> tuple[list[tuple[int, int]], list[list[int]]]: ...

class Slab:
    def host(self) -> np.ndarray: ...

class Device:
    def __init__(
        self, adapter: Adapter, family: int, extensions: list[str], features: dict[int, list[int]]
    ) -> None: ...
    def slab(self, nbytes: int, host: bool, preferred_memory_types: int) -> Slab: ...

class Pipeline:
    def __init__(
        self,
        device: Device,
        placeholder: Slab,
        spirv: bytes,
        bindings: int,
        push_words: int,
        subgroup_size: int,
        unchecked: bool,
        flags: int = 0,
        stage_flags: int = 0,
    ) -> None: ...
    def statistics(self) -> dict[str, int]: ...

class Recipe:
    def __init__(
        self,
        steps: Sequence[tuple[Pipeline, Sequence[tuple[int, int, int]], Sequence[int], Sequence[int], bool]],
        feeds_host: bool,
        base: Sequence[int] = (0, 0, 0),
    ) -> None: ...

class Program:
    def __init__(self, device: Device, recipe: Recipe, blocks: list[tuple[Slab, int]], timing: Timing) -> None: ...
    def submit(self, earlier: list[Program]) -> None: ...
    def wait(self, spin_ns: int, sleep_ns: int) -> bool: ...
    def timestamps(self) -> list[int]: ...

def adapters(loader: str) -> list[Adapter]: ...
def compile_glsl(source: str, lines: bool = False) -> bytes: ...
