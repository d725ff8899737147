"""`gl.fit` as a notebook wants it: with a live dashboard, and leaving on the model what the inspectors need."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gpulab.inspect.health.gradients import GradientRecorder
from gpulab.nn.module import Module
from gpulab.notebook.dashboard import Dashboard
from gpulab.training.callbacks import Callback, Progress
from gpulab.training.fit import fit
from gpulab.training.history import History
from gpulab.training.notes import keep_notes, notes_of, weight_versions


class _Keeper(Callback):
    def __init__(self, recorder: GradientRecorder | None) -> None:
        self.recorder = recorder

    def on_end(self, progress: Progress) -> None:
        model, loss, batch = progress.model, progress.loss_function, progress.last_batch
        if batch is not None or progress.history.loss:
            keep_notes(
                model,
                last_batch=notes_of(model).last_batch if batch is None else list(batch),
                loss_function=loss.__call__ if isinstance(loss, Module) else loss,  # a Module would become a layer
                optimizer=progress.optimizer,
                history=progress.history,
                gradient_history=self.recorder,
                weight_versions=weight_versions(model),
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

    If the weights are as the last call left them, its steps, curves and schedule go on. Afterwards, also after an
    interrupt, the model has `history`, `optimizer`, `loss_function`, `last_batch` and `gradient_history`, except where
    it has something of its own by that name. `gpulab.training.notes.notes_of(model)` always has them.
    """
    notes, recorder = notes_of(model), None
    if notes.history and notes.weight_versions == weight_versions(model) and options.get("checkpoint") is None:
        options, recorder = {"history": notes.history} | options, notes.gradient_history
    recorder = (recorder or GradientRecorder()) if gradients else None
    watchers = [recorder, Dashboard() if dashboard else None]
    return fit(model, x, y, callbacks=[_Keeper(recorder), *filter(None, watchers), *callbacks], **options)
