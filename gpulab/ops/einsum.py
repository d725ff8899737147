"""Sums of products over named axes, as batched matmuls on views of the operands."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpulab import dtypes
from gpulab.ops.matmul.linear import matmul
from gpulab.tensors.tensor import Tensor, axis_index

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
_EQUATION = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")

Label = str | int  # a letter, or the place of an axis of the ellipsis counted from its end


class _Named(NamedTuple):
    tensor: Tensor
    labels: list[Label]

    def size(self, labels: Sequence[Label]) -> int:
        return math.prod(self.tensor.shape[self.labels.index(label)] for label in labels)

    def stride(self, label: Label) -> int:
        return self.tensor.strides[self.labels.index(label)]

    def in_memory_order(self, labels: set[Label]) -> list[Label]:
        return sorted((label for label in self.labels if label in labels), key=self.stride, reverse=True)

    def arranged(self, *groups: Sequence[Label]) -> Tensor:
        """With one axis for each group of labels. A label that it lacks counts as an axis of size one."""
        own = [[label for label in group if label in self.labels] for group in groups]
        order = [self.labels.index(label) for group in own for label in group]
        x = self.tensor if order == sorted(order) else self.tensor.permute(order)
        shape = tuple(map(self.size, own))
        return x if shape == x.shape else x.reshape(shape)


def _labels(term: str, spare: int) -> list[Label]:
    before, dots, after = term.partition("...")
    return [*before, *(range(-spare, 0) if dots else ()), *after]


@functools.lru_cache(maxsize=1024)
def _parse(equation: str, ranks: tuple[int, ...]) -> tuple[list[list[Label]], list[Label]]:
    """The labels of each operand and of the result."""
    if not (match := _EQUATION.fullmatch(equation.replace(" ", ""))):
        raise ValueError(f"einsum: {equation!r} is no equation of letters, commas, '...' and '->'")
    terms = match[1].split(",")
    spares = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=False)]
    inputs = list(map(_labels, terms, spares))
    if len(terms) != len(ranks) or tuple(map(len, inputs)) != ranks:
        raise ValueError(f"einsum: {equation!r} does not fit operands with {', '.join(map(str, ranks))} axes")
    counts = Counter(filter(str.isalpha, match[1]))
    implied = "..." + "".join(sorted(letter for letter in counts if counts[letter] == 1))
    output = _labels(implied if match[2] is None else match[2], max(spares))
    if len(set(output)) < len(output) or not set(output) <= set().union(*inputs):
        raise ValueError(f"einsum: each letter of the result must come once, and from an operand, in {equation!r}")
    return inputs, output


def _simplified(x: Tensor, labels: list[Label]) -> _Named:
    """With a repeated label's diagonal taken, and without axes of size one, which broadcast."""
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        first, second = [axis for axis, label in enumerate(labels) if label == repeated][:2]
        if x.shape[first] != x.shape[second]:
            raise ValueError(f"einsum: {repeated!r} is repeated over axes of different sizes in shape {x.shape}")
        x, labels = (
            x.diagonal(0, first, second),
            [*labels[:first], *labels[first + 1 : second], *labels[second + 1 :], repeated],
        )
    kept = [label for label, size in zip(labels, x.shape, strict=True) if size != 1]
    return _Named(x.squeeze() if len(kept) < len(labels) else x, kept)


def _summed(x: _Named, needed: set[Label]) -> _Named:
    axes = [axis for axis, label in enumerate(x.labels) if label not in needed]
    kept = [label for label in x.labels if label in needed]
    return _Named(x.tensor.sum(axes, dtype=x.tensor.dtype), kept) if axes else x


def _matrix_axis(x: _Named, own: set[Label], other_size: int) -> tuple[list[Label], list[Label]]:
    """Splits an operand's own labels into batch axes and its matrices' axis.

    Axes that do not lie together join only by a copy. The outer ones become batches instead, unless the matrices would
    be so small that the other operand's gradient, which is made for each batch, would outgrow that copy.
    """
    labels = x.in_memory_order(own)
    start = len(labels) - 1
    while start > 0 and x.stride(labels[start - 1]) == x.stride(labels[start]) * x.size([labels[start]]):
        start -= 1
    return (labels[:start], labels[start:]) if x.size(labels[start:]) >= max(other_size, 64) else ([], labels)


def _contracted(a: _Named, b: _Named, needed: set[Label]) -> _Named:
    a, b = _summed(a, needed | set(b.labels)), _summed(b, needed | set(a.labels))
    shared = set(a.labels) & set(b.labels)
    only_a, only_b = set(a.labels) - shared, set(b.labels) - shared
    if not (shared - needed and (only_a or only_b) and a.tensor.dtype.is_floating_point):  # no matrix to speak of
        labels = [*a.labels, *(label for label in b.labels if label in only_b)]
        left, right = (x.arranged(*([label] for label in labels)) for x in (a, b))
        return _summed(_Named(left * right, labels), needed)
    inner = max(a, b, key=lambda x: x.tensor.numel()).in_memory_order(shared - needed)
    outer_a, rows = _matrix_axis(a, only_a, b.size(list(only_b)))
    outer_b, columns = _matrix_axis(b, only_b, a.size(list(only_a)))
    batch = [*(label for label in a.labels if label in shared & needed), *outer_a, *outer_b]
    singly = [[label] for label in batch]
    out = matmul(a.arranged(*singly, rows, inner), b.arranged(*singly, inner, columns))
    shape = (*out.shape[:-2], *(a.size([label]) for label in rows), *(b.size([label]) for label in columns))
    return _Named(out if shape == out.shape else out.reshape(shape), [*batch, *rows, *columns])


def contract(op: str, tensors: Sequence[Tensor], inputs: Sequence[list[Label]], output: list[Label]) -> Tensor:
    """Multiplies the operands two at a time, and sums over the labels that are not in `output`."""
    if not all(x.dtype.is_floating_point for x in tensors):
        dtype = functools.reduce(dtypes.promote, [x.dtype for x in tensors])
        tensors = [x.to(dtype) for x in tensors]
    terms = list(map(_simplified, tensors, inputs))
    sizes: dict[Label, int] = {}
    for x in terms:
        for label, size in zip(x.labels, x.tensor.shape, strict=True):
            if sizes.setdefault(label, size) != size:
                raise ValueError(f"{op}: shapes {[x.shape for x in tensors]} pair sizes {sizes[label]} and {size}")

    def needed_after(pair: tuple[int, ...]) -> set[Label]:
        return set(output).union(*(x.labels for i, x in enumerate(terms) if i not in pair))

    def result_size(pair: tuple[int, ...]) -> int:
        return math.prod(
            sizes[label] for label in needed_after(pair) & {*terms[pair[0]].labels, *terms[pair[1]].labels}
        )

    def last_place(x: _Named) -> list[int]:
        return sorted((output.index(label) for label in x.labels if label in output), reverse=True)

    while len(terms) > 1:
        pair = min(itertools.combinations(range(len(terms)), 2), key=result_size)
        a, b = sorted((terms[i] for i in pair), key=last_place)  # so that the result lies in the order asked for
        terms = [_contracted(a, b, needed_after(pair)), *(x for i, x in enumerate(terms) if i not in pair)]
    return _summed(terms[0], set(output)).arranged(*([label] for label in output))


def einsum(equation: str, *operands: Tensor | Sequence[Tensor]) -> Tensor:
    """A sum of products in Einstein's notation, as in `einsum("bij,bjk->bik", a, b)`.

    Of several operands, the two with the smallest result are multiplied first.
    """
    tensors: Any = operands[0] if len(operands) == 1 and isinstance(operands[0], (tuple, list)) else operands
    return contract("einsum", tensors, *_parse(equation, tuple(x.ndim for x in tensors)))


def tensordot(a: Tensor, b: Tensor, dims: int | Sequence[Sequence[int]] = 2) -> Tensor:
    """Sums products over a's last `dims` axes and b's first, or over two lists of axes."""
    ours, theirs = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    left: list[Label] = list(range(a.ndim))
    right: list[Label] = list(range(a.ndim, a.ndim + b.ndim))
    if len(ours) != len(theirs) or len(ours) > min(a.ndim, b.ndim):
        raise ValueError(f"tensordot: cannot pair axes {dims} of shapes {a.shape} and {b.shape}")
    for own, other in zip(ours, theirs, strict=True):
        right[axis_index("tensordot", other, b.shape)] = axis_index("tensordot", own, a.shape)
    return contract(
        "tensordot", (a, b), (left, right), [each for each in left + right if (left + right).count(each) == 1]
    )
