"""Batches of sequences that differ in length."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from gpulab.errors import missing_names
from gpulab.ops.creation import as_tensor, tensor
from gpulab.ops.joining import cat
from gpulab.tensors.tensor import Tensor


def pad_sequence(
    sequences: Iterable[Any], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    """Stacks tensors of shape [length, ...] into [longest, batch, ...], or with `batch_first` [batch, longest, ...]."""
    parts = [as_tensor(each) for each in sequences]
    if not parts or not all(x.ndim and x.shape[1:] == parts[0].shape[1:] for x in parts):
        raise ValueError(f"pad_sequence: needs tensors that differ only in length, got {[x.shape for x in parts]}")
    if padding_side not in ("left", "right"):
        raise ValueError(f"pad_sequence: padding_side must be 'left' or 'right', got {padding_side!r}")
    lengths = np.array([len(x) for x in parts])
    steps = np.arange(lengths.max())[:, None] - (lengths.max() - lengths if padding_side == "left" else 0)
    rows = np.where((steps >= 0) & (steps < lengths), lengths.cumsum() - lengths + steps, lengths.sum())
    table = cat([*parts, parts[0].new_full((1, *parts[0].shape[1:]), padding_value)])
    return table[tensor(rows.T if batch_first else rows)]


def unpad_sequence(padded_sequences: Tensor, lengths: Any, batch_first: bool = False) -> list[Tensor]:
    """The sequences of a padded batch, each cut to its length."""
    sequences = padded_sequences.unbind(0 if batch_first else 1)
    return [x[:length] for x, length in zip(sequences, np.asarray(lengths).tolist(), strict=True)]


if not TYPE_CHECKING:
    __getattr__ = missing_names(globals())
