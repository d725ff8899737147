"""`%gpulab inspect`, `%gpulab grads` and `%%gpulab debug`."""

from __future__ import annotations

import argparse
import warnings
import weakref
from typing import Any

from IPython.core.error import UsageError

from gpulab.inspect.anomaly.detection import detect_anomaly
from gpulab.inspect.anomaly.report import AnomalyError
from gpulab.inspect.health.gradients import GradientRecorder, gradient_report
from gpulab.inspect.model.probe_step import run_probe_step
from gpulab.inspect.model.recipe import Recipe
from gpulab.inspect.values.inspection import Inspection
from gpulab.inspect.values.keeping import BUDGET, Op, Values
from gpulab.nn.module import Module
from gpulab.notebook.magics import session
from gpulab.notebook.magics.cells import compile_cell
from gpulab.notebook.magics.commands import Command
from gpulab.notebook.widgets.outdated import Subject
from gpulab.optim.optimizer import Optimizer
from gpulab.tensors.tensor import Tensor
from gpulab.training.notes import notes_of


def _configure_step(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("batch", nargs="*", metavar="X [Y]", help="a batch for the network (default: that of its last %%gpulab train)")
    add("--loss", help="a function of F by name, or your own (default: as in training, or by the targets' type)")
    add("--optimizer", help="default: that of the last %%gpulab train, or else the variable that holds this network's")


def _step_of(net: Module, batch: list[Any], arguments: argparse.Namespace, shell: Any) -> dict[str, Any]:
    """The batch, loss and optimiser, as keywords."""
    if len(batch) > 2:
        raise UsageError("a batch is the input and perhaps the target; write several inputs as (x1, x2)")
    step = dict(zip("xy", batch, strict=False))
    if arguments.loss:
        step["loss"] = session.find_loss(arguments.loss, shell)
    if arguments.optimizer:
        step["optimizer"] = session.evaluate(arguments.optimizer, shell)
    if "optimizer" not in step and notes_of(net).optimizer is None:
        own = set(map(id, net.parameters()))
        found = [
            each for each in _variables(shell, Optimizer) if any(id(p) in own for p in each.param_groups[0]["params"])
        ]
        step["optimizer"] = found[0] if len(found) == 1 else None
    return step


def _variables(shell: Any, kind: type) -> list[Any]:
    values = (value for name, value in list(shell.user_ns.items()) if name[0] != "_" and isinstance(value, kind))
    return list({id(value): value for value in values}.values())


def _configure_inspect(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%%gpulab inspect [NET [X [Y]] | EXPRESSION] [options]"
    parser.add_argument("subject", nargs="?", metavar="EXPRESSION", help="a tensor, a network, or gl.values()")
    _configure_step(parser)
    parser.add_argument("--show", nargs="+", metavar="WORD", help="start at this tensor: activation features.0")
    parser.add_argument("--gradient", action="store_true", help="put the gradient beside it")
    parser.add_argument("--minus", metavar="TENSOR", help="show the difference from this tensor")
    parser.add_argument("--worst", action="store_true", help="start at the first NaN or infinity, or the largest value")
    add = parser.add_argument
    add("--ops", action="store_true", help="list the result of each of the network's ops, under its line")
    add("--layer", nargs="+", help="only the ops of these layers: blocks.*.attn")
    add("--name", nargs="+", help="only the ops of these names: softmax")
    add("--tokens", metavar="WORDS", help="a list that names attention's queries and keys")
    add("--keys", metavar="WORDS", help="the keys' own names, where they differ")


def _ops_of(subject: Module | Values, arguments: argparse.Namespace, shell: Any) -> Inspection:
    """The ops of a probe step, or those that were kept."""
    if isinstance(subject, Values):
        seen = subject
        if arguments.batch or arguments.layer or arguments.name:
            raise UsageError("inspect: these ops have run already; give the batch and the filters to gl.values")
    else:
        recipe = Recipe.of(
            subject, **_step_of(subject, session.evaluate_data(arguments.batch, shell), arguments, shell)
        )
        with warnings.catch_warnings(), Values(arguments.layer, arguments.name, BUDGET) as seen:
            warnings.filterwarnings("ignore", "values: ")  # the view says it
            run_probe_step(subject, recipe)
    tokens, keys = (text and session.evaluate(text, shell) for text in (arguments.tokens, arguments.keys))
    try:
        return Inspection(seen, tokens=tokens, keys=keys)
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from None


def _inspect(arguments: argparse.Namespace, cell: str | None, shell: Any) -> None:
    from gpulab.notebook.widgets.inspector import Inspector

    text = arguments.subject or session.current_name(shell)
    subject = session.find_net(None, shell) if text is None else session.evaluate(text, shell)
    if hasattr(subject, "named_parameters"):
        subject = session.as_net(subject, text or "it")
    if arguments.batch and not isinstance(subject, (Module, Values)):  # an expression with spaces in it
        text = " ".join([text or "", *arguments.batch])
        subject = session.evaluate(text, shell)
    subject = subject.value if isinstance(subject, Op) else subject
    is_variable = shell.user_ns.get(text) is subject and isinstance(subject, (Module, Tensor))
    wants_ops = any([arguments.ops, arguments.layer, arguments.name, arguments.tokens, arguments.keys])
    if arguments.minus and isinstance(subject, (Module, Values)):
        raise UsageError("inspect: --minus is for a tensor; for a network, choose it in the view")
    if isinstance(subject, Values) or (wants_ops and isinstance(subject, Module)):
        inspection = _ops_of(subject, arguments, shell)
    elif wants_ops:
        raise UsageError("inspect: ops and tokens are for a network, or for what gl.values() kept")
    elif isinstance(subject, Module):
        batch = session.evaluate_data(arguments.batch, shell)
        inspection = Inspection(subject, **_step_of(subject, batch, arguments, shell))
        if is_variable and inspection.contents is not None:
            inspection.contents.hold_weakly()
    else:
        other = arguments.minus and session.evaluate(arguments.minus, shell)
        try:
            inspection = Inspection(subject, other, names=(text or "", arguments.minus))
        except (TypeError, ValueError) as error:
            raise UsageError(str(error)) from None
    try:
        if arguments.show:
            *kind, name = arguments.show
            having = (own for own, each in inspection.contents or () if each == name)
            inspection.select(" ".join(kind) or next(having, "parameter"), name)
        if arguments.gradient:
            inspection.show_gradient()
    except (KeyError, ValueError) as error:
        raise UsageError(error.args[0]) from None
    is_followed = isinstance(subject, (Module, Tensor))
    inspector = Inspector(inspection, Subject(text or "it", subject, shell.user_ns) if is_followed else None)
    if arguments.worst:
        inspector.act("worst")
    inspector.show()
    if is_variable:  # deleting the variable must free the memory
        weakref.finalize(subject, _close, weakref.ref(inspector)).atexit = False


def _close(inspector: weakref.ref[Any]) -> None:
    if (alive := inspector()) is not None:
        alive.close()


def _configure_grads(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%%gpulab grads [NET] [X [Y]] [options]"
    parser.add_argument("net", nargs="?", metavar="NET", help="any nn.Module (default: the current network)")
    _configure_step(parser)


def _grads(arguments: argparse.Namespace, cell: str | None, shell: Any) -> None:
    from gpulab.notebook.views.gradients_view import show_gradients

    net, name, batch = session.net_and_data([*filter(None, [arguments.net]), *arguments.batch], shell)
    recorder = next((each for each in reversed(_variables(shell, GradientRecorder)) if each.follows(net)), None)
    if not (batch or Recipe.of(net, recorder=recorder).inputs):
        raise UsageError(f"grads: give a batch to run it on: %gpulab grads {name} X Y")
    report = gradient_report(net, recorder=recorder, **_step_of(net, batch, arguments, shell))
    show_gradients(report, Subject(name, net, shell.user_ns))


def _configure_debug(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--start", type=int, default=1, metavar="STEP", help="run at full speed, unwatched, up to this step of the cell"
    )
    add("--nan-only", action="store_true", help="let infinities pass")
    add("--keep-going", action="store_true", help="after a report, let the later cells of Run All run")


def _debug(arguments: argparse.Namespace, cell: str | None, shell: Any) -> Any:
    from gpulab.notebook.html import theme
    from gpulab.notebook.views import anomaly_view

    if arguments.start < 1:
        raise UsageError(f"debug: --start counts steps from 1, so it cannot be {arguments.start}")
    run = compile_cell(shell, cell or "")
    session.warn_of_pytorch("debug", cell or "", shell)
    try:
        with detect_anomaly(not arguments.nan_only, arguments.start):
            value = run()
    except AnomalyError as error:
        shell.user_ns["_anomaly"] = report = error.report
        earlier = len(error.history.loss) + 1 - report.step if hasattr(error, "history") else 0
        remark = f"Step {report.step:,} of this cell is step {report.step + earlier:,} of the training." * (earlier > 0)
        theme.show(anomaly_view.anomaly_view(report, remark), text=f"{report}\n{remark}".rstrip())
        if arguments.keep_going:
            return None
        line = f"AnomalyError: {report.headline}. The report is in _anomaly."
        error._render_traceback_ = lambda: [line]  # type: ignore[attr-defined]
        raise
    verdict = f"No watched dispatch made a NaN{'' if arguments.nan_only else ' or an infinity'}."
    theme.show(theme.panel(theme.note(verdict, kind="good")), text=verdict)
    return value


COMMANDS = [
    Command("inspect", "a tensor, or every tensor of a network, down to the bits", _inspect, _configure_inspect),
    Command("grads", "the health of each layer's outputs, gradients and updates", _grads, _configure_grads),
    Command("debug", "run a cell, and stop at the first NaN or infinity", _debug, _configure_debug, "cell"),
]
