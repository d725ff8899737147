"""What makes a run the one that wrote a checkpoint."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gpulab import dtypes
from gpulab.nn.module import stored_settings
from gpulab.tensors.tensor import Tensor
from gpulab.training.callbacks import Progress
from gpulab.training.fingerprints import Describer, checksum, type_and_shape
from gpulab.training.notes import Versions, weight_versions
from gpulab.training.sources import ArraySource, Source

_MOST_SHOWN = 4


@dataclass
class _Left:
    """How this process's last run with a folder left things. What a run itself changed is no sign of another run."""

    parts: dict[str, str] = field(default_factory=dict)
    groups: list[dict[str, Any]] = field(default_factory=list)
    versions: Versions = field(default_factory=dict)


_left: dict[Path, _Left] = {}


class Identity:
    """A run's `settings`, the layers, the code and values that its `things` depend on, and the optimiser's options."""

    def __init__(self, progress: Progress, source: Source, settings: dict[str, Any], things: dict[str, Any]) -> None:
        self.model, self.optimizer, self.source = progress.model, progress.optimizer, source
        layers = {f"layer {name}" if name else "the model": layer for name, layer in self.model.named_modules()}
        self._things = dict(reversed(layers.items())) | things  # inner layers first, so that each goes by its path
        learned = [x for group in self.optimizer.param_groups for x in group["params"]]
        given = stored_settings(self.model)
        self._describer = Describer([*(x for key, x in self.model.state_dict().items() if key not in given), *learned])
        self.stored: dict[str, Any] = {
            "settings": settings,
            "layers": {name: type(layer).__name__ for name, layer in layers.items()},
            "parts": self._describer.describe(self._things),
            "groups": _options(self.optimizer.param_groups),
        }

    def take_up(self, path: Path, state: dict[str, Any]) -> None:
        """Becomes the run of a loaded checkpoint, or raises ValueError with what differs."""
        left = _left.get(path, _Left())
        state["model"] = {key: x.numpy() for key, x in stored_settings(self.model).items()} | state["model"]
        problems = list(dict.fromkeys(self._differences(state, left)))
        if problems:
            more = len(problems) - _MOST_SHOWN
            raise ValueError("; ".join(problems[:_MOST_SHOWN]) + f"; and {more} more" * (more > 0))
        was_written = any(left.versions.get(key, now) != now for key, now in weight_versions(self.model).items())
        if was_written and not _holds(self.model.state_dict(), state["model"]):
            raise ValueError("the model was trained or changed after that run, and resuming would take that back")
        self.stored["parts"] |= state.get("parts", {})
        self.stored["groups"] = state.get("groups", self.stored["groups"])

    def leave(self, path: Path) -> None:
        versions = _left.get(path, _Left()).versions | weight_versions(self.model)
        _left[path] = _Left(self._describer.describe(self._things), _options(self.optimizer.param_groups), versions)

    def _differences(self, state: dict[str, Any], left: _Left) -> Iterator[str]:
        own, layers = self.stored, self.stored["layers"]
        settings = own["settings"] | (_version_1_data(self.source) if state["checkpoint_version"] == 1 else {})
        # A later release may have more settings and parts, so only those that both have are compared.
        yield from _compare(state["settings"], settings, state["settings"])
        yield from _compare(saved := state.get("layers", layers), layers, saved | layers)
        saved, weights = _layouts(state["model"]), _layouts(self.model.state_dict())
        yield from _compare(saved, weights, saved | weights)
        saved = state.get("parts", {})
        moved = {name: now for name, now in own["parts"].items() if name in saved and now != left.parts.get(name)}
        yield from _compare(saved, moved, moved)
        if "groups" in state:
            known = state["groups"], _options(state["optimizer"]["param_groups"]), left.groups
            for number, group in enumerate(own["groups"]):
                had = [groups[number] for groups in known if number < len(groups)]
                changed = {name: x for name, x in group.items() if all(each.get(name, x) != x for each in had)}
                yield from _compare(had[0], changed, changed) if had else ()


def _compare(saved: Mapping[str, Any], own: Mapping[str, Any], names: Mapping[str, Any]) -> Iterator[str]:
    for name in names:
        if (before := saved.get(name, "absent")) != (now := own.get(name, "absent")):
            is_checksum = "checksum" in f"{name} {now}" or "its code in" in name
            yield f"{name} differs" if is_checksum else f"{name} was {before} and is now {now}"


def _options(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{name: value for name, value in group.items() if name != "params"} for group in groups]


def _layouts(weights: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: type_and_shape(x.dtype if isinstance(x, Tensor) else dtypes.from_numpy(x.dtype), x.shape)
        for name, x in weights.items()
    }


def _holds(own: Mapping[str, Tensor], saved: Mapping[str, np.ndarray]) -> bool:
    return all(checksum(x) == checksum(saved[name]) for name, x in own.items())


def _version_1_data(source: Source) -> dict[str, Any]:
    """Version 1 had only int32 for whole numbers, and took its checksum of a sample of the rows."""
    if not isinstance(source, ArraySource):
        return {}
    rows = (np.arange(source.count) if source.examples is None else source.examples)[:: max(source.count // 64, 1)]
    total, shapes = 0, []
    for column in source.columns:
        dtype = dtypes.int32 if column.dtype.is_integer else column.dtype
        total = zlib.crc32(np.asarray(column.values[rows]).astype(dtype.numpy).tobytes(), total)
        shapes.append(f"{dtype.name} {(source.count, *column.values.shape[1:])}")
    return {"data": shapes, "the data's checksum": total}
