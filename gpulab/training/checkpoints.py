"""A folder that holds all that a training run needs to go on."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from gpulab.autograd.scaling import loss_scale
from gpulab.ops.creation import tensor
from gpulab.runtime import device as runtime
from gpulab.training import files
from gpulab.training.callbacks import Progress
from gpulab.training.history import SERIES

VERSION = 1
FILE = "checkpoint.safetensors"
_PER_STEP = ("loss", "accuracy")


class CheckpointError(ValueError):
    """A checkpoint is damaged, in use, or from another run. The model is as it was."""


class Checkpoint:
    """Holds the folder's lock while it is entered. `settings` must be equal for a run to resume."""

    def __init__(self, folder: str | os.PathLike[str], settings: dict[str, Any]) -> None:
        self.folder, self.settings = Path(folder).expanduser().absolute(), settings
        self.path = self.folder / FILE
        self._lock = filelock.FileLock(self.folder / ".lock", timeout=0)

    def __enter__(self) -> Checkpoint:
        if self.folder.is_file():
            raise CheckpointError(f"fit: checkpoint= names a folder, but {self.folder} is a file")
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise CheckpointError(f"fit: another run is using the checkpoint folder {self.folder}") from None
        files.remove_partials(self.path)
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def save(self, progress: Progress, schedule: Any, position: dict[str, Any]) -> None:
        history = {name: getattr(progress.history, name) for name in SERIES}
        history |= {name: np.array(history[name], np.float32) for name in _PER_STEP}
        scaling = runtime.current().residents.get("loss_scale")
        state = {
            "checkpoint_version": VERSION,
            "settings": self.settings,
            "position": position,
            "model": progress.model,
            "optimizer": progress.optimizer,
            "schedule": schedule,
            "loss_scale": scaling and [scaling.scale, scaling.good_steps],
            "history": history | {"seconds": progress.history.seconds},
        }
        files.save(state, self.path)

    def restore(self, progress: Progress, schedule: Any) -> dict[str, Any] | None:
        """Loads everything, and returns the position; or returns None if nothing has been saved yet."""
        if not self.path.exists():
            return None
        try:
            state = files.load(self.path, numpy=True)
            self._check(state, progress)
            progress.optimizer.load_state_dict(state["optimizer"])
        except ValueError as error:
            raise CheckpointError(
                f"fit: cannot resume from {self.path}: {error}. To start afresh, delete it or name another folder."
            ) from None
        progress.model.load_state_dict(state["model"])
        if schedule is not None:
            schedule.load_state_dict(state["schedule"])
        if state["loss_scale"]:
            for own, saved in zip((loss_scale().scale, loss_scale().good_steps), state["loss_scale"], strict=True):
                own.copy_(tensor(saved))
        for name, values in state["history"].items():
            setattr(progress.history, name, values.tolist() if name in _PER_STEP else values)
        return state["position"]

    def _check(self, state: Any, progress: Progress) -> None:
        version = state.get("checkpoint_version") if isinstance(state, dict) else None
        if version != VERSION:
            raise ValueError(f"it has format {version}, not {VERSION}" if version else "it is no checkpoint")
        saved = state["settings"] | {name: f"{x.dtype.name} {x.shape}" for name, x in state["model"].items()}
        own = {name: value for name, value in self.settings.items() if name in saved}  # a later release may have more
        own |= {name: f"{x.dtype.name} {x.shape}" for name, x in progress.model.state_dict().items()}
        problems = [
            f"{name} was {saved.get(name, 'absent')} and is now {own.get(name, 'absent')}"
            for name in saved | own
            if saved.get(name) != own.get(name)
        ]
        if problems:
            raise ValueError("; ".join(problems[:6]) + f"; and {len(problems) - 6} more" * (len(problems) > 6))
