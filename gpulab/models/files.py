"""The files of a checkpoint, from a folder or the Hugging Face hub."""

from __future__ import annotations

import importlib
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

_INDEX, _WEIGHTS = "model.safetensors.index.json", "model.safetensors"


def optional(package: str) -> Any:
    """A package of the `models` extra."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(f'this needs the package {package}: pip install "gpulab[models]"') from error


class Checkpoint:
    """Finds files by name. From the hub each is fetched when it is first asked for, so a refused model costs little."""

    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name, self.revision = os.fspath(name_or_folder), revision
        folder = Path(self.name).expanduser()
        self.folder = folder if folder.is_dir() else None
        could_be_name = isinstance(name_or_folder, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", self.name)
        if self.folder is None and (folder.exists() or not could_be_name):
            raise FileNotFoundError(f"from_pretrained: {self.name} is not a folder")

    def find(self, file: str) -> Path | None:
        if self.folder is not None:
            return self.folder / file if (self.folder / file).is_file() else None
        hub, errors = optional("huggingface_hub"), optional("huggingface_hub.errors")
        try:
            return Path(hub.hf_hub_download(self.name, file, revision=self.revision))
        except errors.LocalEntryNotFoundError as error:
            # A failed connection must not pass for a missing file. Mirrors answer 404, and the cache remembers.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if status != 404 and hub.try_to_load_from_cache(self.name, file, revision=self.revision) is None:
                raise
        except errors.EntryNotFoundError:
            pass
        return None

    def need(self, file: str) -> Path:
        if (path := self.find(file)) is None:
            raise FileNotFoundError(f"from_pretrained: {self.name} has no {file}")
        return path

    def text(self, file: str) -> str | None:
        path = self.find(file)
        return path.read_text(encoding="utf-8-sig") if path else None

    def settings(self, file: str) -> dict[str, Any]:
        """A JSON file's contents, or nothing if there is no such file."""
        path = self.find(file)
        try:
            contents = json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise ValueError(f"from_pretrained: {file} of {self.name} is not JSON: {error}") from None
        if not isinstance(contents, dict):
            raise ValueError(f"from_pretrained: {file} of {self.name} does not hold named settings")
        return contents


class Weights:
    """The tensors of one safetensors file or of its shards. Each is read when it is asked for."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        shards = (
            [] if checkpoint.find(_WEIGHTS) else sorted({*checkpoint.settings(_INDEX).get("weight_map", {}).values()})
        )
        self._files: dict[str, Any] = {}
        for shard in shards or [_WEIGHTS]:
            if Path(shard).name != shard:
                raise ValueError(f"from_pretrained: {_INDEX} names {shard}, which is outside the checkpoint")
            try:
                file = safe_open(checkpoint.need(shard), "np")
            except SafetensorError as error:
                raise ValueError(f"from_pretrained: {shard} of {checkpoint.name} is damaged: {error}") from None
            self._files |= dict.fromkeys(file.keys(), file)
        self.names = list(self._files)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._files[name].get_slice(name).get_shape())

    def read(self, name: str) -> np.ndarray:
        if (kind := self._files[name].get_slice(name).get_dtype()) not in ("F32", "F16", "BF16"):
            raise NotImplementedError(
                f"from_pretrained: {name} is {kind}; weights must be float32, float16 or bfloat16"
            )
        return self._files[name].get_tensor(name)
