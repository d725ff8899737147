"""Running a model over data without training it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpulab import dtypes, graph
from gpulab.capturing import trees
from gpulab.capturing.arguments import tensors_of
from gpulab.dtypes import DType
from gpulab.nn.module import Module
from gpulab.tensors.tensor import Tensor
from gpulab.tensors.transfer import Download
from gpulab.training import data, metrics
from gpulab.training.errors import ArgumentValueError
from gpulab.training.interrupts import Pace
from gpulab.training.objective import batch_loss, default_loss_for, forward
from gpulab.training.sources import Source

_AHEAD = 2  # batches that are started before the oldest result is waited for


class Evaluation(NamedTuple):
    """The loss that all the data would have as one batch, and the accuracy if the loss had class labels."""

    loss: float
    accuracy: float | None


class Mode:
    """Inside it a model is in `train()` or `eval()` mode. Entering it again is cheap, as only flags are set.

    A model that is training already keeps the layers that its owner set to `eval()`.
    """

    def __init__(self, model: Any, training: bool) -> None:
        self._modules = [vars(module) for module in model.modules()] if isinstance(model, Module) else []
        self._inside = self._swap([module["training"] for module in self._modules])
        if self._modules and not (training and model.training):
            model.train(training)
            self._inside = self._swap(self._inside)

    def _swap(self, flags: list[bool]) -> list[bool]:
        before = [module["training"] for module in self._modules]
        for module, flag in zip(self._modules, flags, strict=True):
            module["training"] = flag
        return before

    def __enter__(self) -> None:
        self._outside = self._swap(self._inside)

    def __exit__(self, *exception: object) -> None:
        self._swap(self._outside)


def precision(autocast: bool | DType | None) -> Any:
    """The context for an `autocast` argument. None keeps what is in force."""
    if autocast is None:
        autocast = graph.mode.autocast or False
    return graph.autocast(bool(autocast), autocast if isinstance(autocast, DType) else None)


class Evaluator:
    def __init__(self, model: Any, loss_function: Callable[..., Tensor], source: Source, capture: bool) -> None:
        self.mode, self.source = Mode(model, False), source
        self.log = log = metrics.StepLog()
        self.step = source.stepper(
            lambda batch: log.add(batch_loss(model, loss_function, batch, source.has_target)), capture
        )

    def run(self, abandoned: Callable[[], bool] = lambda: False) -> Evaluation | None:
        """Each batch weighs as much as its loss is a mean over."""
        totals, pace, unread = np.zeros(4), Pace(), 0
        with self.mode, graph.no_grad():
            for arguments in self.source.epoch(0):
                pace.before_step(unread)
                self.step(*arguments)
                unread += 1
                if abandoned():
                    self._drain(unread)
                    return None
                if unread == metrics.CAPACITY:
                    totals, unread = totals + self._drain(unread), 0
        loss, weight, right, counted = (totals + self._drain(unread)).tolist()
        if not weight:
            raise ArgumentValueError(
                "evaluate", "there are no validation batches, or the loss ignores all of their labels"
            )
        return Evaluation(loss if self.log.sums else loss / weight, right / counted if counted else None)

    def _drain(self, steps: int) -> np.ndarray:
        lines = self.log.read(steps)
        if lines.fault is not None:
            lines.fault.add_note("in the validation data")
            raise lines.fault
        losses, weights = lines.loss.astype(np.float64), lines.weight.astype(np.float64)
        loss = losses.sum() if self.log.sums else losses @ weights
        return np.array([loss, weights.sum(), lines.right.sum(), lines.counted.sum()])


def evaluate(
    model: Callable[..., Any],
    x: Any,
    y: Any = None,
    *,
    batch_size: int = 256,
    loss: Callable[..., Tensor] | None = None,
    autocast: bool | DType | None = None,
    capture: bool = True,
) -> Evaluation:
    """The mean `loss` and the `accuracy` of a model in `eval()` mode. Takes the same data and loss as `fit`."""
    source = data.make_source(data.reader_for("evaluate", model), x, y, batch_size)
    data.place(source, None)
    with precision(autocast):
        result = Evaluator(model, loss or default_loss_for(model), source, capture).run()
    assert result is not None
    return result


def predict(
    model: Callable[..., Any],
    batches: Any,
    *,
    batch_size: int = 256,
    autocast: bool | DType | None = None,
    capture: bool = True,
) -> Iterator[Any]:
    """Yields the model's output for each batch, in order, as NumPy arrays. The model runs in `eval()` mode.

    `batches` is an iterable of arrays (or of tuples of them, for several inputs), or one array, list of rows, memory
    map or DataFrame, which is cut into batches of `batch_size`. The data may be far larger than the device's memory:
    while the GPU computes one batch, the host prepares the next and unpacks the one before.

        logits = np.concatenate(list(gl.predict(model, x)))
    """
    source = data.make_source(data.reader_for("predict", model), batches, None, batch_size, with_targets=False)
    data.place(source, None if isinstance(batches, Tensor) else False)
    return _predictions(model, source, (graph.mode.autocast or False) if autocast is None else autocast, capture)


def _predictions(model: Callable[..., Any], source: Source, autocast: bool | DType, capture: bool) -> Iterator[Any]:
    def outputs(batch: Sequence[Any]) -> Any:
        leaves: list[Any] = []
        structure = trees.flatten(forward(model, batch), leaves)
        # An output may be a view of the batch, whose memory the next batch is about to take.
        shared = {x.storage for x in tensors_of(batch)}
        kept = (x.clone() if isinstance(x, Tensor) and x.storage in shared else x for x in leaves)
        return trees.rebuild(structure, kept)

    step, evaluating = source.stepper(outputs, capture), Mode(model, False)
    waiting: deque[tuple[Any, list[Any]]] = deque()
    try:
        for arguments in source.epoch(0):
            leaves: list[Any] = []
            # Entered for each batch, or the modes would hold in the caller's code between two results.
            with evaluating, graph.no_grad(), precision(autocast):
                structure = trees.flatten(step(*arguments), leaves)
                waiting.append((structure, [_start_download(leaf) for leaf in leaves]))
            if len(waiting) > _AHEAD:
                yield _finish(waiting)
    except Exception:  # a bad batch does not take the good ones before it along
        while waiting:
            yield _finish(waiting)
        raise
    while waiting:
        yield _finish(waiting)


def _start_download(leaf: Any) -> Any:
    return Download(leaf.float() if leaf.dtype is dtypes.bfloat16 else leaf) if isinstance(leaf, Tensor) else leaf


def _finish(waiting: deque[tuple[Any, list[Any]]]) -> Any:
    structure, leaves = waiting.popleft()
    try:
        return trees.rebuild(structure, iter([x.result() if isinstance(x, Download) else x for x in leaves]))
    except Exception:
        waiting.clear()
        raise
