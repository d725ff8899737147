"""Net: a network that is written, and rewritten, one block at a time."""

from __future__ import annotations

import keyword
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gpulab import dtypes, nn
from gpulab.building.builder import Builder, Built, mark_places
from gpulab.building.parsing import Spec, Written, check_name, parse
from gpulab.building.shapes import BATCH, Flow
from gpulab.building.source import BlockError, Source
from gpulab.ops.creation import as_shape
from gpulab.ops.random import fork_rng, get_rng_state, manual_seed, randint, randn, set_rng_state
from gpulab.runtime import device as runtime
from gpulab.tensors.tensor import Tensor


@dataclass(frozen=True)
class Block:
    """A block as it was written and, once it has been, as it was built."""

    source: Source
    spec: Spec
    built: Built | None = None


class Net(nn.Sequential):
    """A Sequential of named blocks, each written as text with one layer a line.

        net = gl.Net((1, 8, 8))
        net.block("features", "Conv2d(16, 3, activation='relu')")
        net.block("head", "Flatten()\\nLinear(10)")

    `input_shape` is that of one example. With `tokens`, the input is whole numbers below that count.
    """

    # What `%gpulab train` leaves for the inspectors.
    last_batch: Sequence[Any] | None = None
    loss_function: Callable[..., Tensor] | None = None
    optimizer: Any = None
    history: Any = None
    gradient_history: Any = None

    def __init__(self, input_shape: int | Sequence[int], tokens: int | None = None) -> None:
        super().__init__()
        self.input_shape, self.tokens = as_shape("Net", (input_shape,)), tokens
        if 0 in self.input_shape or (tokens is not None and tokens < 1):
            raise ValueError(f"Net: sizes must be at least 1, got input_shape {self.input_shape} and tokens {tokens}")
        self.input_dtype = dtypes.float32 if tokens is None else dtypes.int32
        self._blocks: dict[str, Block] = {}

    def block(
        self,
        name: str,
        text: str,
        variables: dict[str, Any] | None = None,
        *,
        before: str | None = None,
        origin: tuple[str, int] | None = None,
    ) -> nn.Module:
        """Adds a block at the end, or `before` another, or replaces the block of that name where it stands.

        Each line is a layer of `nn` or of `variables` (such as `globals()`), written without its input size. Layers
        that did not change keep their weights, and the later blocks are fitted to the new shapes. On a BlockError,
        which names the line, nothing changes. `origin` is the file and the first line to name in profiles.
        """
        blocks = self.blocks()
        if not name.isidentifier() or keyword.iskeyword(name):
            raise BlockError(f"block: {name!r} cannot be a block's name; use letters, digits and _", name)
        if name not in blocks:
            try:
                check_name(name, blocks, self)
            except ValueError as error:
                raise BlockError(f"block: {error}", name) from None
        source = Source.of(name, text, origin)
        blocks[name] = Block(source, parse(source, {} if variables is None else variables))
        order = list(blocks)
        if before is not None and before != name:
            self._check_exists(before)
            order.remove(name)
            order.insert(order.index(before), name)
        self._rebuild({each: blocks[each] for each in order}, name)
        return getattr(self, name)

    def remove_block(self, name: str) -> None:
        """Takes a block out, and fits the later ones to the new shapes."""
        self._check_exists(name)
        self._rebuild({each: block for each, block in self.blocks().items() if each != name}, name)

    def blocks(self) -> dict[str, Block]:
        """How each block was written. One that was attached or changed by hand is taken as it now is."""
        found = {}
        for name, module in self.named_children():
            block = self._blocks.get(name)
            built = block.built if block else None
            if not (block and built and built.module is module and all(each.is_intact() for each in built.walk())):
                block = Block(Source(name, type(module).__name__, ""), Spec(None, 1, [Written(module, name)]), built)
            found[name] = block
        return found

    def example_input(self, batch: int = 1) -> Tensor:
        """A batch of the right shape and type: the same random numbers each time, with the random state untouched."""
        shape = (batch, *self.input_shape)
        with fork_rng():
            manual_seed(0)
            if self.input_dtype.is_floating_point:
                return randn(shape, dtype=self.input_dtype)
            tables = [layer.weight.shape[0] for layer in self.modules() if isinstance(layer, nn.Embedding)]
            return randint(0, self.tokens or min(tables, default=1), shape)

    def extra_repr(self) -> str:
        return f"input_shape={self.input_shape}" + (f", tokens={self.tokens}" if self.tokens else "")

    def _check_exists(self, name: str) -> None:
        if name not in (blocks := self.blocks()):
            raise BlockError(f"block: there is no block {name!r}; there are: {', '.join(blocks) or 'none'}", name)

    def _rebuild(self, blocks: dict[str, Block], changed: str) -> None:
        flow = Flow((BATCH, *self.input_shape), dtypes.float32 if self.tokens is None else dtypes.int32, self.tokens)
        builder, old, random_state = Builder(flow, self.training), self.blocks(), get_rng_state()
        with runtime.current().lock:
            try:
                for name, block in blocks.items():
                    built = builder.block(block.source, block.spec, flow, old[name].built if name in old else None)
                    blocks[name], flow = Block(block.source, block.spec, built), built.output
            except BaseException as error:
                set_rng_state(random_state)
                self._claim_children()
                if isinstance(error, BlockError) and error.block != changed:
                    error.add_note(
                        f"Block {error.block} does not fit after this change to {changed}, so nothing was changed. "
                        f"To rewrite both, first remove it: %gpulab block {error.block} --remove"
                    )
                raise
            for name in old:
                delattr(self, name)
            for name, block in blocks.items():
                assert block.built is not None
                self.add_module(name, block.built.module)
                mark_places(block.built, block.source)
            self._blocks, self.input_dtype = blocks, builder.input.dtype
            self._claim_children()

    def _claim_children(self) -> None:
        """A layer's path follows the last container that took it, which may be one that was then dropped."""
        for module in self.modules():
            for name, child in module.named_children():
                module.add_module(name, child)
