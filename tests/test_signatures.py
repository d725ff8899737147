"""Every name that we share with PyTorch takes PyTorch's keywords, in its order and with its defaults.

What is in C++ is described by the stubs that PyTorch generates, or else by its ATen schema; the rest, by `inspect`.
"""

import ast
import functools
import inspect
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import gpulab as gl

NO_DEFAULT, UNKNOWN = inspect.Parameter.empty, object()
# `ops/spelling.py` takes these for every op.
FOR_EVERY_OP = {"out", "memory_format", "layout", "pin_memory", "non_blocking"}
# Why these keywords may differ, each as "owner.name(keyword)" or as "(keyword)" for any name.
EXCUSED = {
    "the stubs show what is no keyword, or spell it wrongly": """
        F.one_hot(input) (args) (cls) (from_) (implicit) (scalar) (scalar1) (scalar2) (element) (test_element)
        gl.linspace(steps) gl.logspace(steps) gl.tensor(device) gl.tensor(requires_grad) Tensor.requires_grad_(mode)
        Tensor.new(other) Tensor.new(storage) (tensor_indices_or_sections) tensor_split(indices) (sections)
    """,
    "one parameter takes it by position, and another by keyword": """
        gl.max(other) gl.min(other) Tensor.max(other) Tensor.min(other) Tensor.view(dtype)
        gl.scatter(value) Tensor.scatter(value) Tensor.scatter_(value)
    """,
    "in PyTorch it comes after `out` or a private parameter": """
        gl.norm(dtype) F.softmax(dtype) F.log_softmax(dtype) F.normalize(out)
    """,
    "PyTorch deprecates it": "nn.Hardtanh(min_value) nn.Hardtanh(max_value)",
    "gpulab has no named axes, pickles or matmuls with a type of their own": """
        (names) (out_dtype) (pickle_module) (pickle_protocol) gl.load(mmap)
    """,
    "indices have no gradient": "gl.tril_indices(requires_grad) gl.triu_indices(requires_grad)",
}


class Argument(NamedTuple):
    name: str
    position: int | None
    default: object


def literal(node):
    try:
        return UNKNOWN if (value := ast.literal_eval(node)) is ... else value
    except ValueError:
        return UNKNOWN


@functools.cache
def stubs(file, owner=None):
    """The overloads of each function, but for those that take axes by name."""
    body = ast.parse((Path(torch.__file__).parent / "_C" / file).read_text()).body
    body = next(node.body for node in body if getattr(node, "name", "") == owner) if owner else body
    overloads = defaultdict(list)
    for node in body:
        if isinstance(node, ast.FunctionDef) and "EllipsisType" not in ast.unparse(node.args):
            given = node.args
            defaults = [NO_DEFAULT] * (len(given.args) - len(given.defaults)) + list(map(literal, given.defaults))
            found = [
                Argument(arg.arg, i, default) for i, (arg, default) in enumerate(zip(given.args, defaults, strict=True))
            ]
            found += [
                Argument(arg.arg, None, NO_DEFAULT if default is None else literal(default))
                for arg, default in zip(given.kwonlyargs, given.kw_defaults, strict=True)
            ]
            overloads[node.name].append(found)
    return overloads


def arguments(function):
    return [
        Argument(each.name, i if each.kind is each.POSITIONAL_OR_KEYWORD else None, each.default)
        for i, each in enumerate(inspect.signature(function).parameters.values())
        if each.kind is not each.VAR_KEYWORD
    ]


def overloads_of(function, name):
    if inspect.isfunction(function) or (inspect.isclass(function) and inspect.isfunction(function.__init__)):
        function = (
            getattr(function, "__globals__", {}).get(f"_{name}", function) if takes_anything(function) else function
        )
        return [arguments(function)] if not takes_anything(function) else []
    if inspect.isclass(function):
        return []
    if inspect.ismethoddescriptor(function):
        return stubs("__init__.pyi", "TensorBase")[name]
    return stubs("_VariableFunctions.pyi")[name] or schema(function.__name__)


def schema(name):
    found = getattr(getattr(torch.ops.aten, name, None), "default", None)
    overload = []
    for i, each in enumerate(found._schema.arguments if found else ()):
        default = each.default_value if each.has_default_value() else NO_DEFAULT
        default = (default[0] if default else None) if isinstance(default, list) else default  # the same for each axis
        overload.append(
            Argument("input" if each.name == "self" else each.name, None if each.kwarg_only else i, default)
        )
    return [overload] if overload else []


def takes_anything(function):
    return list(inspect.signature(function).parameters) == ["args", "kwargs"]


def differences(ours, overloads, is_op):
    own = {each.name: each for each in arguments(ours)}
    kinds = {each.kind for each in inspect.signature(ours).parameters.values()}
    theirs = defaultdict(list)
    for each in (each for overload in overloads for each in overload):
        theirs[each.name].append(each)
    for name, forms in theirs.items():
        if name == "self" or name[0] == "_" or (is_op and name in FOR_EVERY_OP):
            continue
        if name not in own:
            if inspect.Parameter.VAR_KEYWORD not in kinds:
                yield name, "is missing"
            continue
        places = {each.position for each in forms}
        if None not in places and own[name].position not in places and inspect.Parameter.VAR_POSITIONAL not in kinds:
            yield name, f"should be at {places}"
        defaults = [each.default for each in forms if each.default is not NO_DEFAULT]
        if defaults and own[name].default is NO_DEFAULT and inspect.Parameter.VAR_POSITIONAL not in kinds:
            yield name, "should have a default"
        elif defaults and not any(same(own[name].default, default) for default in defaults):
            yield name, f"should default to {defaults}"


def same(ours, theirs):
    """None says that the default is worked out later, which only a call can show. The op table makes those."""
    return ours in (None, NO_DEFAULT) or theirs in (None, UNKNOWN) or callable(theirs) or ours == theirs


OWNERS = {
    "gl": (gl, torch),
    "Tensor": (gl.Tensor, torch.Tensor),
    "F": (gl.nn.functional, torch.nn.functional),
    "nn": (gl.nn, torch.nn),
    "init": (gl.nn.init, torch.nn.init),
}


@pytest.mark.parametrize("owner", OWNERS)
def test_keywords_and_defaults_are_pytorchs(owner):
    ours, theirs = OWNERS[owner]
    found, compared = {}, 0
    for name, function in vars(ours).items():
        if (
            name[0] != "_"
            and callable(function)
            and callable(peer := vars(theirs).get(name) or getattr(theirs, name, None))
        ):
            overloads = overloads_of(peer, name)
            compared += bool(overloads)
            for keyword, trouble in differences(function, overloads, owner in ("gl", "Tensor")) if overloads else ():
                found[f"{owner}.{name}({keyword})"] = trouble
    assert compared >= {"gl": 250, "Tensor": 350, "F": 60, "nn": 90, "init": 10}[owner]
    excused = tuple(" ".join(EXCUSED.values()).split())
    assert not (wrong := [f"{key} {trouble}" for key, trouble in found.items() if not key.endswith(excused)]), (
        "; ".join(wrong)
    )
