"""`attempts/`: where a folder's earlier runs are kept, and how one comes back if its successor came to nothing."""

from __future__ import annotations

import itertools
import shutil
from pathlib import Path

from gpulab.filesystem import move
from gpulab.runs import curves, record
from gpulab.runs.record import Run
from gpulab.training.files import FormatError

FOLDER = "attempts"
RECORD_FILES = (record.TRACE, record.REPORT, record.LOG, record.NOTEBOOK, curves.FOLDER, record.FILE)


class TakenBackError(Exception):
    """An attempt came to nothing, and the run before it has its place again. `kept_in` has the attempt's record."""

    def __init__(self, attempt: Run, kept_in: Path | None) -> None:
        super().__init__(attempt.error or attempt.status)
        self.attempt, self.kept_in = attempt, kept_in


def shelve(folder: Path, everything: bool = False) -> Path | None:
    """Moves the record, or all that the run left, to a new folder in `attempts/`, if there is any.

    `run.json` is copied, so that a reader finds one at every moment. The caller replaces it.
    """
    names = [path.name for path in folder.iterdir() if everything or path.name in RECORD_FILES]
    names = [name for name in names if name not in (FOLDER, record.lock_name("run"))]
    if not names:
        return None
    shelf = next(path for n in itertools.count(1) if not (path := folder / FOLDER / str(n)).exists())
    shelf.mkdir(parents=True)
    for name in names:
        (shutil.copy if name == record.FILE else move)(folder / name, shelf / name)
    return shelf


def is_refused(attempt: Run) -> bool:
    """Whether the folder's checkpoint would not go on with the attempt's settings."""
    return attempt.record.get("refused", False)


def take_back_if_futile(attempt: Run, shelf: Path) -> None:
    """Puts the shelved record back, and raises, if the attempt was refused or never got as far as that run's work."""
    try:
        earlier = record.open_run(shelf).record
    except (FileNotFoundError, FormatError):
        return
    work = "fits" if earlier["fits"] else "recorded"
    fell_short = earlier[work] and not attempt.record[work] and not attempt.record["fits"]
    if attempt.status == "finished" or not (fell_short or is_refused(attempt)):
        return
    own = shelve(attempt.folder)
    assert own is not None
    for name in RECORD_FILES:
        if (shelf / name).exists():
            move(shelf / name, attempt.folder / name)
    shelf.rmdir()
    move(own, shelf)
    if is_refused(attempt):
        shutil.rmtree(shelf)
        if not any(shelf.parent.iterdir()):
            shelf.parent.rmdir()
    raise TakenBackError(attempt, None if is_refused(attempt) else shelf)
