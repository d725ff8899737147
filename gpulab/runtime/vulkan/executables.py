"""What a driver tells of a compiled pipeline, through VK_KHR_pipeline_executable_properties."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from gpulab.runtime import _native

# Every driver has names of its own. These are for registers, for spills and their memory, and for shared memory.
_KEY_NAMES = re.compile(r"regist|gprs|spill|scratch|stack|local memory|shared|workgroup memory|\b(lds|slm|stp)\b", re.I)
_SIDE_NAMES = re.compile(r"pre-sched|push constant", re.I)
_ASSEMBLY = re.compile(r"assembly|\b(isa|sass)\b", re.I)


class Statistic(NamedTuple):
    name: str
    description: str
    value: float

    @property
    def is_key(self) -> bool:
        return bool(_KEY_NAMES.search(self.name)) and not _SIDE_NAMES.search(self.name)

    @property
    def text(self) -> str:
        return str(self.value).lower() if isinstance(self.value, bool) else f"{round(self.value, 2):,}"


@dataclass(frozen=True, repr=False)
class DriverReport:
    """Under the driver's own names. `texts` are the forms of the code that it offers, such as the assembly."""

    device: str
    statistics: tuple[Statistic, ...] = ()
    texts: dict[str, str] = field(default_factory=dict)
    silence: str = "its driver offers none for this pipeline"  # why, if there are no statistics

    @classmethod
    def of(cls, device: str, pipeline: _native.Pipeline) -> DriverReport:
        statistics, texts, executables = [], dict[str, str](), pipeline.executables()
        for executable, _, numbers, forms in executables:
            prefix = f"{executable}: " * (len(executables) > 1)  # Intel may compile for several subgroup sizes
            statistics += [Statistic(prefix + name, about, value) for name, about, value in numbers]
            texts |= {prefix + name: text.decode(errors="replace") for name, _, text in forms if text.strip()}
        return cls(device, tuple(statistics), texts)

    def __getitem__(self, name: str) -> float:
        return {each.name: each.value for each in self.statistics}[name]

    @property
    def assembly(self) -> str | None:
        return next((text for name, text in reversed(self.texts.items()) if _ASSEMBLY.search(name)), None)

    @property
    def absence(self) -> str:
        """What the driver does not tell, as a sentence; or nothing."""
        if not self.statistics:
            return f"{self.device} reports no registers, spills or assembly: {self.silence}."
        return "" if self.assembly else "The driver offers no assembly."

    def __repr__(self) -> str:
        width = max((len(each.name) for each in self.statistics), default=0)
        rows = [f"{each.name:{width}}  {each.text}" for each in sorted(self.statistics, key=lambda x: not x.is_key)]
        return "\n".join([*rows, self.absence or "The assembly is in .assembly."])
