"""`gl.save` and `gl.load`: tensors in safetensors files, and the nesting round them as JSON in the file's header."""

from __future__ import annotations

import json
import os
import pickle
import shutil
import tempfile
import zlib
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import safetensors
import safetensors.numpy

from gpulab import dtypes
from gpulab.errors import type_name
from gpulab.filesystem import replacing
from gpulab.ops.creation import tensor
from gpulab.tensors import transfer
from gpulab.tensors.devices import device
from gpulab.tensors.tensor import Tensor

File = str | os.PathLike[str] | IO[bytes]

VERSION = 2
# What version 2 added: each kind's class, and the ways to plain values and back. A file without any is version 1.
_SETTINGS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "arguments": (Namespace, vars, lambda fields: Namespace(**fields)),
    "namespace": (SimpleNamespace, vars, lambda fields: SimpleNamespace(**fields)),
    "set": (set, list, set),
    "path": (os.PathLike, os.fspath, Path),
    "dtype": (dtypes.DType, lambda dtype: dtype.name, dtypes.BY_NAME.__getitem__),
    "device": (device, str, device),
}


class FormatError(ValueError):
    """A file is damaged, is not what it should be, or comes from a newer gpulab."""


def save(obj: Any, f: File) -> None:
    """Writes a state dict as a safetensors file, whatever its name. An earlier file stays whole until the new one is.

    Takes a model or an optimiser, a tensor, or dicts, lists and tuples of tensors, arrays, numbers and text. PyTorch
    reads a model's file with `safetensors.torch.load_file`. Nothing is ever pickled.
    """
    arrays: dict[str, np.ndarray] = {}
    structure = json.dumps(_encode(obj, "", arrays))
    version = VERSION if any(f'{{"{kind}": ' in structure for kind in _SETTINGS) else 1
    checksum = str(_checksum(structure, arrays))
    metadata = {"format": "pt", "gpulab_version": str(version), "structure": structure, "checksum": checksum}
    if not isinstance(f, (str, os.PathLike)):
        f.write(safetensors.numpy.save(arrays, metadata))
        return
    with replacing(Path(f).expanduser().resolve()) as partial:
        safetensors.numpy.save_file(arrays, partial, metadata)


def load(f: File, map_location: Any = None, *, weights_only: bool | None = None, numpy: bool = False) -> Any:
    """Reads what `gl.save` wrote, any safetensors file, or with PyTorch installed, what `torch.save` wrote.

    It never runs code from the file, whatever `weights_only` says, and there is one device, whatever `map_location`
    says. With `numpy=True` the tensors come as arrays, and the device is not used.
    """
    convert: Callable[[np.ndarray], Any] = (lambda array: array) if numpy else tensor
    if isinstance(f, (str, os.PathLike)):
        return _read(Path(f).expanduser(), convert)
    with tempfile.TemporaryDirectory() as folder:  # safetensors gives a header only of a file with a name
        with (path := Path(folder, "stream")).open("wb") as file:
            shutil.copyfileobj(f, file)
        return _read(path, convert)


def _read(path: Path, convert: Callable[[np.ndarray], Any]) -> Any:
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith((b"PK\x03\x04", b"\x80\x02\x8a")) and not start.endswith(b"{"):
        return _read_pytorchs(path, convert)
    try:
        with safetensors.safe_open(path, "numpy") as stored:
            metadata = stored.metadata() or {}
            arrays = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118  (it is no dict)
    except safetensors.SafetensorError as error:
        raise FormatError(f"load: {path} is truncated, or is no safetensors file ({error})") from None
    if "gpulab_version" not in metadata and not {"structure", "checksum"} <= metadata.keys():
        return {name: convert(array) for name, array in arrays.items()}
    if (version := metadata.get("gpulab_version")) not in [str(known) for known in range(1, VERSION + 1)]:
        raise FormatError(f"load: {path} has format {version}, and this gpulab reads up to {VERSION}")
    if metadata.get("checksum") != str(_checksum(metadata.get("structure", ""), arrays)):
        raise FormatError(f"load: {path} is damaged: its contents do not match its checksum")
    return _decode(json.loads(metadata["structure"]), lambda name: convert(arrays[name]))


def _read_pytorchs(path: Path, convert: Callable[[np.ndarray], Any]) -> Any:
    try:
        import torch
    except ImportError:
        raise FormatError(
            f"load: {path} is a zip or a pickle, as torch.save writes, and reading that needs PyTorch. Install it, or "
            "write the file with safetensors.torch.save_file(model.state_dict(), path)"
        ) from None
    try:
        with torch.serialization.safe_globals([Namespace]):
            loaded = torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise FormatError(
            f"load: {path} holds objects that only running its code could make, such as a whole model. "
            "In PyTorch, save model.state_dict() instead"
        ) from error
    except (RuntimeError, EOFError, OSError) as error:
        raise FormatError(f"load: {path} is truncated, or is no file of torch.save's ({error})") from None

    def ours(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return convert(_on_host(value, "a tensor"))
        if isinstance(value, dict):
            return {key: ours(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return (list if isinstance(value, list) else tuple)(map(ours, value))
        return value

    return ours(loaded)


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
    for kind, (wanted, plain, _) in _SETTINGS.items():
        if isinstance(value, wanted):
            return {kind: _encode(plain(value), name, arrays)}
    raise TypeError(f"save: {name or 'the object'} is a {type_name(value)}, which only pickle could store")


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
    if kind in _SETTINGS:
        return _SETTINGS[kind][2](_decode(content, fetch))
    if kind == "dict":
        return {_decode(key, fetch): _decode(item, fetch) for key, item in content}
    return (tuple if kind == "tuple" else list)(_decode(item, fetch) for item in content)
