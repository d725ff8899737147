"""`gl.fit`: checks its arguments and puts a training loop together."""

from __future__ import annotations

import contextlib
import numbers
import os
import traceback
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gpulab import graph
from gpulab.dtypes import DType
from gpulab.nn.module import Module
from gpulab.ops.random import get_rng_state, set_rng_state
from gpulab.tensors.tensor import Tensor
from gpulab.training import data, metrics
from gpulab.training.callbacks import Callback, Progress, factories
from gpulab.training.checkpoints import Checkpoint
from gpulab.training.history import History
from gpulab.training.inference import Evaluator, Mode, precision
from gpulab.training.loop import Loop, Position, training_step
from gpulab.training.objective import default_loss
from gpulab.training.schedules import make_optimizer, make_schedule
from gpulab.training.sources import ArraySource, Source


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
) -> History:
    """Trains a model, and returns its History.

    x, y: arrays, memory maps, DataFrames or tensors with one example a row. `y` may name a column of `x`, and `x`
        may be a tuple of several inputs. Or `x` alone: an iterable of `(x, y)` batches, or a function that returns
        one for an epoch's number.
    epochs, steps: training ends at whichever comes first. With neither, it takes one epoch.
    lr, optimizer: an optimiser, its class, or "adamw" (the default, at 1e-3), "adam" or "sgd" (momentum 0.9).
    schedule: "cosine" or "linear" (both warm up for 5% of the steps), a function from the step to a factor on the
        learning rate, or a scheduler, which is stepped after every step.
    loss: `loss(output, target)`. By default cross-entropy for integer labels, binary cross-entropy for booleans and
        otherwise the mean squared error.
    validation: `(x, y)`, an iterable of batches, or the share of the examples to hold out from the end. It runs
        after each epoch, or every `validate_every` steps.
    autocast: True for mixed precision, or its half type.
    checkpoint: a folder. The run is saved there every `checkpoint_seconds`, at the end and when it is interrupted,
        and the same call goes on from there, bit for bit as an unbroken run would.
    capture: False runs the model's Python in every step, for one that reads values or branches on them.
    resident: whether arrays are kept on the device. By default they are if they fit; otherwise they stream.

    Ctrl-C stops it between two steps. The KeyboardInterrupt, like any error from training, has `.history`.
    """
    if not isinstance(model, Module):
        raise TypeError(f"fit: the model must be an nn.Module, got a {type(model).__name__}")
    for name, count, least in [("epochs", epochs, 0), ("steps", steps, 0), ("validate_every", validate_every, 1)]:
        if count is not None:
            data.check_count("fit", name, count, least)
    if not (loss is None or callable(loss)):
        raise TypeError(f"fit: loss must be a function, such as F.mse_loss, got {loss!r}")
    if validation is None and validate_every:
        raise ValueError("fit: validate_every needs validation=")
    if isinstance(x, Iterator) and (epochs or 1) > 1:
        raise ValueError(f"fit: an iterator can be read only once, not {epochs} times; pass a function that makes it")
    epochs = 1 if epochs is None and (steps is None or isinstance(x, Iterator)) else epochs
    source, held_out = _sources(x, y, validation, batch_size, drop_last)
    ends = [steps, None if epochs is None or source.steps_per_epoch is None else epochs * source.steps_per_epoch]
    total_steps = min((end for end in ends if end is not None), default=None)
    optimizer = make_optimizer(model, optimizer, lr)
    scheduler = make_schedule(schedule, optimizer, total_steps)
    progress = Progress(model, optimizer, loss or default_loss, History(optimizer=optimizer), total_steps, epochs)
    progress.max_grad_norm, progress.has_target = max_grad_norm, source.has_target

    with contextlib.ExitStack() as stack:
        stack.enter_context(precision(autocast))
        stack.enter_context(Mode(model, True))
        folder = saved = None
        if checkpoint is not None:
            settings = source.describe() | {
                "shuffle": bool(shuffle),
                "optimizer": type(optimizer).__name__,
                **optimizer.defaults,
                **({} if lr is None else {"lr": lr}),
                "schedule": scheduler and (schedule if isinstance(schedule, str) else type(scheduler).__name__),
                "max_grad_norm": max_grad_norm,
                "autocast": graph.mode.autocast and graph.mode.autocast.name,
                "capture": bool(capture),
            }
            folder = stack.enter_context(Checkpoint(checkpoint, settings))
            saved = folder.restore(progress, scheduler)
        position = Position(**saved) if saved else _first_position(shuffle)
        set_rng_state(position.random_state)
        position.resident = data.place(source, position.resident if resident is None else resident)
        source.captured_shapes = position.captured_shapes
        if isinstance(source, ArraySource):
            source.seed = position.seed
        if held_out is not None:
            data.place(held_out, resident)
        log = metrics.StepLog()
        loop = Loop(
            progress, position, source, log,
            source.stepper(training_step(progress, source, log), capture), scheduler, steps,
            Evaluator(model, progress.loss_function, held_out, capture) if held_out else None, validate_every,
            folder, checkpoint_seconds, [*callbacks, *(make() for make in factories)],
        )  # fmt: skip
        del source, held_out, log
        try:
            loop.run()
        except KeyboardInterrupt as interrupt:  # a notebook keeps the traceback, which must not keep the data
            del loop
            traceback.clear_frames(interrupt.__traceback__)
            raise
    return progress.history


def _sources(x: Any, y: Any, validation: Any, batch_size: int, drop_last: bool) -> tuple[Source, Source | None]:
    source = data.make_source("fit", x, y, batch_size, drop_last)
    if validation is None:
        return source, None
    if isinstance(validation, numbers.Real):
        return data.hold_out(source, float(validation), drop_last)
    if isinstance(validation, Iterator):
        raise ValueError("fit: validation is read many times, and an iterator only once; pass a list or a function")
    target = y if isinstance(y, str) and hasattr(validation, "columns") else None
    if isinstance(source, ArraySource) and isinstance(validation, (tuple, list)) and len(validation) == 2:
        is_pair = not isinstance(validation[1], tuple) and (
            type(validation) is tuple or hasattr(validation[1], "shape")
        )
        validation, target = validation if is_pair else (validation, None)
    return source, data.make_source("fit: validation", validation, target, batch_size)


def _first_position(shuffle: bool) -> Position:
    seed, draws = get_rng_state()
    state = seed, draws + 1  # shuffling takes a draw, so that the next fit has another order
    return Position(zlib.crc32(f"{seed} {draws}".encode()) if shuffle else None, None, [], state, state)
