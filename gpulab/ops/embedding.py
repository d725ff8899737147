"""Vectors for whole numbers: rows of a table, or one-hot."""

from __future__ import annotations

from gpulab import dtypes
from gpulab.graph import needs_gradient
from gpulab.ops.creation import arange, as_tensor, ones, zeros
from gpulab.ops.elementwise.operators import where
from gpulab.ops.indexing.lookup import as_indices, checked, take_rows
from gpulab.tensors.tensor import Tensor


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` that the integers in `input` name. Row `padding_idx` gets no gradient.

    Those rows are first shortened to `max_norm`, in `weight` itself. `scale_grad_by_freq` divides a row's gradient by
    how often the input names it. The gradient is a dense tensor whatever `sparse` says.
    """
    input, weight = as_indices("embedding", input), as_tensor(weight)
    if weight.ndim != 2 or (padding_idx is not None and not -len(weight) <= padding_idx < len(weight)):
        raise ValueError(f"embedding: needs a matrix that has row padding_idx={padding_idx}, got {weight.shape}")
    ids = input.reshape(input.numel())
    if max_norm is not None:
        table = weight.detach()
        rows = take_rows("embedding", table, ids)
        norms = rows.float().norm(norm_type, 1, keepdim=True)
        table[ids] = (rows * where(norms > max_norm, max_norm / (norms + 1e-7), 1.0)).to(table.dtype)
    out = take_rows("embedding", weight, ids, None if padding_idx is None else padding_idx % len(weight))
    if scale_grad_by_freq and needs_gradient(weight):
        counts = zeros(len(weight), dtype=dtypes.int32).scatter_add(0, ids, ones(len(ids), dtype=dtypes.int32))
        out = out.detach() + (out - out.detach()) / counts[ids].unsqueeze(1)  # the same values, with a gentler slope
    return out.reshape(*input.shape, weight.shape[1])


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """An int64 tensor with a new last axis, which is 1 at each label and 0 elsewhere.

    Without `num_classes` it waits for the device, to read the largest label.
    """
    labels = as_indices("one_hot", tensor)
    if num_classes == -1:
        if not labels.numel():
            raise ValueError("one_hot: there are no labels to tell num_classes from")
        num_classes = max(labels.amax().item(), 0) + 1
    return (checked("one_hot", labels, num_classes).unsqueeze(-1) == arange(num_classes)).long()
