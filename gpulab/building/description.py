"""What became of a block's lines: the whole calls, their shapes, and which weights were kept."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from gpulab import nn
from gpulab.building.builder import Built
from gpulab.building.layers import Apply, Chain
from gpulab.building.net import Net
from gpulab.building.parsing import spelled
from gpulab.inspect.text import shorten
from gpulab.nn.module import path_of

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


def describe_order(net: Net) -> str:
    """Such as `input → body (failed, left out) → head`."""
    return " → ".join(["input", *(f"{name} ({fault})" if fault else name for name, fault in net.block_order().items())])


def _rows(built: Built, depth: int) -> Iterator[LayerRow]:
    inner = {id(parameter) for child in built.children() for parameter in child.module.parameters()}
    own = sum(parameter.numel() for parameter in built.module.parameters() if id(parameter) not in inner)
    weights = "" if not own else "kept" if built.kept else "new"
    path = path_of(built.module) or "each copy"  # a TransformerEncoder keeps only copies of the layer that it is given
    yield LayerRow(path, _call_text(built), str(built.output), own, weights, depth)
    for child in built.children():
        is_implied = child.make in (nn.Sequential, Chain) and len(built.children()) == 1
        for each in child.children() if is_implied else [child]:
            yield from _rows(each, depth + 1)


def _call_text(built: Built) -> str:
    if built.make is None or built.make is Apply:
        return spelled(built.args[0])
    # Options are named, so that a number which was taken for a stride or a count of layers shows as that.
    parameters = inspect.signature(built.make).parameters.values() if built.args else ()
    labels = [f"{each.name}=" if each.default is not each.empty and i else "" for i, each in enumerate(parameters)]
    given = [*zip(itertools.chain(labels, itertools.repeat("")), built.args, strict=False)]
    given += [(f"{name}=", value) for name, value in built.kwargs.items()]
    parts = [label + shorten(spelled(value), 40) for label, value in given if not isinstance(value, Built)]
    return built.make.__name__ + (f"({', '.join(parts)})" if parts or not built.children() else "")
