"""Reads the reference or the variant after a kernel in a magic: a function, or a formula in the kernel's names."""

from __future__ import annotations

import ast
import builtins
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from IPython.core.error import UsageError

from gpulab.building.source import global_names
from gpulab.kernels import Kernel
from gpulab.notebook.magics import session


def function_of(text: str, kernel: Kernel, shell: Any) -> Callable[..., Any]:
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except SyntaxError as error:
        if assignment := re.fullmatch(r"\s*(\w+)(\[i\])?\s*=(.+?);?", text):
            raise UsageError(
                f'a formula is only what {assignment[1]} should be: write "{assignment[3].strip()}"'
            ) from None
        raise UsageError(f"cannot read {text}: {error.msg}") from None
    used = global_names(f"lambda: ({text}\n)")
    read = [name for name, role in kernel.roles.items() if role != "output"]
    own = [*read, *kernel.pushed, *kernel.constants]
    for name in used:
        if name not in own and name not in shell.user_ns and not hasattr(builtins, name):
            raise UsageError(f'{name}, in "{text}", {_unknown(name, kernel, [*read, *kernel.pushed])}')
    if not isinstance(tree, ast.Lambda) and any(name in used for name in read or own):
        function = session.evaluate(f"lambda {', '.join(name for name in own if name in used)}: ({text}\n)", shell)
        function.__name__ = text
        return function
    function = session.evaluate(text, shell)
    if not callable(function):
        raise UsageError(f"{text} is neither a function nor a formula in {', '.join(read or own)}")
    return function


def _unknown(name: str, kernel: Kernel, own: list[str]) -> str:
    if name in kernel.written:
        return f"is what {kernel.name} writes; a formula makes that of {', '.join(own)}"
    if name in ("i", "row", "column"):
        return "has no value: a formula works on whole arrays, so it needs no index"
    if name == "np":
        return "is not imported: run `import numpy as np`"
    advice = f"; did you mean np.{name}?" * isinstance(getattr(np, name, None), np.ufunc)
    return f"is neither a variable nor one of {kernel.name}'s names ({', '.join(own)}){advice}"
