"""Calls a module with other weights than its own, as meta-learning does. The name is `torch.func`'s."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpulab.capturing import depend_on
from gpulab.errors import missing_names
from gpulab.nn.module import Module
from gpulab.tensors.tensor import Tensor

Tensors = Mapping[str, Tensor]


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Tensors | Sequence[Tensors],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """`module(*args, **kwargs)`, with these tensors in place of the parameters and buffers that have their names.

    Gradients reach the given tensors. With `tie_weights`, a weight with several names is replaced under all of them.
    With `strict`, every weight must be given, and nothing else.
    """
    parts = (
        [parameter_and_buffer_dicts] if isinstance(parameter_and_buffer_dicts, Mapping) else parameter_and_buffer_dicts
    )
    given = {name: x for part in parts for name, x in part.items()}
    own = dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])
    if tie_weights:
        stand_ins = {own[name]: x for name, x in given.items() if name in own}
        if clashes := [name for name, x in given.items() if name in own and stand_ins[own[name]] is not x]:
            raise ValueError(f"functional_call: {clashes[0]} is tied to a weight that was given another tensor")
        given |= {name: stand_ins[x] for name, x in own.items() if x in stand_ins}
    if strict and (unmatched := sorted(given.keys() ^ own.keys())):
        raise RuntimeError(f"functional_call: missing or unexpected: {', '.join(unmatched)}")
    places = []
    for name in given.keys() & own.keys():
        path, _, attribute = name.rpartition(".")
        depend_on(owner := module.get_submodule(path), attribute)
        places.append((vars(owner), attribute, name))
    try:
        for attributes, attribute, name in places:
            attributes[attribute] = given[name]
        return module(*(() if args is None else args if isinstance(args, tuple) else (args,)), **(kwargs or {}))
    finally:
        for attributes, attribute, name in places:
            attributes[attribute] = own[name]


if not TYPE_CHECKING:
    __getattr__ = missing_names(
        globals(),
        dict.fromkeys(
            ("grad", "grad_and_value", "vjp", "jacrev", "jacfwd", "hessian"), "use gl.autograd and its functional"
        )
        | {"vmap": "give the function a batch axis, or write a loop and capture it"},
    )
