"""The constants that `tune` found best, in one file for each kernel and device."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import platformdirs

from gpulab.runtime.vulkan import DeviceInfo

VERSION = 1


@dataclass(frozen=True)
class Choice:
    """The best constants for calls with this `signature`. If `general`, they proved right at awkward sizes too."""

    signature: str
    elements: int
    general: bool
    constants: dict[str, Any]


def path_for(text: str, info: DeviceInfo) -> Path:
    device = info.name, info.driver, sorted(info.features), info.threads, info.shared_bytes, info.subgroup_size
    return platformdirs.user_cache_path("gpulab") / "tuned" / f"{_digest([text, device])[:32]}.json"


def load(path: Path) -> list[Choice]:
    """What the file holds; nothing if it is missing, damaged, another kernel's or of another version."""
    try:
        stored = json.loads(path.read_bytes())
        if (stored["version"], stored["digest"]) == (VERSION, _digest([path.name, stored["choices"]])):
            return [Choice(**choice) for choice in stored["choices"]]
    except (OSError, ValueError, TypeError, KeyError):
        pass
    return []


def save(path: Path, choices: list[Choice]) -> bool:
    """Replaces the file at one stroke, so that no other process reads half of it. Says whether that worked."""
    listed = [asdict(choice) for choice in choices]
    text = json.dumps({"version": VERSION, "choices": listed, "digest": _digest([path.name, listed])}, indent=1)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (draft := Path(folder) / path.name).write_text(text, encoding="utf-8")
            os.replace(draft, path)
        return True
    return False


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


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
