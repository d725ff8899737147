"""The tables of Vulkan's structures agree with the header that the binding is built with."""

import re
import sys
from pathlib import Path

import pytest

from gpulab.runtime.vulkan import structures

HEADER = (Path(sys.prefix) / "include/vulkan/vulkan_core.h").read_text()
TYPES = {name.replace("_", ""): int(n) for name, n in re.findall(r"VK_STRUCTURE_TYPE_(\w+) = (\d+)", HEADER)}
STRUCTURES = [each for each in vars(structures).values() if isinstance(each, structures.Structure)]


@pytest.mark.parametrize("structure", STRUCTURES, ids=lambda each: each.name)
def test_a_structure_has_the_header_s_type_and_layout(structure):
    assert structure.type == TYPES[f"PhysicalDevice{structure.name}".upper()]
    name = "Features" if structure.name == "Features2" else structure.name  # which only wraps it
    body = re.search(rf"typedef struct VkPhysicalDevice{name} {{(.*?)}}", HEADER, re.DOTALL)[1].split("pNext;")[-1]
    starts, word = {}, 0
    for kind, member in re.findall(r"(\w+) +(\w+)(?:\[\w+\])?;", body):
        word += word % 2 if kind in ("VkDeviceSize", "uint64_t") else 0
        starts[member] = word
        word += {"VkDeviceSize": 2, "uint64_t": 2, "char": 64}.get(kind, 1)
    assert structure.members == {member: starts[member] for member in structure.members}
