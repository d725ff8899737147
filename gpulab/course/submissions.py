"""Finds who handed in which files."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

_NOTEBOOK = re.compile(r"\.ipynb(\.txt|\.json)?$", re.IGNORECASE)  # browsers add an ending to a download
_IN_ITS_PLACE = re.compile(r"\.(zip|7z|rar|tar|tar\.gz|tgz|pdf|html)$", re.IGNORECASE)


class Submission(NamedTuple):
    student: str
    notebooks: list[Path]
    others: list[Path]


def find_submissions(folder: Path) -> list[Submission]:
    """One for each name. An archive, an export or a folder without notebooks is one too, so that nobody is missed."""
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no folder {folder}")

    def is_meant(path: Path) -> bool:
        return not any(part.startswith(".") or part == "__MACOSX" for part in path.relative_to(folder).parts)

    files: dict[str, list[Path]] = defaultdict(list)
    for entry in sorted(filter(is_meant, folder.iterdir())):
        if entry.is_dir():
            files[_readable(entry.name)] += sorted(filter(Path.is_file, filter(is_meant, entry.rglob("*"))))
        elif ending := _NOTEBOOK.search(entry.name) or _IN_ITS_PLACE.search(entry.name):
            files[_readable(entry.name[: ending.start()])].append(entry)
    found = []
    for student in sorted(files, key=lambda name: (unicodedata.normalize("NFD", name).casefold(), name)):
        notebooks = [path for path in files[student] if _NOTEBOOK.search(path.name) and path.is_file()]
        found.append(Submission(student, notebooks, [path for path in files[student] if path not in notebooks]))
    if not any(each.notebooks for each in found):
        raise FileNotFoundError(f"{folder} has no notebooks; it needs one, or a folder of them, for each student")
    return found


def _readable(name: str) -> str:
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="replace"))  # macOS keeps accents apart
