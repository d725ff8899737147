"""`gl.save` and `gl.load`: tensors in safetensors files, and the nesting round them as JSON in the file's header."""

from __future__ import annotations

import glob
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from gpulab.ops.creation import tensor
from gpulab.tensors import transfer
from gpulab.tensors.tensor import Tensor

VERSION = 1


class FormatError(ValueError):
    """A file is damaged, is not what it should be, or comes from a newer gpulab."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a name to write to, which then takes the place of `path` in one step, even if the power fails."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file")
    path.parent.mkdir(parents=True, exist_ok=True)
    # A whole folder, because safetensors puts a temporary file of its own beside the one that it is given.
    with tempfile.TemporaryDirectory(".partial", f".{path.name}.", path.parent) as folder:
        (partial := Path(folder, path.name)).touch()
        mode = (path if path.exists() else partial).stat().st_mode
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        partial.replace(path)


def remove_partials(path: Path) -> None:
    """Clears away what killed writers of `path` left. The caller is now its only writer."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        shutil.rmtree(partial)


def save(obj: Any, path: str | os.PathLike[str]) -> None:
    """Writes a state dict as a safetensors file. An earlier file stays whole until the new one is.

    Takes a model or an optimiser, a tensor, or dicts, lists and tuples of tensors, arrays, numbers and text. PyTorch
    reads a model's file with `safetensors.torch.load_file`. Nothing is ever pickled.
    """
    arrays: dict[str, np.ndarray] = {}
    structure = json.dumps(_encode(obj, "", arrays))
    checksum = str(_checksum(structure, arrays))
    metadata = {"format": "pt", "gpulab_version": str(VERSION), "structure": structure, "checksum": checksum}
    with replacing(Path(path).expanduser().resolve()) as partial:
        safetensors.numpy.save_file(arrays, partial, metadata)


def load(path: str | os.PathLike[str], *, numpy: bool = False) -> Any:
    """Reads what `gl.save` wrote, or any safetensors file as a dict of tensors. It never runs code from the file.

    With `numpy=True` the tensors come as arrays, and the device is not used.
    """
    path = Path(path).expanduser()
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith((b"PK\x03\x04", b"\x80\x02\x8a")) and not start.endswith(b"{"):
        raise FormatError(
            f"load: {path} is a zip or a pickle, as torch.save writes, and gpulab never unpickles. "
            "Write it with safetensors.torch.save_file(model.state_dict(), path)."
        )
    try:
        with safetensors.safe_open(path, "numpy") as stored:
            metadata = stored.metadata() or {}
            arrays = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118  (it is no dict)
    except safetensors.SafetensorError as error:
        raise FormatError(f"load: {path} is truncated, or is no safetensors file ({error})") from None
    convert = (lambda array: array) if numpy else tensor
    if "gpulab_version" not in metadata and not {"structure", "checksum"} <= metadata.keys():
        return {name: convert(array) for name, array in arrays.items()}
    if (version := metadata.get("gpulab_version")) != str(VERSION):
        raise FormatError(f"load: {path} has format {version}, and this gpulab reads {VERSION}")
    if metadata.get("checksum") != str(_checksum(metadata.get("structure", ""), arrays)):
        raise FormatError(f"load: {path} is damaged: its contents do not match its checksum")
    return _decode(json.loads(metadata["structure"]), lambda name: convert(arrays[name]))


def _checksum(structure: str, arrays: Mapping[str, np.ndarray]) -> int:
    checksum = zlib.crc32(structure.encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {array.dtype.name} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return checksum


def _encode(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """JSON for a value. Its tensors go to `arrays` under their dotted names."""

    def inner(key: Any, item: Any) -> Any:
        return _encode(item, f"{name}.{key}" if name else str(key), arrays)

    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, (Tensor, np.ndarray)) or hasattr(value, "detach"):
        name = name or "tensor"
        while name in arrays or name == "__metadata__":
            name += "_"
        arrays[name] = _on_host(value, name)
        return {"tensor": name}
    if hasattr(value, "state_dict"):
        return _encode(value.state_dict(), name, arrays)
    if isinstance(value, Mapping):
        return {"dict": [[inner(key, key), inner(key, item)] for key, item in value.items()]}
    if isinstance(value, (list, tuple)):
        return {"tuple" if isinstance(value, tuple) else "list": [inner(*pair) for pair in enumerate(value)]}
    raise TypeError(f"save: {name or 'the object'} is a {type(value).__name__}, which only pickle could store")


def _on_host(value: Any, name: str) -> np.ndarray:
    if isinstance(value, Tensor):
        return transfer.download(value)
    if not isinstance(value, np.ndarray):  # PyTorch, whose bfloat16 arrives as float32
        array, dtype = transfer.as_array(value)
        value = array.astype(dtype.numpy) if dtype.name == "bfloat16" else array
    if value.dtype.kind not in "biuf" and value.dtype.name != "bfloat16":
        raise TypeError(f"save: {name} holds NumPy's {value.dtype}, not numbers")
    return np.asarray(value, value.dtype.newbyteorder("="), order="C")


def _decode(value: Any, fetch: Callable[[str], Any]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return fetch(content)
    if kind == "dict":
        return {_decode(key, fetch): _decode(item, fetch) for key, item in content}
    return (tuple if kind == "tuple" else list)(_decode(item, fetch) for item in content)
