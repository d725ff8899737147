"""The constants that `tune` found best for a user's kernel, and which of them serve a call."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gpulab.tuning import store


@dataclass(frozen=True)
class Choice:
    """The best constants for calls with this `signature`. If `general`, they proved right at awkward sizes too."""

    signature: str
    elements: int
    general: bool
    constants: dict[str, Any]


def load(path: Path) -> list[Choice]:
    return [Choice(**record) for record in store.load(path)]


def save(path: Path, choices: list[Choice]) -> bool:
    return store.save(path, [asdict(choice) for choice in choices])


def merged(choices: list[Choice]) -> list[Choice]:
    """The latest for each signature. One that holds for its own call alone leaves a general one to the other sizes."""
    kept: list[Choice] = []
    for choice in choices:
        kept = [each for each in kept if each.signature != choice.signature or each.general > choice.general]
        kept.append(choice)
    return kept


def nearest(choices: list[Choice], signature: str, elements: int, any_size: bool) -> Choice | None:
    """The choice for this very call or, with `any_size`, the general one that was tuned nearest its size."""
    exact = [choice for choice in reversed(choices) if choice.signature == signature]
    general = [choice for choice in choices if choice.general and any_size]
    return min(exact or general, key=lambda choice: abs(math.log((1 + choice.elements) / (1 + elements))), default=None)
