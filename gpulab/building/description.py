"""What became of a block's lines: the whole calls, their shapes, and which weights were kept."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from gpulab import nn
from gpulab.building.builder import Built
from gpulab.building.layers import Apply, Chain
from gpulab.building.net import Net
from gpulab.building.parsing import Written
from gpulab.inspect.text import shorten

COLUMNS = ("layer", "built as", "output", "parameters", "weights")


class LayerRow(NamedTuple):
    """`weights` is "new" or "kept" as of the network's last change, or empty for a layer with none of its own."""

    path: str
    call: str
    output: str
    parameters: int
    weights: str
    depth: int

    @property
    def is_new(self) -> bool:
        return self.weights == "new"

    def cells(self) -> list[str]:
        count = f"{self.parameters:,}" if self.parameters else ""
        return [self.path, "  " * self.depth + self.call, self.output, count, self.weights]


def describe_block(net: Net, name: str) -> list[LayerRow]:
    """A row for each layer that the block's text names."""
    built = net.blocks()[name].built
    return [row for child in (built.children() if built else ()) for row in _rows(child, 0)]


def _rows(built: Built, depth: int) -> Iterator[LayerRow]:
    inner = {id(parameter) for child in built.children() for parameter in child.module.parameters()}
    own = sum(parameter.numel() for parameter in built.module.parameters() if id(parameter) not in inner)
    weights = "" if not own else "kept" if built.kept else "new"
    yield LayerRow(built.module.path, _call_text(built), str(built.output), own, weights, depth)
    for child in built.children():
        is_implied = child.make in (nn.Sequential, Chain) and len(built.children()) == 1
        for each in child.children() if is_implied else [child]:
            yield from _rows(each, depth + 1)


def _call_text(built: Built) -> str:
    if built.make is None or built.make is Apply:
        return _spelled(built.args[0])
    parts = [_spelled(value) for value in built.args if not isinstance(value, Built)]
    parts += [f"{name}={_spelled(value)}" for name, value in built.kwargs.items() if not isinstance(value, Built)]
    return built.make.__name__ + (f"({', '.join(parts)})" if parts or not built.children() else "")


def _spelled(value: Any) -> str:
    if isinstance(value, Written):
        return value.text
    if isinstance(value, (int, float, str, tuple, list, dict, type(None))):
        return shorten(repr(value), 40)
    return getattr(value, "__name__", None) or getattr(value, "name", None) or f"<{type(value).__name__}>"
