"""Completes a layer's call. A line leaves its input size out, or gives it as PyTorch does; this tells which."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable
from typing import Any

from gpulab import nn
from gpulab.building.parsing import Spec, Written, spelled
from gpulab.building.shapes import BATCH, Flow, is_built_in

_CHANNELS = {"in_channels", "num_features", "num_channels", "channels"}
_NOT_SIZES = {"kernel_size", "output_size", "dim", "num_groups", "upscale_factor", "downscale_factor"}
# A line's numbers could be `Conv2d(out, kernel, stride)` or `LSTM(hidden, layers)` up to these. Above, they are widths.
_LARGEST_KERNEL, _LARGEST_STRIDE, _MOST_STACKED = 7, 2, 4

Arguments = tuple[list[Any], dict[str, Any]]


def complete(spec: Spec, flow: Flow) -> Arguments:
    """The arguments to make the layer with. A call that could mean two things is refused with a line for each."""
    assert spec.make is not None
    call = _Call(spec.make, spec.args, spec.kwargs, flow)
    call.refuse_unknown_options()
    if call.is_ours and call.first == "num_groups":
        call.complete_channels()
    if call.make in (nn.Softmax, nn.LogSoftmax) and not call.args and call.kwargs.get("dim") is None:
        if len(flow.shape) > 2:
            raise ValueError(
                f"with no dim, PyTorch takes axis {int(len(flow.shape) > 3)} of this input, not the last. "
                f"Name the axis: {call.name}(dim=-1)"
            )
        call.kwargs = {name: value for name, value in call.kwargs.items() if name != "dim"}
    is_short = call.takes_size() and call.leaves_size_out(spec.has_size)
    args = [call.input_size(), *call.args] if is_short else call.args
    if problem := call.problem(args):
        raise TypeError(f"{call.name}: {problem}")
    given = call.signature.bind(*args, **call.kwargs).arguments
    if call.is_ours and call.takes_size() and not is_short:
        call.check_size(given)
    if call.is_ours and "batch_first" in call.parameters and "batch_first" not in given:
        if is_short:
            return args, call.kwargs | {"batch_first": True}
        if len(flow.shape) == 3 and flow.shape[0] == BATCH:
            raise ValueError(
                f"in PyTorch this {call.name} reads [time, batch, features], but here the batch comes first. "
                f"Write {call.line(given | {'batch_first': True})}"
            )
    return args, call.kwargs


class _Call:
    def __init__(self, make: Callable[..., Any], args: list[Any], kwargs: dict[str, Any], flow: Flow) -> None:
        self.make, self.args, self.kwargs, self.flow = make, args, kwargs, flow
        self.name, self.signature = make.__name__, inspect.signature(make)
        self.parameters = self.signature.parameters
        self.first, self.second = [*self.parameters, "", ""][:2]
        # Whether the arguments are those of a layer of `nn`, as they also are in a subclass with no `__init__`.
        self.is_ours = inspect.isclass(make) and make.__init__.__module__.startswith(f"{nn.__name__}.")

    def refuse_unknown_options(self) -> None:
        if not self.is_ours or self.make in (nn.Parallel, nn.Identity):
            return
        if unknown := [name for name in self.kwargs if name not in self.parameters]:
            rest = [
                *map(spelled, self.args),
                *(f"{k}={spelled(v)}" for k, v in self.kwargs.items() if k not in unknown),
            ]
            raise TypeError(
                f"{self.name} has no {' or '.join(unknown)} here; it takes {', '.join(self.parameters) or 'nothing'}. "
                f"Without that, write {self.name}({', '.join(rest)})"
            )

    def complete_channels(self) -> None:
        """GroupNorm's input size comes second, after the number of groups."""
        if len(self.flow.shape) < 2:
            raise ValueError(f"{self.name}: its input has no axis to take num_channels from")
        channels, given = self.flow.shape[1], self.kwargs.get("num_channels", [*self.args, None, None][1])
        if _is_whole(given):
            if given != channels:
                whole = self.signature.bind(*self.args, **self.kwargs).arguments
                raise self._wrong_size("num_channels", channels, whole)
        elif self.args:
            self.args = [self.args[0], channels, *self.args[1:]]
        else:
            self.kwargs = self.kwargs | {"num_channels": channels}

    def takes_size(self) -> bool:
        first = self.parameters.get(self.first)
        if first is None or first.kind > first.POSITIONAL_OR_KEYWORD or first.default is not first.empty:
            return False
        annotation = getattr(first.annotation, "__name__", str(first.annotation))
        return (first.annotation is first.empty or "int" in annotation) and not (
            self.is_ours and first.name in _NOT_SIZES
        )

    def input_size(self) -> int:
        if self.flow.tokens is not None:
            return self.flow.tokens
        if self.first == "num_embeddings":
            raise ValueError(f"{self.name}: give the network --tokens N, or write {self.name}(N, width)")
        if len(self.flow.shape) < 2:
            raise ValueError(f"{self.name}: its input has no axis to take {self.first} from")
        return self.flow.shape[1 if self.first in _CHANNELS else -1]

    def problem(self, args: list[Any]) -> str | None:
        """Why the layer cannot be called with these and the keywords, if it cannot."""
        try:
            given = self.signature.bind(*args, **self.kwargs).arguments
        except TypeError as error:
            return f"{error}; it takes {', '.join(self.parameters) or 'none'}"
        for name, value in given.items() if is_built_in(self.make) or self.is_ours else ():
            parameter = self.parameters[name]
            if isinstance(parameter.default, bool) and not isinstance(value, bool):
                return f"{name} must be True or False, not {value!r}"
            if parameter.annotation == "int" and not _is_whole(value):
                return f"{name} must be a whole number, not {value!r}"
            if name == "nonlinearity" and not isinstance(value, str):
                return f"{name} must be a name, not {value!r}"
        return None

    def leaves_size_out(self, has_size: bool | None) -> bool:
        """`has_size` is what the line's spelling suggests: True for `nn.Conv2d`, False for `LazyConv2d`."""
        if self.first in self.kwargs or has_size is False:
            return self.first not in self.kwargs
        fits_short, fits_whole = not self.problem([1, *self.args]), not self.problem(self.args)
        if not (fits_short and fits_whole):
            return fits_short or (not fits_whole and inspect.isclass(self.make) and not self._begins_with_size())
        if not inspect.isclass(self.make):
            return False
        if self.is_ours and self.second in ("eps", "embedding_dim"):
            return isinstance(self.args[0], float)
        if self.is_ours and (has_size or not self._is_usual_without_size()):
            return False
        if isinstance(self.args[0], (Spec, Written)):
            return self.parameters[self.second].default is inspect.Parameter.empty
        if self._begins_with_size():
            whole, short = (self.signature.bind(*size, *self.args, **self.kwargs).arguments for size in ([], [1]))
            meant = self.line(whole | {"batch_first": True} if self.second == "hidden_size" and self.is_ours else whole)
            raise ValueError(
                f"{self.args[0]} could be the input size or {self.second}. If it is the input size, write {meant}; "
                f"if not, {self.line(short)}"
            )
        return True

    def check_size(self, given: dict[str, Any]) -> None:
        size = given[self.first]
        if self.first == "num_embeddings" or not _is_whole(size) or size == (actual := self.input_size()):
            return
        advice = ""
        if self.args and not self.problem([1, *self.args]) and self.second != "eps":
            short = self.signature.bind(1, *self.args, **self.kwargs).arguments
            advice = f". If {size} is meant as {self.second}, write {self.line(short)}"
        raise self._wrong_size(self.first, actual, given, advice)

    def _wrong_size(self, name: str, actual: int, given: dict[str, Any], advice: str = "") -> ValueError:
        return ValueError(
            f"{self.name}: {name} is {given[name]} here, but the input has {actual}. "
            f"Leave the size out, and it follows the input: {self.line(given, name)}{advice}"
        )

    def line(self, given: dict[str, Any], size: str | None = None) -> str:
        """The call without its input size, and with every option named, so that it has one meaning."""
        parts = []
        for name, value in given.items():
            parameter = self.parameters[name]
            if parameter.kind is parameter.VAR_KEYWORD:
                parts += [f"{key}={spelled(item)}" for key, item in value.items()]
            elif parameter.kind is parameter.VAR_POSITIONAL:
                parts += map(spelled, value)
            elif name != (size or self.first):
                is_named = parameter.default is not parameter.empty
                parts.append(f"{name}={spelled(value)}" if is_named else spelled(value))
        return f"{self.name}({', '.join(parts)})"

    def _begins_with_size(self) -> bool:
        has_axis = len(self.flow.shape) > 1 and (self.first != "num_embeddings" or self.flow.tokens is not None)
        return has_axis and bool(self.args) and _is_whole(self.args[0]) and self.args[0] == self.input_size()

    def _is_usual_without_size(self) -> bool:
        first, second, third = [*self.args, 1, 1][:3]
        if self.second == "out_channels":
            strides = third if isinstance(third, (tuple, list)) else [third]
            return second < first and second <= _LARGEST_KERNEL and max(strides) <= _LARGEST_STRIDE
        if self.second == "hidden_size":
            return second < first and second <= _MOST_STACKED
        return first < self.input_size()  # heads


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
