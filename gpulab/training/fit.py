"""`gl.fit`: checks its arguments and puts a training loop together."""

from __future__ import annotations

import contextlib
import numbers
import os
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeGuard

from gpulab import graph
from gpulab.dtypes import DType
from gpulab.errors import type_name
from gpulab.nn.module import Module
from gpulab.ops.random import set_rng_state
from gpulab.tensors.tensor import Tensor
from gpulab.training import data, metrics
from gpulab.training.callbacks import Callback, Progress, factories
from gpulab.training.checkpoints import Checkpoint
from gpulab.training.divergence import NonFiniteError
from gpulab.training.errors import ArgumentTypeError, ArgumentValueError
from gpulab.training.fingerprints import Describer
from gpulab.training.foreign import refuse_pytorch, refuse_pytorch_model
from gpulab.training.history import History
from gpulab.training.holdout import hold_out
from gpulab.training.identity import Identity
from gpulab.training.inference import Evaluator, Mode, precision
from gpulab.training.loop import Loop, training_step
from gpulab.training.objective import default_loss_for
from gpulab.training.position import Course, Position
from gpulab.training.random_states import set_host_states
from gpulab.training.rollback import Rollback
from gpulab.training.schedules import follows_validation, make_optimizer, make_schedule
from gpulab.training.sources import ArraySource, IterableSource, Source


def fit(
    model: Module,
    x: Any,
    y: Any = None,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int = 64,
    lr: float | None = None,
    optimizer: Any = None,
    schedule: Any = None,
    loss: Callable[..., Tensor] | None = None,
    validation: Any = None,
    validate_every: int | None = None,
    shuffle: bool = True,
    drop_last: bool = False,
    max_grad_norm: float | None = None,
    autocast: bool | DType | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 60.0,
    callbacks: Iterable[Callback] = (),
    capture: bool = True,
    resident: bool | None = None,
    history: History | None = None,
) -> History:
    """Trains a model, and returns its History.

    x, y: arrays, memory maps, DataFrames or tensors with one example a row. `y` may name a column of `x`, and `x`
        may be a tuple or a dict of several inputs. Or `x` alone: a DataLoader or another iterable of `(x, y)`
        batches, or a function that returns one for an epoch's number.
    epochs, steps: training ends at whichever comes first. With neither, it takes one epoch.
    lr, optimizer: an optimiser, its class, or "adamw" (the default, at 1e-3), "adam" or "sgd" (momentum 0.9).
    schedule: "cosine" or "linear" (both warm up for 5% of the steps), a function from the step to a factor on the
        learning rate, or a scheduler, which is stepped after every step (ReduceLROnPlateau: every validation).
    loss: `loss(output, target)`. By default cross-entropy for integer labels, binary cross-entropy for booleans and
        otherwise the mean squared error.
    validation: `(x, y)`, an iterable of batches, or the share of the examples to hold out: a fair sample, or with
        `shuffle=False` the last ones. It runs after each epoch, or every `validate_every` steps.
    autocast: True for mixed precision, or its half type.
    checkpoint: a folder. The run is saved there every `checkpoint_seconds`, at the end and when it is interrupted,
        and the same call goes on from there, bit for bit as an unbroken run would.
    capture: False runs the model's Python in every step.
    resident: whether arrays are kept on the device. By default they are if they fit; otherwise they stream.
    history: that of an earlier call, whose steps, schedule and optimiser go on. The same arguments take a run that was
        stopped to its end; otherwise `epochs` and `steps` are added.

    Ctrl-C stops it between two steps. A loss or gradient that is NaN or infinite raises a FloatingPointError, and
    leaves everything as it was before that step. Like any error from training, both have `.history`.
    """
    refuse_pytorch_model("fit", model)
    if not isinstance(model, Module):
        raise ArgumentTypeError("fit", f"the model must be an nn.Module, got a {type_name(model)}")
    for name, count, least in [("epochs", epochs, 0), ("steps", steps, 0), ("validate_every", validate_every, 1)]:
        if count is not None:
            data.check_count("fit", name, count, least)
    _check_loss(loss)
    if max_grad_norm is not None and not max_grad_norm >= 0:
        raise ArgumentValueError("fit", f"max_grad_norm must be at least 0, got {max_grad_norm}")
    if validation is None and validate_every:
        raise ArgumentValueError("fit", "validate_every needs validation=")
    if validation is None and follows_validation(schedule):
        raise ArgumentValueError("fit", f"{type(schedule).__name__} follows the validation, and so needs validation=")
    if isinstance(x, Iterator) and (epochs or 1) > 1:
        raise ArgumentValueError(
            "fit", f"an iterator can be read only once, not {epochs} times; pass a function that makes it"
        )
    if history is not None and checkpoint is not None:
        raise ArgumentValueError("fit", "a checkpoint brings its own history; pass history= or checkpoint=, not both")
    epochs = 1 if epochs is None and (steps is None or isinstance(x, Iterator)) else epochs

    if y is None and (unpacked := data.unpack_loader(x)):  # so that the captured step gathers its own batch
        x, batch_size, drop_last, shuffle = unpacked

    with contextlib.ExitStack() as stack:
        source = data.make_source(data.reader_for("fit", model)._replace(may_differ=True), x, y, batch_size, drop_last)
        folder = None if checkpoint is None else stack.enter_context(Checkpoint(checkpoint))
        position = (folder and folder.read()) or Position.first(shuffle)
        held_out: Source | None = None
        if isinstance(validation, numbers.Real):
            source, held_out = hold_out(source, float(validation), drop_last, position.holds_out_end)
        elif validation is not None:
            held_out = data.validation_source(source, validation, y, batch_size)

        optimizer = make_optimizer(model, optimizer or (history and history.optimizer), lr, schedule)
        request = source.outline() | {"asked": (epochs, steps, bool(shuffle), getattr(x, "__qualname__", None))}
        rates = [group.get("lr") for group in optimizer.param_groups]
        course = Course(position, request, Describer().describe({"schedule": schedule}), rates, epochs, steps)
        if history is not None:
            course.go_on_from(history.course, len(history.loss), len(history.epoch_ends), not isinstance(x, Iterator))
        position, history = course.position, (history or History()).continued(optimizer)
        history.course, total_steps = course, course.total_steps(source.steps_per_epoch)
        start = course.schedule_start
        scheduler = make_schedule(schedule, optimizer, total_steps and total_steps - start, len(history.loss) - start)
        progress = Progress(model, optimizer, loss or default_loss_for(model), history, total_steps, course.last_epoch)
        progress.max_grad_norm, progress.has_target = max_grad_norm, source.has_target

        stack.enter_context(precision(autocast))
        stack.enter_context(Mode(model, True))
        if folder is not None:
            settings = {
                "shuffle": bool(shuffle),
                **({} if lr is None else {"lr": lr}),
                "schedule": scheduler and (schedule if isinstance(schedule, str) else type(scheduler).__name__),
                "capture": bool(capture),
            }
            things = {"the loss": loss or "the default", "the schedule": scheduler and schedule}
            folder.start(_identity(progress, source, held_out, settings, things), progress, scheduler)
        set_rng_state(position.random_state)
        set_host_states(position.host_states)
        _prepare(source, held_out, position, resident)
        log = metrics.StepLog()
        rollback = Rollback(model, optimizer, None if follows_validation(scheduler) else scheduler)
        loop = Loop(
            progress,
            position,
            source,
            log,
            rollback,
            source.stepper(training_step(progress, source, log, rollback), capture),
            scheduler,
            course.last_step,
            Evaluator(model, progress.loss_function, held_out, capture) if held_out else None,
            validate_every,
            folder,
            checkpoint_seconds,
            [*callbacks, *(make() for make in factories)],
        )
        del source, held_out, log, rollback
        try:
            loop.run()
        except (
            KeyboardInterrupt,
            NonFiniteError,
        ) as stop:  # a notebook keeps the traceback, and so the data
            del loop
            traceback.clear_frames(stop.__traceback__)
            raise
    return history


def _check_loss(loss: Any) -> None:
    refuse_pytorch("fit", "the loss", loss, "gpulab.nn or gpulab.nn.functional")
    if isinstance(loss, type) and issubclass(loss, Module):
        raise ArgumentTypeError("fit", f"the loss is a class; pass an instance, {loss.__name__}()")
    if not (loss is None or callable(loss)):
        raise ArgumentTypeError("fit", f"loss must be a function, such as F.mse_loss, got {loss!r}")


def _is_share(held_out: Source | None) -> TypeGuard[ArraySource]:
    return isinstance(held_out, ArraySource) and held_out.examples is not None


def _identity(
    progress: Progress, source: Source, held_out: Source | None, settings: dict[str, Any], things: dict[str, Any]
) -> Identity:
    optimizer = progress.optimizer
    settings = {"optimizer": type(optimizer).__name__, **optimizer.defaults, **source.describe(), **settings}
    settings |= {"max_grad_norm": progress.max_grad_norm, "autocast": graph.mode.autocast and graph.mode.autocast.name}
    settings["the validation data's checksum"] = None if not held_out or _is_share(held_out) else held_out.describe()
    for name, each in ("the data", source), ("the validation data", held_out):
        things[name] = each.batches if isinstance(each, IterableSource) else None
    return Identity(progress, source, settings, things)


def _prepare(source: Source, held_out: Source | None, position: Position, resident: bool | None) -> None:
    """Gives the sources the choices of the run's start, and puts their data where it is read from."""
    position.resident = data.place(source, position.resident if resident is None else resident)
    source.captured_shapes = position.captured_shapes
    if isinstance(source, ArraySource):
        source.seed = position.seed
        if _is_share(held_out):
            held_out.on_device, resident = source.on_device, position.resident
    elif isinstance(source, IterableSource):
        source.recalls = True
    if held_out is not None:
        data.place(held_out, resident)
