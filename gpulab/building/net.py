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
        self.input_dtype = dtypes.float32 if tokens is None else dtypes.int64
        self._blocks: dict[str, Block] = {}
        self._places: list[str] = []  # the order of all that were ever tried, with those that failed or were removed
        self._failed: set[str] = set()

    def block(
        self,
        name: str,
        text: str,
        variables: dict[str, Any] | None = None,
        *,
        before: str | None = None,
        origin: tuple[str, int] | None = None,
    ) -> nn.Module:
        """Adds a block, or replaces the block of that name. Blocks stand in the order in which they were first tried.

        Each line is a layer of `nn` or of `variables` (such as `globals()`), with or without its input size. Layers
        that did not change keep their weights, and the later blocks are fitted to the new shapes. On a BlockError,
        which names the line, no layer changes, and the block's place is kept for it. `before` puts it in front of
        another block. `origin` is the file and the first line to name in profiles.
        """
        blocks = self.blocks()
        if not name.isidentifier() or keyword.iskeyword(name):
            raise BlockError(f"block: {name!r} cannot be a block's name; use letters, digits and _", name)
        if name not in blocks:
            try:
                check_name(name, blocks, self)
            except ValueError as error:
                raise BlockError(f"block: {error}", name) from None
        self.hold_place(name)
        order = list(self._places)
        if before is not None and before != name:
            self._check_exists(before)
            order.remove(name)
            order.insert(order.index(before), name)
            if name not in blocks:
                self._places[:] = order
        source = Source.of(name, text, origin)
        blocks[name] = Block(source, parse(source, {} if variables is None else variables))
        self._rebuild({each: blocks[each] for each in order if each in blocks}, name)
        self._places[:] = order
        self._failed.remove(name)
        return getattr(self, name)

    def hold_place(self, name: str, instead_of: str | None = None) -> None:
        """Counts a block as tried, and as failed until it is built. It may take over from one that was never built."""
        places = self._all_places()
        if instead_of in self._failed and instead_of not in self.blocks():
            self._failed.remove(instead_of)
            if name not in places:
                places[places.index(instead_of)] = name
        self._places[:] = dict.fromkeys([*places, name])
        self._failed.add(name)

    def remove_block(self, name: str) -> None:
        """Takes a block out, and fits the later ones to the new shapes. Written again, it returns to its place."""
        self._check_exists(name)
        self._places[:] = self._all_places()
        self._rebuild({each: block for each, block in self.blocks().items() if each != name}, name)
        self._failed.discard(name)

    def block_order(self) -> dict[str, str]:
        """Every block in order, with what is amiss if its last try failed, and otherwise with an empty string."""
        built = dict(self.named_children())
        faults = {name: "its last change failed" if name in built else "failed, left out" for name in self._failed}
        return {name: faults.get(name, "") for name in self._all_places() if name in built or name in faults}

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

    def _all_places(self) -> list[str]:
        """The children, which may have been changed by hand, and each absent block after the one that it followed."""
        order = [name for name, _ in self.named_children()]
        for i, name in enumerate(self._places):
            if name not in order:
                order.insert(order.index(self._places[i - 1]) + 1 if i else 0, name)
        return order

    def _check_exists(self, name: str) -> None:
        if name not in (order := self.block_order()):
            raise BlockError(f"block: there is no block {name!r}; there are: {', '.join(order) or 'none'}", name)

    def _rebuild(self, blocks: dict[str, Block], changed: str) -> None:
        flow = Flow((BATCH, *self.input_shape), dtypes.float32 if self.tokens is None else dtypes.int64, self.tokens)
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
                        f"Mend it first, or take it out and run its cell again after this one: "
                        f"%gpulab block {error.block} --remove"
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
