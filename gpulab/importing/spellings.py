"""ATen has many names for one thing. A program has one, so that the table is short and patterns are simple."""

from __future__ import annotations

from typing import Any

from gpulab.importing.aten import OPS

_RESHAPES = "view reshape _unsafe_view view_as reshape_as flatten unflatten squeeze unsqueeze ravel".split()  # noqa: SIM905
_CASTS = "to", "_to_copy", "type_as"
_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "empty_strided": 0, "zero": 0}
_NEW_NAMES = {
    "lift_fresh": "clone",
    "lift_fresh_copy": "clone",
    "bmm": "matmul",
    "mm": "matmul",
    "mv": "matmul",
    "dot": "matmul",
    "concat": "cat",
    "concatenate": "cat",
    "_softmax": "softmax",
    "_log_softmax": "log_softmax",
    "split_with_sizes": "split",
    "unsafe_split": "split",
    "unsafe_chunk": "chunk",
    "_unsafe_index": "index",
    "true_divide": "div",
    "divide": "div",
    "multiply": "mul",
    "clip": "clamp",
    "__and__": "bitwise_and",
    "__or__": "bitwise_or",
    "__xor__": "bitwise_xor",
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
    "_adaptive_avg_pool2d": "adaptive_avg_pool2d",
    "nll_loss_nd": "nll_loss",
    "nll_loss2d": "nll_loss",
    "cross_entropy_loss": "cross_entropy",
}


def canonical(
    name: str, overload: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
    """An op's name and arguments in the program. A shape or a type is taken from the result that PyTorch worked out."""
    bare = name.removeprefix("new_").removesuffix("_like")
    if name in _RESHAPES and overload != "dtype":
        return "reshape", (args[0], result.shape), {}
    if name in ("expand", "expand_as", "broadcast_to"):
        return "expand", (args[0], result.shape), {}
    if name in ("t", "transpose", "permute"):
        order = list(range(rank := len(result.shape)))
        if name == "permute":
            order = [axis % rank for axis in args[1]]
        elif rank:
            a, b = args[1:] or (0, -1)
            order[a], order[b] = order[b], order[a]
        return "permute", (args[0], order), {}
    if name in _CASTS:
        return "to", (args[0], result.dtype), {}
    if bare in _FILLS or bare in ("full", "scalar_tensor") or (name == "fill" and overload == "Scalar"):
        return "full", (result.shape, _FILLS.get(bare, args[-1]), result.dtype), {}
    if bare in ("rand", "randn"):
        return bare, (result.shape, result.dtype), {}
    if name in ("copy", "fill"):
        return "copy", (args[1], result.shape, result.dtype), {}
    if name in ("arange", "linspace", "eye", "randint", "randperm"):
        return name, args, {"dtype": result.dtype}
    if name in ("dropout", "feature_dropout") and not (args[1] and args[2]):
        return "alias", args[:1], {}
    if name in ("_softmax", "_log_softmax"):
        args = args[:2]
    name = _NEW_NAMES.get(name, name)
    return f"{name}.{overload}" if f"{name}.{overload}" in OPS else name, args, kwargs
