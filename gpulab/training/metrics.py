"""Losses and accuracies, gathered on the device so that no step waits for the host."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpulab import dtypes
from gpulab.ops.creation import zeros
from gpulab.ops.joining import cat
from gpulab.runtime import device as runtime
from gpulab.tensors import fault
from gpulab.tensors.launch import launch
from gpulab.tensors.mapping import fill
from gpulab.tensors.tensor import Tensor
from gpulab.training.objective import BatchLoss

CAPACITY = 8192  # steps between two reads


class Lines(NamedTuple):
    """An entry for each step before the first fault, and that fault. `counted` is 0 without class labels."""

    loss: np.ndarray
    weight: np.ndarray
    right: np.ndarray
    counted: np.ndarray
    fault: Exception | None


class StepLog:
    def __init__(self) -> None:
        self.lines = zeros(CAPACITY, 4, dtype=dtypes.int32)
        self.used = zeros((), dtype=dtypes.int32)
        self.sums = False

    def add(self, loss: BatchLoss) -> None:
        self.sums = loss.is_sum
        predicted = _joined([each.logits.detach().argmax(-1) for each in loss.labelled])
        labels = _joined([each.labels for each in loss.labelled])
        counts = _joined([each.labels != each.ignore_index for each in loss.labelled])
        count = 0 if labels is None else labels.numel()
        launch(
            "training/log_step",
            "log_step",
            (1,),
            count,
            capacity=CAPACITY,
            count=count,
            loss=loss.value,
            weight=loss.weight,
            predicted=predicted,
            labels=labels,
            counts=counts,
            faults=fault.word(),
            used=self.used,
            lines=self.lines,
            THREADS=min(128, runtime.current().info.threads),
        )

    def read(self, steps: int) -> Lines:
        """Waits for the steps since the last read, and empties the log."""
        error = None
        try:
            lines = self.lines.numpy()[:steps]
        except Exception as raised:  # if this was the fault word, raising has cleared it and the next read succeeds
            error, lines = raised, self.lines.numpy()[:steps]
        fill(self.used, 0)
        if (halted := np.flatnonzero(lines[:, 3] < 0)).size:
            lines = lines[: halted[0]]
            error = error or RuntimeError("a shader reported a bad value, which another read has raised")
        return Lines(lines[:, 0].view(np.float32), lines[:, 1].view(np.float32), lines[:, 2], lines[:, 3], error)


def _joined(parts: list[Tensor]) -> Tensor | None:
    return cat([part.flatten() for part in parts]) if len(parts) > 1 else parts[0] if parts else None
