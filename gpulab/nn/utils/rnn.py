"""Batches of sequences that differ in length."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from gpulab.errors import missing_names
from gpulab.nn.packed import PackedSequence, reordered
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
    return _padded(parts, rows, batch_first, padding_value)


def _padded(parts: list[Tensor], rows: np.ndarray, batch_first: bool, padding_value: float) -> Tensor:
    """One gather of the parts' `rows`, by step and sequence. The row after their last is the padding."""
    table = cat([*parts, parts[0].new_full((1, *parts[0].shape[1:]), padding_value)])
    return table[tensor(rows.T if batch_first else rows)]


def unpad_sequence(padded_sequences: Tensor, lengths: Any, batch_first: bool = False) -> list[Tensor]:
    """The sequences of a padded batch, each cut to its length."""
    sequences = padded_sequences.unbind(0 if batch_first else 1)
    return [x[:length] for x, length in zip(sequences, np.asarray(lengths).tolist(), strict=True)]


def pack_padded_sequence(
    input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """A padded batch without its padding, for RNN, GRU and LSTM. Lengths that are a tensor are read from the device."""
    x, lengths = as_tensor(input), np.asarray(lengths, np.int64)
    x = x.transpose(0, 1) if batch_first else x
    if lengths.shape != x.shape[1:2] or not lengths.size or lengths.min() < 1 or lengths.max() > len(x):
        raise ValueError(
            f"pack_padded_sequence: needs a length from 1 to {len(x)} for each sequence of shape {tuple(input.shape)}, "
            f"got {lengths.tolist()}"
        )
    order = np.argsort(-lengths, kind="stable")
    if enforce_sorted and (np.diff(lengths) > 0).any():
        raise ValueError("pack_padded_sequence: the longest sequences must come first; or pass enforce_sorted=False")
    steps, places = np.nonzero(np.arange(lengths.max())[:, None] < lengths[order])
    indices = () if enforce_sorted else (tensor(order), tensor(order.argsort()))
    return PackedSequence(x[tensor(steps), tensor(order[places])], np.bincount(steps), *indices)


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """The padded batch, in the order that it had, and its lengths."""
    sizes, order = sequence.batch_sizes, sequence.unsorted_indices
    if total_length is not None and total_length < len(sizes):
        raise ValueError(f"pad_packed_sequence: total_length is {total_length}, but a sequence has {len(sizes)} steps")
    present = np.arange(sizes[0]) < np.pad(sizes, (0, (total_length or len(sizes)) - len(sizes)))[:, None]
    rows = np.where(present, present.cumsum().reshape(present.shape) - 1, sizes.sum())
    padded = _padded([sequence.data], rows, batch_first, padding_value)
    return reordered(padded, int(not batch_first), order), reordered(tensor(present.sum(0)), 0, order)


def pack_sequence(sequences: Iterable[Any], enforce_sorted: bool = True) -> PackedSequence:
    """Tensors of shape [length, ...], packed."""
    parts = list(sequences)
    return pack_padded_sequence(pad_sequence(parts), [len(x) for x in parts], enforce_sorted=enforce_sorted)


if not TYPE_CHECKING:
    __getattr__ = missing_names(globals())
