"""What flows between layers: its shape and type, found without running them."""

from __future__ import annotations

from typing import Any, NamedTuple

from gpulab import dtypes, nn
from gpulab.dtypes import DType
from gpulab.errors import type_name
from gpulab.inspect.model.dry_run import dry_run
from gpulab.ops.creation import zeros
from gpulab.tensors.tensor import Shape, Tensor

BATCH = 3  # a size that hides no mistake by broadcasting


class Flow(NamedTuple):
    """A batch on its way through the network. `tokens` is the size of the vocabulary, if it holds tokens."""

    shape: Shape
    dtype: DType = dtypes.float32
    tokens: int | None = None

    def __str__(self) -> str:
        sizes = ["batch" if axis == 0 and size == BATCH else str(size) for axis, size in enumerate(self.shape)]
        return f"[{', '.join(sizes)}]" + ("" if self.dtype is dtypes.float32 else f" {self.dtype.name}")


def is_built_in(make: Any) -> bool:
    return str(getattr(make, "__module__", "")).startswith("gpulab.")


def probe(layer: nn.Module, flow: Flow) -> tuple[Flow, bool]:
    """What the layer makes of a flow, and whether that is the first item of a tuple."""

    def run() -> tuple[Flow, bool]:
        result = layer(zeros(flow.shape, dtype=flow.dtype))
        out = result[0] if isinstance(result, tuple) and result else result
        if not isinstance(out, Tensor):
            raise TypeError(f"a layer must return a tensor, or a tuple that begins with one, not {type_name(out)}")
        return Flow(out.shape, out.dtype, flow.tokens if out.dtype.is_integer else None), out is not result

    return dry_run(layer, run)
