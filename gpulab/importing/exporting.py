"""Runs a model's Python under `torch.export`, with marks in the graph where each layer begins and ends.

Export's own `preserve_module_call_signature` refuses a cache among the arguments, and a layer called in two ways.
"""

from __future__ import annotations

import functools
import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from gpulab.capturing import trees
from gpulab.capturing.arguments import Substitution
from gpulab.importing import objects
from gpulab.importing.intercepting import HostDraw, intercepted, users_place
from gpulab.importing.mirror import Mirror
from gpulab.importing.program import Axes, FromTorchError, Place, TheirLayer, where
from gpulab.importing.survey import Survey
from gpulab.tensors.tensor import Tensor

torch.library.define("gpulab::mark", "(int number, Tensor[] tensors) -> ()")
torch.library.impl("gpulab::mark", "CompositeExplicitAutograd")(lambda number, tensors: None)
MARK = torch.fx.node.has_side_effect(torch.ops.gpulab.mark.default)
ALIAS = torch.ops.aten.alias.default


@dataclass
class Mark:
    """The tensors among the leaves are the arguments of the mark's node, in order."""

    kind: str  # enter, exit, function, gradients, backward or end
    subject: Any
    structure: Any
    leaves: list[Any]


class Export:
    """`graph` takes the state, the borrowed tensors and the inputs. A node's stack trace is an index into `places`."""

    def __init__(self, survey: Survey, method: str, structure: Any, leaves: list[Any], varying: Axes) -> None:
        # PyTorch leaves cycles behind, so nothing here may hold on to a layer of ours or to the device's memory.
        self.paths, self.mirror, self.state_size = survey.paths, Mirror(survey.described), len(survey.tensors)
        self.marks: list[Mark] = []
        self.places: dict[Place, int] = {None: 0}
        self.symbols: dict[str, tuple[int, int]] = {}
        self._open: list[tuple[int, Substitution]] = []
        self._failure: Exception | None = None
        state, inputs = [_like(x) for x in survey.tensors], [_like(x) for x in leaves if isinstance(x, Tensor)]
        borrowed = [torch.empty(x.shape, dtype=x.dtype) for *_, x in self.mirror.borrowed]
        free = [{axis: torch.export.Dim.AUTO for which, axis in varying if which == i} for i in range(len(inputs))]
        sizes = [*[{}] * len(state + borrowed), *free]
        run = functools.partial(self._run, method, structure, [Tensor if isinstance(x, Tensor) else x for x in leaves])

        class Whole(torch.nn.Module):
            def forward(self, tensors: list[Any]) -> tuple[()]:
                first, second = len(state), len(state + borrowed)
                run(tensors[:first], tensors[first:second], tensors[second:])
                return ()

        with _without_logging(), torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            self.exported = torch.export.export(
                Whole(), (state + borrowed + inputs,), dynamic_shapes=(sizes,) if varying else None, strict=False
            )
        if self._failure is not None:
            raise self._explained(self._failure) from self._failure

    def _run(
        self, method: str, structure: Any, leaves: list[Any], state: list[Any], borrowed: list[Any], inputs: list[Any]
    ) -> None:
        for which, x in enumerate(inputs):
            self.symbols |= {str(n): (which, axis) for axis, n in enumerate(x.shape) if isinstance(n, torch.SymInt)}
        self.fake_mode = torch.empty(0).fake_mode
        self._state = {id(x) for x in state}
        given = iter(inputs)
        leaves = [next(given) if leaf is Tensor else leaf for leaf in leaves]
        args, kwargs = arguments = objects.rebuild(structure, leaves)
        try:
            self.mirror.build(state, borrowed)
            for number, layer in list(enumerate(self.mirror.layers))[1:]:
                layer.register_forward_pre_hook(functools.partial(self._enter, number), prepend=True, with_kwargs=True)
                layer.register_forward_hook(functools.partial(self._exit, number))
            applying = patch.object(_FUNCTION_BASE, "apply", classmethod(functools.partial(_apply, self)), create=True)
            with intercepted(self.places, self.fake_mode.shape_env), applying:
                found = getattr(root := self.mirror.layers[0], method)
                result = found if isinstance(getattr(type(root), method), property) else found(*args, **kwargs)
                after, left = objects.flatten(arguments)
                is_same = after == structure and all(a is b for a, b in zip(leaves, left, strict=True))
                structure, leaves = objects.flatten((result, None if is_same else arguments, self.mirror.assigned()))
                numbers = {id(layer): TheirLayer(number) for number, layer in enumerate(self.mirror.layers)}
                for leaf in leaves:  # or export would drop an `item()` that is only returned
                    if isinstance(leaf, (torch.SymInt, torch.SymFloat)):
                        torch.scalar_tensor(leaf)
                self.mark("end", None, structure, [numbers.get(id(leaf), leaf) for leaf in leaves])
        except Exception as error:  # if it passed through export, that would print the graph so far
            self._failure = error

    def mark(self, kind: str, subject: Any, structure: Any, leaves: list[Any]) -> None:
        self.marks.append(Mark(kind, subject, structure, leaves))
        MARK(len(self.marks) - 1, [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)])

    def _enter(self, number: int, layer: Any, args: Any, kwargs: Any) -> Any:
        """The layer gets aliases, so that the graph tells its use of a tensor from its caller's."""
        leaves: list[Any] = []
        structure = trees.flatten((args, kwargs), leaves)
        aliases = {id(x): ALIAS(x) for x in {id(x): x for x in leaves if isinstance(x, torch.Tensor)}.values()}
        leaves = [aliases.get(id(leaf), leaf) for leaf in leaves]
        self.mark("enter", number, structure, leaves)
        self._open.append((number, Substitution((args, kwargs), leaves)))
        return self._open[-1][1].arguments

    def _exit(self, number: int, layer: Any, args: Any, result: Any) -> Any:
        leaves: list[Any] = []
        structure = trees.flatten(result, leaves)
        leaves = [ALIAS(leaf) if id(leaf) in self._state else leaf for leaf in leaves]
        self.mark("exit", number, structure, leaves)
        self._open.pop()[1].write_back()
        return Substitution(result, leaves).arguments

    def _explained(self, error: Exception) -> FromTorchError:
        frames = list(traceback.walk_tb(error.__traceback__))
        located = where(self.paths[self._open[-1][0]] if self._open else "", users_place(reversed(frames)))
        if isinstance(error, HostDraw):
            return FromTorchError(
                f"{located}: the model has just drawn from `random` or NumPy, and a program would keep that number for "
                "good. Draw with torch, or call eval() if it is only for training"
            )
        reads_values = isinstance(error, (GuardOnDataDependentSymNode, DataDependentOutputException))
        if reads_values or "not supported for tensor subclasses" in str(error):
            return FromTorchError(
                f"{located}: what the model does next depends on a tensor's values, and a program is made before there "
                "are any. Use torch.where, or decide outside the model"
            )
        return FromTorchError(f"{located}, PyTorch raised {type(error).__name__}: {str(error).strip()}")


def _like(x: Tensor) -> Any:
    """Its memory is never touched, and so never taken."""
    return torch.empty(x.shape, dtype=getattr(torch, x.dtype.name))


_FUNCTION_BASE = torch.autograd.Function.__mro__[1]  # whose `apply` every other one ends in


class _Context(torch.autograd.function.FunctionCtx):
    needs_input_grad: tuple[bool, ...] = ()
    to_save: tuple[Any, ...] = ()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return self.to_save


def _apply(export: Export, function: Any, *args: Any) -> Any:
    """Export would keep only the `forward` of the model's own autograd function. This reads its `backward` too."""
    if function.__name__ == "CheckpointFunction":  # whose backward would only compute the same again
        return args[0](*args[2:])
    context = _Context()
    context.needs_input_grad = tuple(isinstance(x, torch.Tensor) and x.is_floating_point() for x in args)
    with torch.no_grad():
        if function.setup_context is _FUNCTION_BASE.setup_context:
            result = function.forward(context, *args)
        else:
            function.setup_context(context, args, result := function.forward(*args))
    results = [ALIAS(x) if isinstance(x, torch.Tensor) else x for x in (result if type(result) is tuple else [result])]
    export.mark("function", function.__name__, len(args), [*args, *results])
    gradients = [torch.empty_like(x) if isinstance(x, torch.Tensor) else None for x in results]
    export.mark("gradients", None, None, gradients)
    depth = len(export._open)
    try:
        found, trouble = function.backward(context, *gradients), None
    except Exception as error:  # the forward pass is still of use
        found, trouble = (), f"{type(error).__name__}: {error}"
        del export._open[depth:]
    export.mark("backward", trouble, None, list(found if type(found) is tuple else [found])[: len(args)])
    return tuple(results) if type(result) is tuple else results[0]


@contextmanager
def _without_logging() -> Iterator[None]:
    """PyTorch logs a page about each branch on a value, besides raising."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)
