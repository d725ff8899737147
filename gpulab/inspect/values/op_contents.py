"""What `gl.values` kept, in the form that an `Inspection` reads."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gpulab.errors import type_name
from gpulab.inspect.model.recipe import Recipe
from gpulab.inspect.values.contents import Contents, Key
from gpulab.inspect.values.fingerprint import Fingerprint
from gpulab.inspect.values.keeping import Values
from gpulab.inspect.values.statistics import describe_all
from gpulab.tensors.tensor import Tensor

OP, GRADIENT, ATTENTION = "op", "op gradient", "attention"


class OpContents(Contents):
    """The kinds are op, "op gradient" and attention, and the names are the ops' labels.

    `tokens` name the queries and keys of attention: a list for the first example, or a list for each. `keys` are
    the keys' own, where they differ.
    """

    def __init__(self, seen: Values, tokens: Any = None, keys: Any = None) -> None:
        self.seen, self.recipe = seen, Recipe()
        self._tokens = _by_example(tokens), _by_example(tokens if keys is None else keys)
        self.refresh()
        if not self:
            raise ValueError(f"inspect: gl.values kept nothing. {seen.caveat}".rstrip())

    def refresh(self) -> None:
        self.ops = {op.label: op for op in self.seen.ops if op.is_kept}
        found = self._gather(False)
        distinct = list(dict.fromkeys(found.values()))
        described = dict(zip(distinct, describe_all(distinct), strict=True))
        self.statistics = {key: described[x] for key, x in found.items()}
        self.fingerprint = self._fingerprint_now()

    def _gather(self, with_probe_step: bool) -> dict[Key, Tensor]:
        ops = self.ops.values()
        found = {(OP, op.label): op.value for op in ops}
        found |= {(GRADIENT, op.label): op.grad for op in ops if op.grad is not None}
        return found | {(ATTENTION, op.label): op.value for op in ops if op.is_attention}

    def _fingerprint_now(self) -> Fingerprint:
        return Fingerprint.of(None, [x for op in self.seen.ops if op.is_kept for x in (op.value, op.grad)])

    @property
    def caveat(self) -> str:
        return self.seen.caveat

    def most_telling(self) -> Key:
        """Where non-finite values begin; with none, the first attention if there are tokens, or else the first op."""
        values, gradients, attention = ([key for key in self if key[0] == kind] for kind in (OP, GRADIENT, ATTENTION))
        broken = [key for key in [*values, *reversed(gradients)] if self.statistics[key].is_broken]
        return [*broken, *(attention if any(self._tokens) else ()), *values][0]

    def gradient_key(self, key: Key) -> Key | None:
        return (GRADIENT, key[1]) if key[0] != GRADIENT and (GRADIENT, key[1]) in self else None

    @property
    def has_tokens(self) -> bool:
        return any(self._tokens)

    def tokens(self, example: int, queries: int, keys: int) -> list[list[str] | None]:
        """The names of the queries and of the keys, each if it has as many as that."""
        own = [each[example] if example < len(each) else [] for each in self._tokens]
        return [names if len(names) == count else None for names, count in zip(own, (queries, keys), strict=True)]


def _by_example(tokens: Any) -> list[list[str]]:
    if tokens is None:
        return []
    if isinstance(tokens, str) or not isinstance(tokens, Iterable):
        raise TypeError(f"inspect: tokens are a list of words, or a list for each example, not a {type_name(tokens)}")
    listed: Any = tokens.tolist() if hasattr(tokens, "tolist") else list(tokens)
    is_nested = all(isinstance(each, (list, tuple)) for each in listed)
    return [list(map(str, example)) for example in (listed if is_nested else [listed])]
