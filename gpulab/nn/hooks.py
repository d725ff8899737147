"""The call of a module that has hooks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gpulab.autograd.engine import Handle, register_hook
from gpulab.graph import needs_gradient, record
from gpulab.tensors.tensor import Tensor

Hook = Callable[..., Any]
Gradients = tuple[Tensor | None, ...]


@dataclass(eq=False, frozen=True)
class _Options:
    """A hook's key in its module's table."""

    with_kwargs: bool
    always_call: bool


class HookHandle(Handle):
    """Removes a module's hook, by `remove()` or at the end of a `with` block."""

    def __init__(
        self, hooks: dict[object, Hook], hook: Hook, prepend: bool, with_kwargs: bool = False, always_call: bool = False
    ) -> None:
        self._hooks, self._key = hooks, _Options(with_kwargs, always_call)
        later = list(hooks) if prepend else []
        hooks[self._key] = hook
        for key in later:
            hooks[key] = hooks.pop(key)


def call(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        for options, hook in list(module._forward_pre_hooks.items()):
            if options.with_kwargs:
                args, kwargs = hook(module, args, kwargs) or (args, kwargs)
            elif (replaced := hook(module, args)) is not None:
                args = replaced if isinstance(replaced, tuple) else (replaced,)
        backward = _BackwardHooks(module, args) if module._backward_hooks or module._backward_pre_hooks else None
        args = args if backward is None else backward.arguments
        out = module.forward(*args, **kwargs)
    except Exception:
        after_forward(module, args, kwargs, None, failed=True)
        raise
    out = after_forward(module, args, kwargs, out)
    return out if backward is None else backward.finish(out)


def after_forward(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, failed: bool = False) -> Any:
    error = None
    for options, hook in list(module._forward_hooks.items()):
        try:
            if options.always_call or not (failed or error):
                replaced = hook(module, args, *[kwargs] * options.with_kwargs, out)
                out = out if replaced is None else replaced
        except Exception as raised:
            error = error or raised
    if error:
        raise error
    return out


class _BackwardHooks:
    """One call's arguments and results, each passed through a gate at which backward calls the hooks."""

    def __init__(self, module: Any, args: tuple[Any, ...]) -> None:
        self.given = [(x, x.storage.version) for x in args if needs_gradient(x)]
        # The gates hold `calls`, which holds no tensor of the graph, so that there is no cycle.
        self.calls = _Calls(module, len(args), bool(self.given))
        self.arguments = _gate(args, self.calls.at_inputs)
        self.gated = [x for x in self.arguments if needs_gradient(x)]

    def finish(self, out: Any) -> Any:
        for (x, version), gated in zip(self.given, self.gated, strict=True):
            if x.storage.version != version:  # as by ReLU(inplace=True): the caller's tensor has that history too
                if x.base is not None or x.is_leaf:
                    raise RuntimeError(
                        f"{type(self.calls.module).__name__}: with a backward hook, a layer cannot change in place an "
                        "argument that is a view or a leaf; use inplace=False"
                    )
                x.node, x.output = gated.node, gated.output
        if not isinstance(out, tuple):
            return _gate((out,), self.calls.at_outputs)[0]
        gated = _gate(out, self.calls.at_outputs)
        return type(out)(*gated) if hasattr(out, "_fields") else gated


class _Calls:
    def __init__(self, module: Any, arguments: int, reaches_inputs: bool) -> None:
        self.module, self.arguments, self.reaches_inputs = module, arguments, reaches_inputs
        self.before, self.after = list(module._backward_pre_hooks.values()), list(module._backward_hooks.values())
        self.grad_output: Gradients | None = None

    def at_outputs(self, gradients: Gradients) -> Gradients:
        for hook in self.before:
            gradients = _replaced(gradients, hook(self.module, gradients))
        self.grad_output = gradients
        if not self.reaches_inputs:
            self.at_inputs((None,) * self.arguments)
        return gradients

    def at_inputs(self, gradients: Gradients) -> Gradients:
        grad_output, self.grad_output = self.grad_output, None
        for hook in () if grad_output is None else self.after:  # None: this backward began inside the module
            gradients = _replaced(gradients, hook(self.module, gradients, grad_output))
        return gradients


def _replaced(gradients: Gradients, returned: Any) -> Gradients:
    if returned is not None and (isinstance(returned, Tensor) or len(returned) != len(gradients)):
        raise RuntimeError(f"a backward hook must return None or a tuple of {len(gradients)} gradients")
    return gradients if returned is None else tuple(returned)


def _gate(values: Sequence[Any], change: Callable[[Gradients], Gradients]) -> tuple[Any, ...]:
    """The same values. Backward hands all their gradients to `change` together, and goes on with what it returns.

    Tensors' hooks do that, since they see gradients without the loss scale. Those of the outer of two identities
    gather the gradients, and those of the inner one hand out the new ones.
    """
    places = [place for place, x in enumerate(values) if needs_gradient(x)]
    count, arrived, leaving = len(values), dict[int, Tensor](), dict[int, Tensor | None]()

    def hand_out(place: int, gradient: Tensor) -> Tensor:
        if arrived:
            gradients, expected = tuple(map(arrived.get, range(count))), list(arrived)
            arrived.clear()
            changed = change(gradients)
            leaving.update({each: changed[each] for each in expected})
        new = leaving.pop(place)
        return gradient.new_zeros(gradient.shape) if new is None else new

    inner = _identity([values[place] for place in places])
    outer = dict(zip(places, _identity(inner), strict=True))
    for place, x in zip(places, inner, strict=True):
        register_hook(outer[place], functools.partial(arrived.__setitem__, place))
        register_hook(x, functools.partial(hand_out, place))
    return tuple(outer.get(place, x) for place, x in enumerate(values))


def _identity(tensors: list[Tensor]) -> list[Tensor]:
    return record("backward hook", [x.detach() for x in tensors], tensors, lambda *g: g, differentiable=True)
