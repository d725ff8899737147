"""Shows each op's result to `gl.values` and `gl.patch`. An op is the outermost call: its insides are not seen."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, Self

from gpulab.autograd import engine
from gpulab.capturing.arguments import tensors_of
from gpulab.graph import Node, mode
from gpulab.importing.running import Run
from gpulab.inspect.model.calls import map_tensors
from gpulab.inspect.values.diverting import Diversion
from gpulab.inspect.values.op_functions import op_functions
from gpulab.inspect.values.unfused_attention import UNFUSED, Unfused
from gpulab.nn.module import Module
from gpulab.ops.attention.dot_product import attention_weights
from gpulab.runtime import device as runtime
from gpulab.runtime.origin import Origin, current_origin, scope
from gpulab.tensors.tensor import Shape, Tensor

WEIGHTS = "attention_weights"

Function = Callable[..., Any]
Arguments = tuple[Any, ...]


class Site(NamedTuple):
    """Where an op is called, in terms that hold in every pass.

    A stock layer has no `place`: the user's line is then the one that calls the model, and may be any.
    """

    module: weakref.ref[Module] | None
    place: tuple[str, int] | None
    name: str


class Call(NamedTuple):
    """One call of an op. `modules` are those that it is inside, and `inputs` its tensors with their versions before."""

    site: Site
    origin: Origin
    modules: list[Module]
    inputs: dict[Tensor, int]

    def has_changed(self, x: Tensor) -> bool:
        """Whether this result is an input that was written in place."""
        return x in self.inputs and self.inputs[x] != x.storage.version


class Watcher:
    """A context in which ops are seen. It counts the calls at each site: within the pass, or outside any module."""

    is_patch = False

    def __init__(self) -> None:
        self._in_pass, self._outside = Counter[Site](), Counter[Site]()

    def __enter__(self) -> Self:
        observer = mode.observer or Observer()
        if self in observer.watchers:
            raise RuntimeError(f"{type(self).__name__.lower()}: it is already in use; make another for the inner block")
        self._stream = stream = runtime.current().stream
        stream.cannot_replay("it calls gl.values or gl.patch")
        _diversions.hold()
        with stream.lock:  # while anyone listens, captured functions run plainly
            stream.listeners += (self._hear,)
        observer.watchers = sorted([*observer.watchers, self], key=lambda each: not each.is_patch)
        mode.observer = observer
        return self

    def __exit__(self, *error: object) -> None:
        mode.observer.watchers = [each for each in mode.observer.watchers if each is not self]
        if not mode.observer.watchers:
            mode.observer = None
        with self._stream.lock:
            self._stream.listeners = tuple(each for each in self._stream.listeners if each != self._hear)
        _diversions.release()

    def _hear(self, dispatch: object) -> None:
        pass

    def begin_pass(self) -> None:
        self._in_pass.clear()

    def number(self, site: Site) -> int:
        """How many calls at this site came before the one that it counts now."""
        counts = self._outside if site.module is None else self._in_pass
        counts[site] += 1
        return counts[site] - 1

    def see(self, call: Call, results: list[Tensor]) -> list[Tensor]:
        """Returns the results that the program goes on with."""
        raise NotImplementedError

    def wants_weights(self, call: Call, shape: Shape) -> bool:
        """Whether fused attention has to make its weights."""
        raise NotImplementedError

    def miss_weights(self, call: Call, shape: Shape) -> None:
        """Nobody wanted them."""


class Observer:
    """The state of one thread. Its public methods stand in for the diverted functions."""

    def __init__(self) -> None:
        self.watchers: list[Watcher] = []  # patches first, so that what is kept is what the program went on with
        self.is_muted = False
        self._is_in_op = False
        self._modules: list[tuple[Module, tuple[str, int]]] = []  # those being called, each with its caller's line

    def layer(self, original: Function, args: Arguments, kwargs: dict[str, Any]) -> Any:
        for watcher in () if self._modules else self.watchers:
            watcher.begin_pass()
        self._modules.append((args[0], current_origin()[:2]))
        try:
            return original(*args, **kwargs)
        finally:
            self._modules.pop()

    def op(self, original: Function, args: Arguments, kwargs: dict[str, Any], name: str | Function) -> Any:
        if self._is_in_op:
            return original(*args, **kwargs)
        return self._shown(_name_of(name, args), [*args, *kwargs.values()], lambda: original(*args, **kwargs))

    def imported_step(self, original: Function, args: Arguments, kwargs: dict[str, Any]) -> Any:
        if self._is_in_op:
            return original(*args)
        run, step = args
        name = step.args[0].name if step.op == "own_gradient" else step.op.partition(".")[0]
        return self._shown(name, run.resolve(step.args), lambda: original(*args))

    def unseen(self, original: Function, args: Arguments, kwargs: dict[str, Any]) -> Any:
        with self._muted():
            return original(*args, **kwargs)

    def weights(self, original: Function, args: Arguments, kwargs: dict[str, Any]) -> Any:
        """These are shown even inside another op."""
        return self._shown(WEIGHTS, args, lambda: original(*args, **kwargs))

    def attention(self, original: Function, args: Arguments, kwargs: dict[str, Any], unfused: Unfused) -> Any:
        def attend(*args: Any, **kwargs: Any) -> Any:
            call, (shape, plainly) = self._call(WEIGHTS, args), unfused(original, *args, **kwargs)
            if any(watcher.wants_weights(call, shape) for watcher in self.watchers):
                return plainly()
            for watcher in self.watchers:
                watcher.miss_weights(call, shape)
            with self._muted():  # one kind of attention may call another
                return original(*args, **kwargs)

        return self.op(attend, args, kwargs, "attention")

    def _call(self, name: str, arguments: Sequence[Any]) -> Call:
        origin = current_origin()
        site = Site(None, origin[:2], name)
        if self._modules:
            module, caller = self._modules[-1]
            site = Site(weakref.ref(module), None if site.place == caller else site.place, name)
        inputs = {x: x.storage.version for argument in arguments for x in tensors_in(argument)}
        return Call(site, origin, [module for module, _ in self._modules], inputs)

    def _shown(self, name: str, arguments: Sequence[Any], compute: Callable[[], Any]) -> Any:
        call, was_in_op = self._call(name, arguments), self._is_in_op
        self._is_in_op = True
        try:
            result = compute()
        finally:
            self._is_in_op = was_in_op
        made = shown = tensors_in(arguments[0] if name == "set_item" else result)
        with self._muted():
            for watcher in self.watchers if made else ():
                shown = watcher.see(call, shown)
        if shown is made:
            return result
        replacements = iter(shown)
        return map_tensors(lambda _: next(replacements), result)

    @contextmanager
    def _muted(self) -> Iterator[None]:
        before, self.is_muted = self.is_muted, True
        try:
            yield
        finally:
            self.is_muted = before


def _name_of(name: str | Function, args: Arguments) -> str:
    return name if isinstance(name, str) else name(args[0])


def tensors_in(value: Any) -> list[Tensor]:
    """It does not go through a list of numbers, which may be long."""
    if isinstance(value, (tuple, list)) and value and isinstance(value[0], Tensor):
        return tensors_of(value)
    return [value] if isinstance(value, Tensor) else []


class Onlooker(Protocol):
    """Unlike a watcher it changes nothing about what runs, and it sees backward and the insides of ops too."""

    def op(self, name: str, compute: Callable[[], Any], arguments: Iterable[Any]) -> Any: ...

    def backward(self, compute: Callable[[], Sequence[Any]], node: Node, gradients: Iterable[Any]) -> Sequence[Any]: ...


_onlookers: dict[int, Onlooker] = {}  # by thread


@contextmanager
def looking_on(onlooker: Onlooker) -> Iterator[None]:
    """Inside it, this thread's ops and their backwards are called through the onlooker."""
    thread = threading.get_ident()
    _diversions.hold()
    _onlookers[thread] = onlooker
    try:
        yield
    finally:
        del _onlookers[thread]
        _diversions.release()


def _node_backward(original: Function, args: Arguments, kwargs: dict[str, Any]) -> Any:
    onlooker = _onlookers.get(threading.get_ident())
    return original(*args) if onlooker is None else onlooker.backward(lambda: original(*args), *args[:2])


def _diverted(function: Function, method: Function, *extra: Any) -> Diversion:
    def observed(original: Function, args: Arguments, kwargs: dict[str, Any]) -> Any:
        observer = mode.observer
        if observer is None or observer.is_muted or scope.phase != "forward":
            return original(*args, **kwargs)
        return method(observer, original, args, kwargs, *extra)

    def looked_on(original: Function, args: Arguments, kwargs: dict[str, Any]) -> Any:
        if (onlooker := _onlookers.get(threading.get_ident())) is None:
            return observed(original, args, kwargs)
        name = _name_of(extra[0], args) if method is Observer.op else "attention"
        return onlooker.op(name, lambda: observed(original, args, kwargs), (*args, *kwargs.values()))

    return Diversion(function, looked_on if method in (Observer.op, Observer.attention) else observed)


class _Diversions:
    """They last for as long as any thread has a watcher or an onlooker."""

    def __init__(self) -> None:
        self._lock, self._holders = threading.Lock(), 0

    @functools.cached_property
    def _all(self) -> list[Diversion]:
        return [
            *(_diverted(function, Observer.op, name) for function, name in op_functions().items()),
            *(_diverted(function, Observer.attention, unfused) for function, unfused in UNFUSED.items()),
            _diverted(attention_weights, Observer.weights),
            _diverted(Module.__call__, Observer.layer),
            _diverted(Run.compute, Observer.imported_step),
            _diverted(Run._fold, Observer.unseen),  # a constant is made only in the first pass
            Diversion(engine._input_gradients, _node_backward),
        ]

    def hold(self) -> None:
        with self._lock:
            for diversion in () if self._holders else self._all:
                diversion.begin()
            self._holders += 1

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            for diversion in () if self._holders else self._all:
                diversion.end()


_diversions = _Diversions()
