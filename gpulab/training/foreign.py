"""Tells PyTorch's models, losses and optimisers from gpulab's, which have the same names. PyTorch is never imported."""

from __future__ import annotations

from gpulab.training.errors import ArgumentTypeError


def is_from_pytorch(thing: object) -> bool:
    """For a function, a class or an instance, also of a subclass."""
    kinds = (thing if isinstance(thing, type) else type(thing)).__mro__
    return any(str(getattr(each, "__module__", "")).partition(".")[0] == "torch" for each in (thing, *kinds))


def refuse_pytorch_model(op: str, model: object) -> None:
    if is_from_pytorch(model) and hasattr(model, "named_modules"):
        raise ArgumentTypeError(op, "the model is PyTorch's; import it first: model = gl.from_torch(model, (x,))")


def refuse_pytorch(op: str, what: str, thing: object, ours: str) -> None:
    if is_from_pytorch(thing):
        raise ArgumentTypeError(op, f"{what} is PyTorch's; make it with {ours}, which has the same names")
