"""`%gpulab train`."""

from __future__ import annotations

import argparse
import functools
import weakref
from collections.abc import Iterable
from typing import Any

from IPython.core.error import UsageError

from gpulab.nn.module import Module
from gpulab.notebook.magics import session
from gpulab.notebook.magics.commands import Command
from gpulab.training.errors import ArgumentError
from gpulab.training.notes import notes_of
from gpulab.training.schedules import OPTIMIZERS, SCHEDULES, make_optimizer
from gpulab.training.tables import is_table

_PASSED_ON = (
    *("epochs", "steps", "batch_size", "validate_every", "max_grad_norm", "autocast", "checkpoint", "lr"),
    *("shuffle", "drop_last", "capture", "dashboard", "gradients"),
)
_recipes: weakref.WeakKeyDictionary[Any, tuple[Any, ...]] = weakref.WeakKeyDictionary()  # how each optimiser was made


class Interrupted(KeyboardInterrupt):
    """Still stops "Run All", but shows one line where a traceback would be."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%%gpulab train [NET] X [Y] [options]"
    add = parser.add_argument
    add("data", nargs="+", metavar="[NET] X [Y]", help="expressions, as gl.fit takes them; NET defaults to the current")
    add("--epochs", type=int, metavar="N", help="passes over the data (default: 1)")
    add("--steps", type=int, metavar="N", help="stop after this many steps")
    add("--batch-size", type=int, metavar="N", help="default: 64")
    add("--validation", nargs="+", metavar="DATA", help="held-out X Y, or the share of the examples to hold out")
    add("--validate-every", type=int, metavar="STEPS", help="default: after each epoch")
    add("--optimizer", default="adamw", help=f"{', '.join(OPTIMIZERS)}, or one of your own (default: adamw)")
    add("--lr", type=float, help="the learning rate (default: 0.001)")
    add("--weight-decay", type=float, metavar="RATE", help="default: the optimiser's")
    add("--momentum", type=float, help="for sgd (default: 0.9)")
    add("--schedule", help=f"{', '.join(SCHEDULES)}, or your own scheduler or function of the step")
    add("--loss", help="a function of F by name, such as mse_loss, or your own (default: by the targets' type)")
    add("--max-grad-norm", type=float, metavar="NORM", help="clip the gradients")
    add("--autocast", action="store_const", const=True, help="mixed precision")
    add("--checkpoint", metavar="FOLDER", help="save the run there, and resume from there")
    add("--drop-last", action="store_true", help="leave out a last batch that is short")
    add("--no-shuffle", dest="shuffle", action="store_false", help="keep the examples in order")
    add("--no-capture", dest="capture", action="store_false", help="run the layers' Python in every step")
    add("--no-dashboard", dest="dashboard", action="store_false", help="print only the result")
    add("--no-gradients", dest="gradients", action="store_false", help="record nothing for %%gpulab grads")


def train_net(arguments: argparse.Namespace, cell: str | None, shell: Any) -> None:
    from gpulab.notebook.train import train

    net, _, data = session.net_and_data(arguments.data, shell)
    if len(data) not in (1, 2):
        raise UsageError(
            "train: give the inputs and the targets, or one iterable of batches: %gpulab train [NET] X [Y]"
        )
    options = {name: value for name in _PASSED_ON if (value := getattr(arguments, name)) is not None}
    if arguments.validation:
        held_out = tuple(session.evaluate_data(arguments.validation, shell))
        options["validation"] = held_out if len(held_out) > 1 else held_out[0]
    if text := arguments.schedule:
        names = (*SCHEDULES, "constant")
        options["schedule"] = text if text in names else _users_own("schedule", text, names, shell)
    if text := arguments.loss:
        options["loss"] = session.find_loss(text, shell)
    try:
        history = train(net, *data, optimizer=_optimizer(net, arguments, shell), **options)
    except KeyboardInterrupt as interrupt:
        steps = len(interrupt.history.loss) if hasattr(interrupt, "history") else 0
        raise Interrupted(f"Interrupted after {steps:,} steps. Run the cell again to train on.") from None
    except (TypeError, ValueError) as error:
        if isinstance(error, ArgumentError):
            raise UsageError(f"{error.op.replace('fit', 'train')}: {error.reason}") from error
        inputs = data[0].drop(columns=data[-1]) if isinstance(data[-1], str) and is_table(data[0]) else data[0]
        shape, wanted = getattr(inputs, "shape", ())[1:], getattr(net, "input_shape", None)
        if shape and wanted and tuple(shape) != wanted:
            error.add_note(f"The network was built for examples of shape {wanted}, and these have {tuple(shape)}.")
        raise
    if not arguments.dashboard:
        print(history)


def _users_own(option: str, text: str, names: Iterable[str], shell: Any) -> Any:
    if text.isidentifier() and text not in shell.user_ns:
        raise UsageError(f"train: --{option} is one of {', '.join(names)}, or a variable; there is no {text}")
    return session.evaluate(text, shell)


def _optimizer(net: Module, arguments: argparse.Namespace, shell: Any) -> Any:
    """The last run's optimiser, with its state, if it is still what is asked for; otherwise a new one."""
    name = arguments.optimizer
    settings = {key: value for key in ("weight_decay", "momentum") if (value := getattr(arguments, key)) is not None}
    make = OPTIMIZERS.get(name.lower()) or _users_own("optimizer", name, OPTIMIZERS, shell)
    if not callable(make):
        if settings:
            raise UsageError(f"train: set {' and '.join(settings)} where {name} is made")
        return make
    if "momentum" in settings and name.lower() in ("adam", "adamw"):
        raise UsageError("train: --momentum is for --optimizer sgd")
    learned = [id(parameter) for parameter in net.parameters()]
    recipe, last = (make, settings, arguments.lr is None, learned), notes_of(net).optimizer
    if last is not None and _recipes.get(last) == recipe and not arguments.checkpoint:
        return last
    optimizer = make_optimizer(net, functools.partial(make, **settings), arguments.lr)
    _recipes[optimizer] = recipe
    return optimizer


COMMANDS = [Command("train", "train a network, with a live dashboard", train_net, configure)]
