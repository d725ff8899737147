"""What tuning found: one file for each kernel's text, device and driver, so a change to any of them starts afresh."""

from __future__ import annotations

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

import platformdirs

from gpulab.filesystem import replacing
from gpulab.runtime.vulkan.adapters import DeviceInfo

VERSION = 1

Record = dict[str, Any]


def path_for(text: str, info: DeviceInfo) -> Path:
    device = info.name, info.driver, sorted(info.features), info.threads, info.shared_bytes, info.subgroup_size
    return platformdirs.user_cache_path("gpulab") / "tuned" / f"{_digest([text, device])[:32]}.json"


def load(path: Path) -> list[Record]:
    """What the file holds; nothing if it is missing, damaged, another kernel's or of another version."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        stored = json.loads(path.read_bytes())
        if (stored["version"], stored["digest"]) == (VERSION, _digest([path.name, stored["choices"]])):
            return stored["choices"]
    return []


def save(path: Path, records: list[Record]) -> bool:
    """Replaces the file at one stroke, so that no other process reads half of it. Says whether that worked."""
    text = json.dumps({"version": VERSION, "choices": records, "digest": _digest([path.name, records])}, indent=1)
    with contextlib.suppress(OSError):
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8")
        return True
    return False


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
