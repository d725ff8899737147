"""The training loop. For each step the host does one replay and a few comparisons; all else happens at borders."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gpulab import graph
from gpulab.nn.module import clear_gradients
from gpulab.nn.utils import clip_grad_norm_
from gpulab.ops.random import fork_rng, get_rng_state, set_rng_state
from gpulab.tensors.tensor import Tensor
from gpulab.training import divergence, metrics
from gpulab.training.callbacks import Callback, Progress
from gpulab.training.checkpoints import Checkpoint
from gpulab.training.errors import ArgumentValueError
from gpulab.training.inference import Evaluator
from gpulab.training.interrupts import HeldSignals, Pace
from gpulab.training.notes import keep_notes
from gpulab.training.objective import batch_loss
from gpulab.training.position import Position
from gpulab.training.random_states import get_host_states, set_host_states
from gpulab.training.rollback import Rollback
from gpulab.training.schedules import FactorSchedule, follows_validation
from gpulab.training.sources import Source

_REPORT_SECONDS = 0.25


def training_step(
    progress: Progress, source: Source, log: metrics.StepLog, rollback: Rollback
) -> Callable[[Sequence[Tensor]], None]:
    model, optimizer, loss_function = progress.model, progress.optimizer, progress.loss_function
    max_grad_norm = progress.max_grad_norm
    stepped = {id(x) for group in optimizer.param_groups for x in group["params"]}
    others = [x for x in model.parameters() if id(x) not in stepped]  # whose gradients would pile up

    def train(batch: Sequence[Tensor]) -> None:
        progress.has_target = source.has_target  # an iterable's is known only from its batches
        optimizer.zero_grad()
        clear_gradients(others, True)
        with graph.enable_grad():
            loss = batch_loss(model, loss_function, batch, source.has_target)
        loss.value.backward()
        groups = [group["params"] for group in optimizer.param_groups]
        norm = None if max_grad_norm is None else clip_grad_norm_(itertools.chain(*groups), max_grad_norm)
        log.add(loss)
        divergence.halt_unless_finite(log, groups, norm)
        del loss, norm  # whatever is still held when a plain step is flushed cannot be fused away
        optimizer.step()
        rollback.end_step()

    return train


@dataclass
class Loop:
    progress: Progress
    position: Position
    source: Source
    log: metrics.StepLog
    rollback: Rollback
    step: Callable[..., Any]
    schedule: Any
    step_limit: int | None
    evaluator: Evaluator | None
    validate_every: int | None
    checkpoint: Checkpoint | None
    checkpoint_seconds: float
    callbacks: list[Callback]

    def __post_init__(self) -> None:
        self.signals, self.pace = HeldSignals(), Pace()
        self.unread = 0  # steps that the history does not have yet
        self.starts: list[tuple[int, int, tuple[int, int]]] = []  # the epoch, batch and random state of each of them
        self.within_step = False
        self.counted_until = self.saved_at = time.perf_counter()
        self.due = self.counted_until + min(_REPORT_SECONDS, self.checkpoint_seconds if self.checkpoint else math.inf)

    def run(self) -> None:
        progress = self.progress
        progress.step, progress.epoch = self.position.step, self.position.epoch
        progress.fetch_last_batch = self.source.last_batch
        with contextlib.ExitStack() as ending:
            if isinstance(self.schedule, FactorSchedule):
                ending.callback(self.schedule.close)
                self.schedule.apply()
            for callback in self.callbacks:
                with fork_rng():
                    callback.on_start(progress)
                ending.callback(callback.on_end, progress)
            ending.callback(self._keep_last_batch)
            try:
                with self.signals:
                    self._train_and_save()
            except BaseException as error:
                progress.error = error
                error.history = progress.history  # type: ignore[attr-defined]
                with contextlib.suppress(Exception):  # the device may be what failed
                    self._read_log(error)
                raise

    def _train_and_save(self) -> None:
        try:
            self._train()
        except KeyboardInterrupt:  # from the data or a callback, or a second Ctrl-C
            if not self.within_step:
                self._read_log()
                self._save()
            raise
        finally:
            self.signals.at_border = False
        self._read_log()
        self._save()
        self._tell("on_progress")
        self.signals.deliver()

    def _keep_last_batch(self) -> None:
        """Whoever keeps the progress must not keep the whole data set on the device."""
        batch = None
        with contextlib.suppress(Exception):
            batch = self.source.last_batch()
        self.progress.fetch_last_batch = lambda: batch

    def _is_halted(self) -> bool:
        return bool(self.signals.received) or self.progress.stopped

    def _train(self) -> None:
        position, epochs = self.position, self.progress.epochs
        while (epochs is None or position.epoch < epochs) and not self._is_halted():
            if not self._run_epoch():
                break
            if not position.batch:
                raise ArgumentValueError("fit", f"the data has no batches in epoch {position.epoch + 1}")
            if self.validate_every is None and not self._validate():
                break
            self.progress.history.epoch_ends.append(position.step)
            position.epoch, position.batch = position.epoch + 1, 0
        if position.step and not self._is_halted():
            self._validate()

    def _batches(self) -> Iterator[tuple[Any, ...]]:
        """The rest of this epoch. An iterable that is run again up to the position gets the random state it had."""
        position = self.position
        if not position.batch:
            position.epoch_random_state = get_rng_state()
            position.epoch_host_states = get_host_states() if self.source.runs_users_code else None
            return self.source.epoch(position.epoch)
        host_states = get_host_states()
        try:
            with fork_rng():
                set_rng_state(position.epoch_random_state)
                set_host_states(position.epoch_host_states)
                return self.source.epoch(position.epoch, position.batch)
        finally:
            set_host_states(host_states)

    def _run_epoch(self) -> bool:
        """Says whether it reached the epoch's end."""
        position, signals, step, clock = self.position, self.signals, self.step, time.perf_counter
        advance = None if self.schedule is None or follows_validation(self.schedule) else self.schedule.step
        stop_at = self._next_stop()
        if self.validate_every and position.step and position.step % self.validate_every == 0:
            self._validate()  # one that was interrupted
        if self._must_stop():
            return position.batch == self.source.steps_per_epoch
        waits_for_data = self.source.runs_users_code
        batches = self._batches()
        signals.at_border = waits_for_data
        for arguments in batches:
            signals.at_border, self.within_step = False, True
            if not self.unread:
                self.rollback.mark()
            elif self.unread == 1 or self.pace.slow:
                self.pace.before_step(self.unread)
            self.starts.append((position.epoch, position.batch, get_rng_state()))
            step(*arguments)
            if advance is not None:
                advance()
            position.step += 1
            position.batch += 1
            self.unread += 1
            self.within_step = False
            if clock() >= self.due or position.step >= stop_at or signals.received:
                self._border()
                if self._must_stop():
                    return position.batch == self.source.steps_per_epoch
                stop_at = self._next_stop()
            signals.at_border = waits_for_data
        signals.at_border = False
        return True

    def _must_stop(self) -> bool:
        return self._is_halted() or (self.step_limit is not None and self.position.step >= self.step_limit)

    def _next_stop(self) -> int:
        """The next step after which there is more to do than the next step."""
        step, every = self.position.step, self.validate_every
        stops = [step + metrics.CAPACITY - self.unread, self.step_limit, every and (step // every + 1) * every]
        return min(stop for stop in stops if stop is not None)

    def _border(self) -> None:
        self._read_log()
        if self.validate_every and self.position.step % self.validate_every == 0:
            self._validate()
        if self._must_stop():
            return
        if time.perf_counter() >= self.due:
            started = time.perf_counter()
            self._tell("on_progress")
            now = time.perf_counter()
            self.due = now + max(_REPORT_SECONDS, min(4 * (now - started), 2.0))  # slow callbacks are called less often
        if self.checkpoint is not None:
            if time.perf_counter() >= self.saved_at + self.checkpoint_seconds:
                self._save()
            self.due = min(self.due, self.saved_at + self.checkpoint_seconds)

    def _read_log(self, raised: BaseException | None = None) -> None:
        """Brings the history up to date. After a fault or a `raised` error, it goes back to the last good step."""
        progress, history = self.progress, self.progress.history
        steps, starts, self.unread, self.starts = self.unread, self.starts, 0, []
        lines = self.log.read(steps) if starts else None
        now = time.perf_counter()
        history.seconds, self.counted_until = history.seconds + now - self.counted_until, now
        if lines is not None and len(lines.loss):
            self._note_columns()
            history.add_steps(lines.loss, lines.weight, lines.right, lines.counted)
        history.epoch_ends[:] = [end for end in history.epoch_ends if end <= len(history.loss)]
        progress.step, progress.epoch = len(history.loss), len(history.epoch_ends)
        if lines is not None and len(lines.loss) < len(starts):
            self._go_back(len(lines.loss), starts[len(lines.loss)], raised or lines.fault, len(lines.loss) < steps)
        self.source.forget_recent()
        if lines is not None and lines.fault is not None and raised is None:
            raise lines.fault

    def _note_columns(self) -> None:
        """From its first step on, the model is one of these columns."""
        reader = self.source.reader
        if any(reader.input_names) or reader.target_names:
            keep_notes(self.progress.model, input_names=reader.input_names, target_names=reader.target_names)

    def _go_back(
        self, good_steps: int, start: tuple[int, int, tuple[int, int]], error: BaseException | None, was_fault: bool
    ) -> None:
        progress, position = self.progress, self.position
        epoch, position.batch, random_state = start
        if epoch != position.epoch:
            position.epoch_host_states = None  # they are a later epoch's
        position.step, position.epoch = progress.step, epoch
        set_rng_state(random_state)
        self.rollback.restore(good_steps)
        progress.optimizer.zero_grad()
        progress.model.zero_grad()
        bad_value = self.source.go_back(epoch, position.batch)
        if isinstance(error, divergence.NonFiniteError):
            error.explain(progress.step + 1, epoch + 1, position.batch + 1, bad_value)
        elif error is not None and was_fault:
            error.add_note(f"in training step {progress.step + 1}; the weights are those of the step before")

    def _validate(self) -> bool:
        """Validates, unless that is done for this step. Says whether it was left to finish."""
        history = self.progress.history
        if self.evaluator is None or history.validation_steps[-1:] == [self.position.step]:
            return True
        self._read_log()
        self.evaluator.source.reader = self.source.reader  # an iterable's columns are known only from its batches
        with fork_rng():
            result = None if self.signals.received else self.evaluator.run(lambda: bool(self.signals.received))
        if result is None:
            return False
        history.add_validation(self.position.step, *result)
        if follows_validation(self.schedule):
            if (figure := result.loss if self.schedule.mode == "min" else result.accuracy) is None:
                raise ValueError('fit: a scheduler with mode="max" follows the accuracy, and this loss gives none')
            self.schedule.step(figure)
        self._tell("on_validation")
        return True

    def _tell(self, event: str) -> None:
        with fork_rng():  # callbacks come at no fixed step, so they must not move the random numbers
            for callback in self.callbacks:
                getattr(callback, event)(self.progress)

    def _save(self) -> None:
        if self.checkpoint is not None:
            self.position.random_state, self.position.host_states = get_rng_state(), get_host_states()
            self.checkpoint.save(self.progress, self.schedule, self.position)
            self.saved_at = time.perf_counter()
