"""`gl.fit` as a notebook wants it: with a live dashboard, and leaving on the model what the inspectors need."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gpulab.inspect.gradients import GradientRecorder
from gpulab.nn.module import Module
from gpulab.notebook.dashboard import Dashboard
from gpulab.training.callbacks import Callback, Progress
from gpulab.training.fit import fit
from gpulab.training.history import History


class _Keeper(Callback):
    def __init__(self, recorder: GradientRecorder | None) -> None:
        self.recorder = recorder

    def on_end(self, progress: Progress) -> None:
        loss, batch = progress.loss_function, progress.last_batch
        if batch is not None:
            # Past `__setattr__`, and with no Module among them: these are notes on the model, not parts of it.
            vars(progress.model).update(
                last_batch=list(batch),
                loss_function=loss.__call__ if isinstance(loss, Module) else loss,
                optimizer=progress.optimizer,
                history=progress.history,
                gradient_history=self.recorder,
            )


def train(
    model: Module,
    x: Any,
    y: Any = None,
    *,
    dashboard: bool = True,
    gradients: bool = True,
    callbacks: Iterable[Callback] = (),
    **options: Any,
) -> History:
    """Runs `gl.fit(model, x, y, **options)` with a live dashboard and a record of each layer's gradients.

    Afterwards, also after an interrupt, the model has `history`, `optimizer`, `loss_function`, `last_batch` and
    `gradient_history`.
    """
    recorder = GradientRecorder() if gradients else None
    watchers = [recorder, Dashboard() if dashboard else None]
    return fit(model, x, y, callbacks=[_Keeper(recorder), *filter(None, watchers), *callbacks], **options)
