"""Ops with a backward of the user's own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gpulab.autograd.second_order import refusal
from gpulab.errors import type_name
from gpulab.graph import Edge, edge_to, mode, no_grad, record
from gpulab.ops.creation import zeros
from gpulab.tensors.storage import serials
from gpulab.tensors.tensor import Shape, Tensor


class FunctionCtx:
    """What `forward` leaves for `backward`: tensors through `save_for_backward`, anything else as attributes."""

    def __init__(self, edges: list[Edge | None]) -> None:
        self.needs_input_grad = tuple(edge is not None for edge in edges)
        self._edges = edges
        self.saved_tensors: tuple[Any, ...] = ()
        self._dirty: tuple[Tensor, ...] = ()
        self._non_differentiable: tuple[Tensor, ...] = ()
        self._materialize_grads = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keeps tensors as `saved_tensors`. Backward raises if one has been changed in place since."""
        for x in tensors:
            if not (x is None or isinstance(x, Tensor)):
                raise TypeError(f"save_for_backward: takes tensors; keep a {type_name(x)} as an attribute of ctx")
        self.saved_tensors = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Says that forward changed these inputs in place. It must return them."""
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Says that these outputs have no gradient."""
        self._non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """With False, the gradient of an unused output arrives as None instead of zeros."""
        self._materialize_grads = value

    if TYPE_CHECKING:  # attributes are the user's to add

        def __getattr__(self, name: str) -> Any: ...


class Function:
    """An op with its own backward, as in PyTorch. Subclass it and call `apply`:

        class Square(gl.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x * x

            @staticmethod
            def backward(ctx, grad_y):
                (x,) = ctx.saved_tensors
                return 2 * x * grad_y

    `backward` takes a gradient for each output and returns one, or None, for each input. With a static method
    `setup_context(ctx, inputs, output)`, `forward` takes no ctx. `create_graph=True` differentiates `backward`, so
    it must then work from saved inputs and outputs, and not from other results of `forward`.
    """

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("Function: a subclass needs a static method forward(ctx, ...)")

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NotImplementedError("Function: a subclass needs a static method backward(ctx, ...)")

    @classmethod
    def apply(cls, *inputs: Any) -> Any:
        """Runs forward, and records backward as its gradient."""
        name, first_new = cls.__name__, next(serials)
        ctx = FunctionCtx([edge_to(x) if mode.recording else None for x in inputs])
        with no_grad():
            if setup_context := getattr(cls, "setup_context", None):
                result = cls.forward(*inputs)
                setup_context(ctx, inputs, result)
            else:
                result = cls.forward(ctx, *inputs)
        several = isinstance(result, (tuple, list))
        results = list(result) if several else [result]
        saved, dirty, constant = ctx.saved_tensors, set(map(id, ctx._dirty)), set(map(id, ctx._non_differentiable))
        ctx.saved_tensors = ctx._dirty = ctx._non_differentiable = ()  # the graph holds them, and lets go of them
        if any(ctx.needs_input_grad):
            _check_dirty(name, dirty, results)
        tensors = {i: x for i, x in enumerate(results) if isinstance(x, Tensor)}
        # An output may be an input, or a tensor that the user keeps, whose own graph must stay as it is.
        outputs = [x if id(x) in dirty else x.detach() for x in tensors.values()]
        for i, x in zip(tensors, outputs, strict=True):
            results[i] = x
        tracked = [i for i, x in tensors.items() if id(x) not in constant]
        as_output = {id(x): results[i] for i, x in tensors.items() if id(x) in dirty or not _is_among(x, inputs)}
        kept = [as_output.get(id(x), x) for x in saved]
        # Nothing says how an intermediate result depends on the inputs, and taking it for a constant would be wrong.
        for position, x in enumerate(saved):
            if _is_intermediate(x, first_new) and id(x) not in as_output and any(ctx.needs_input_grad):
                reason = f"{name} has no second derivative: it saves a tensor that is neither an input nor an output"
                (kept[position],) = refusal(reason, ctx._edges, [x])
        layouts = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in results]
        shapes = [x.shape if isinstance(x, Tensor) else None for x in inputs]

        def backward(*arguments: Any) -> tuple[Any, ...]:
            arrived = dict(zip(tracked, arguments, strict=False))
            gradients = [arrived.get(i) for i in range(len(layouts))]
            for i, layout in enumerate(layouts):
                if gradients[i] is None and layout and ctx._materialize_grads:
                    gradients[i] = zeros(layout[0], dtype=layout[1])
            ctx.saved_tensors = arguments[len(tracked) :]
            try:
                return _checked_gradients(name, cls.backward(ctx, *gradients), shapes)
            finally:
                ctx.saved_tensors = ()

        record(name, [results[i] for i in tracked], inputs, backward, kept, differentiable=True)
        return tuple(results) if several else results[0]


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a `Function`'s backward that cannot be differentiated, so that a second derivative is refused."""

    @functools.wraps(backward)
    def unrecorded(ctx: FunctionCtx, *gradients: Any) -> Any:
        with no_grad():
            returned = backward(ctx, *gradients)
        if not mode.recording:
            return returned
        reason = f"{backward.__qualname__} is once_differentiable, so it has no second derivative"
        results = returned if isinstance(returned, (tuple, list)) else [returned]
        return refusal(reason, [*ctx._edges, *map(edge_to, gradients)], results)

    return unrecorded


def _is_among(x: Tensor, values: tuple[Any, ...]) -> bool:
    return any(x is value for value in values)


def _is_intermediate(x: Tensor | None, first_new: int) -> bool:
    return x is not None and x.dtype.is_floating_point and x.storage.serial > first_new and not x.requires_grad


def _check_dirty(name: str, dirty: set[int], results: list[Any]) -> None:
    if not dirty <= set(map(id, results)):
        raise RuntimeError(f"{name}: forward must return the tensors that it marks dirty")
    for x in results:
        if id(x) in dirty and (x.base is not None or (x.requires_grad and x.is_leaf)):
            raise RuntimeError(f"{name}: cannot change in place a view, or a leaf that requires gradients; clone() it")


def _checked_gradients(name: str, returned: Any, shapes: list[Shape | None]) -> tuple[Any, ...]:
    gradients = tuple(returned) if isinstance(returned, (tuple, list)) else (returned,)
    if len(gradients) < len(shapes) or any(extra is not None for extra in gradients[len(shapes) :]):
        raise RuntimeError(
            f"{name}: backward returned {len(gradients)} gradients for the {len(shapes)} inputs of forward; "
            "return None for an input that has none"
        )
    for position, (gradient, shape) in enumerate(zip(gradients, shapes, strict=False)):
        if gradient is None:
            continue
        if shape is None or not isinstance(gradient, Tensor):
            wanted = "None, since that is no tensor" if shape is None else "a tensor or None"
            raise TypeError(f"{name}: backward returned a {type_name(gradient)} for input {position}, not {wanted}")
        pairs = zip(reversed(shape), reversed(gradient.shape), strict=False)
        if gradient.ndim < len(shape) or any(size not in (1, given) for size, given in pairs):
            raise RuntimeError(
                f"{name}: backward returned shape {gradient.shape} for input {position} of shape {shape}"
            )
    return gradients[: len(shapes)]
