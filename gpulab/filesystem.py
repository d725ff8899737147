"""Files that one process replaces while others read them."""

from __future__ import annotations

import glob
import os
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

# Windows refuses to move a file that a reader or a virus scanner has open, and to open one that is being replaced.
_PAUSES = [0.005] * 1000 if sys.platform == "win32" else []  # seconds


def once_free(action: Callable[[], T]) -> T:
    """Calls `action` as soon as no other process stands in the way of its files."""
    for pause in _PAUSES:
        try:
            return action()
        except PermissionError:
            time.sleep(pause)
    return action()


def move(source: Path, target: Path) -> None:
    """Renames a file or a folder in one step, over the file that may be there."""
    once_free(lambda: source.replace(target))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a name to write to, which then takes the place of `path` in one step, even if the power fails."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file")
    # A whole folder, because safetensors puts a temporary file of its own beside the one that it is given. Not one
    # from `tempfile`: on Windows the file would keep that folder's permissions, which shut out all other users.
    folder = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    folder.mkdir(parents=True)
    try:
        (partial := folder / path.name).touch()
        mode = (path if path.exists() else partial).stat().st_mode
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        move(partial, path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_partials(path: Path) -> None:
    """Clears away what killed writers of `path` left. The caller is now its only writer."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        shutil.rmtree(partial)
