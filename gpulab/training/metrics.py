"""Losses and accuracies, gathered on the device so that no step waits for the host."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpulab import dtypes
from gpulab.ops.creation import zeros
from gpulab.runtime import device as runtime
from gpulab.tensors import fault
from gpulab.tensors.launch import launch
from gpulab.tensors.mapping import fill
from gpulab.tensors.tensor import Tensor

CAPACITY = 8192  # steps between two reads


class Lines(NamedTuple):
    """An entry for each step before the first fault, and that fault. `counted` is 0 without class labels."""

    loss: np.ndarray
    right: np.ndarray
    counted: np.ndarray
    fault: Exception | None


class StepLog:
    def __init__(self) -> None:
        self.lines = zeros(CAPACITY, 4, dtype=dtypes.int32)
        self.used = zeros((), dtype=dtypes.int32)
        self.classifies = False

    def add(self, loss: Tensor, classified: tuple[Tensor, Tensor] | None) -> None:
        """Logs a step. `classified` are its logits, with the classes last, and its labels."""
        predicted = labels = None
        count = classes = 0
        if classified is not None:
            self.classifies = True
            logits, labels = classified
            predicted, count, classes = logits.detach().argmax(-1), labels.numel(), logits.shape[-1]
        launch(
            "training/log_step", "log_step", (1,), count, capacity=CAPACITY, count=count, classes=classes,
            loss=loss, predicted=predicted, labels=labels, faults=fault.word(), used=self.used, lines=self.lines,
            THREADS=min(128, runtime.current().info.threads),
        )  # fmt: skip

    def read(self, steps: int) -> Lines:
        """Waits for the steps since the last read, and empties the log."""
        error = None
        try:
            lines = self.lines.numpy()[:steps]
        except Exception as raised:  # if this was the fault word, raising has cleared it and the next read succeeds
            error, lines = raised, self.lines.numpy()[:steps]
        fill(self.used, 0)
        if (halted := np.flatnonzero(lines[:, 3])).size:
            lines = lines[: halted[0]]
            error = error or RuntimeError("a shader reported a bad value, which another read has raised")
        return Lines(lines[:, 0].view(np.float32), lines[:, 1], lines[:, 2], error)
