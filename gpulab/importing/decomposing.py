"""An op that the table lacks, as the ops that PyTorch's own decomposition of it calls."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch._decomp import decomposition_table
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from gpulab.importing.program import Value

if TYPE_CHECKING:
    from gpulab.importing.translating import Translator


class Unsupported(Exception):
    """Names what gpulab lacks."""


class Decomposer(TorchDispatchMode):
    """Runs an op on fake tensors, and adds each op that it turns into."""

    def __init__(self, translator: Translator, fakes: Any, given: Any) -> None:
        super().__init__()
        self.translator, self.fakes = translator, fakes
        self.values: dict[int, tuple[Any, Value]] = {}
        self._note(fakes, given)

    def _note(self, fakes: Any, given: Any) -> None:
        for fake, value in zip(pytree.tree_leaves(fakes), pytree.tree_leaves(given), strict=False):
            if isinstance(fake, torch.Tensor):
                self.values[id(fake)] = fake, value

    def _ours(self, fakes: Any) -> Any:
        def value_of(x: Any) -> Value:
            if id(x) not in self.values:  # a tensor that the decomposition spells out
                return self.translator.literal(getattr(x, "constant", x))
            return self.values[id(x)][1]

        return pytree.tree_map_only(torch.Tensor, value_of, fakes)

    def run(self, op: Any) -> Any:
        is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")
        function = op.decompose if is_composite else decomposition_table.get(op)
        if function is None:
            raise Unsupported(op.__name__.partition(".")[0])
        with self.translator.fake_mode, self:
            result = function(*self.fakes[0], **self.fakes[1])
        if result is NotImplemented:
            raise Unsupported(op.__name__.partition(".")[0])
        found = self._ours(result)
        return tuple(found) if isinstance(found, (list, tuple)) else found

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fakes = args, kwargs or {}
        result = op(*args, **fakes[1])
        if any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(result)) or "scalar" in op.__name__:
            self._note(result, self.translator.op(op, fakes, self._ours(fakes), result))
        return result
