"""A folder that holds all that a training run needs to go on."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from gpulab.autograd.scaling import loss_scale
from gpulab.errors import DeviceError, ReleasedError
from gpulab.filesystem import remove_partials
from gpulab.ops.creation import tensor
from gpulab.training import files
from gpulab.training.callbacks import Progress
from gpulab.training.errors import ArgumentValueError
from gpulab.training.history import SERIES, WEIGHTS
from gpulab.training.identity import Identity
from gpulab.training.position import Position

VERSION = 2
FILE = "checkpoint.safetensors"
_PER_STEP = ("loss", "accuracy", *WEIGHTS)


class CheckpointError(ArgumentValueError):
    """A checkpoint is damaged, in use, or from another run. The model is as it was."""


class Checkpoint:
    """Holds the folder's lock while it is entered."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser().resolve()
        self._state: dict[str, Any] | None = None
        self._identity: Identity | None = None
        self.path = self.folder / FILE
        self._lock = filelock.FileLock(self.folder / ".lock", timeout=0)

    def __enter__(self) -> Checkpoint:
        if self.folder.is_file():
            raise CheckpointError("fit", f"checkpoint= names a folder, but {self.folder} is a file")
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise CheckpointError("fit", f"another run is using the checkpoint folder {self.folder}") from None
        remove_partials(self.path)
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
        if self._identity is not None:
            with contextlib.suppress(DeviceError, ReleasedError):  # the device may be what ended the run
                self._identity.leave(self.path)
        self._state = self._identity = None

    def save(self, progress: Progress, schedule: Any, position: Position) -> None:
        assert self._identity is not None
        history = {name: getattr(progress.history, name) for name in (*SERIES, *WEIGHTS)}
        history |= {name: np.array(history[name], np.float32) for name in _PER_STEP}
        scaling = loss_scale.if_made()
        state = {
            "checkpoint_version": VERSION,
            **self._identity.stored,
            "position": vars(position),
            "model": progress.model,
            "optimizer": progress.optimizer,
            "schedule": schedule,
            "loss_scale": scaling and [scaling.scale, scaling.good_steps],
            "history": history | {"seconds": progress.history.seconds},
        }
        files.save(state, self.path)

    def read(self) -> Position | None:
        """Reads the file, and returns its position; or returns None if nothing has been saved yet."""
        if not self.path.exists():
            return None
        with self._refusing():
            state = files.load(self.path, numpy=True)
            version = state.get("checkpoint_version") if isinstance(state, dict) else None
            if version not in (1, VERSION):
                raise ValueError(f"it has format {version}, not {VERSION}" if version else "it is no checkpoint")
        self._state = _migrated(state) if version == 1 else state
        return Position(**state["position"])

    def start(self, identity: Identity, progress: Progress, schedule: Any) -> None:
        """Loads what was read, if this is the run that wrote it."""
        state, self._state = self._state, None
        if state is not None:
            with self._refusing(' Its weights are gl.load(path)["model"].'):
                identity.take_up(self.path, state)
                if state["checkpoint_version"] == 1:
                    _add_frozen_group(state, progress.optimizer)
                progress.optimizer.load_state_dict(state["optimizer"])
            _load_the_rest(state, progress, schedule)
        self._identity = identity

    @contextlib.contextmanager
    def _refusing(self, more: str = "") -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            advice = f"For a new run, delete it or name another folder.{more}"
            raise CheckpointError("fit", f"cannot resume from {self.path}: {error}. {advice}") from None


def _load_the_rest(state: dict[str, Any], progress: Progress, schedule: Any) -> None:
    progress.model.load_state_dict(state["model"])
    if schedule is not None:
        schedule.load_state_dict(state["schedule"])
        for group, saved in zip(progress.optimizer.param_groups, state["optimizer"]["param_groups"], strict=True):
            group["lr"] = saved["lr"]  # which a scheduler cannot work out if it was set by hand
    if state["loss_scale"]:
        for own, saved in zip((loss_scale().scale, loss_scale().good_steps), state["loss_scale"], strict=True):
            own.copy_(tensor(saved))
    for name, values in state["history"].items():
        setattr(progress.history, name, values.tolist() if name in _PER_STEP else values)


def _migrated(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 held out the last examples, and did not keep how much each step counted."""
    state["position"]["holds_out_end"] = True
    for name, weights in zip(("loss", "accuracy"), WEIGHTS, strict=True):
        state["history"][weights] = np.full(len(state["history"][name]), state["settings"].get("batch_size", 1.0))
    return state


def _add_frozen_group(state: dict[str, Any], optimizer: Any) -> None:
    """Version 1 left frozen parameters out of the optimiser that `fit` made."""
    groups, (*_, last) = state["optimizer"]["param_groups"], optimizer.param_groups
    if (len(groups), len(optimizer.param_groups)) == (1, 2) and not any(x.requires_grad for x in last["params"]):
        first = len(groups[0]["params"])
        groups.append(groups[0] | {"params": list(range(first, first + len(last["params"])))})
        if "rates" in (state["schedule"] or ()):
            state["schedule"]["rates"] *= 2
