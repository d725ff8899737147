"""Runs the body of a cell magic."""

from __future__ import annotations

import ast
import asyncio
import inspect
from collections.abc import Callable, Coroutine
from types import CodeType
from typing import Any


def compile_cell(shell: Any, cell: str) -> Callable[[], Any]:
    """A function that runs the cell in the user's namespace, and returns the value of its last expression.

    Errors reach the caller, and line numbers count the magic's own line, as the user sees them.
    """
    blank = cell[: len(cell) - len(cell.lstrip())].count("\n")  # IPython drops these
    source = "# %%gpulab\n" + "\n" * blank + shell.transform_cell(cell)
    running = shell.displayhook.exec_result
    file = shell.compile.cache(source, getattr(running, "execution_count", None) or 0)
    tree = shell.transform_ast(shell.compile.ast_parse(source, filename=file))
    last = tree.body.pop().value if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    with shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if shell.autoawait else 0):
        parts = [shell.compile(tree, file, "exec")]
        parts += [shell.compile(ast.Expression(last), file, "eval")] if last else []

    def evaluate(code: CodeType) -> Any:
        return eval(code, shell.user_global_ns, shell.user_ns)

    async def run_awaiting() -> Any:
        return [await evaluate(code) if _awaits(code) else evaluate(code) for code in parts][-1]

    def run() -> Any:
        return _run_to_end(run_awaiting()) if any(map(_awaits, parts)) else [evaluate(code) for code in parts][-1]

    return run


def _awaits(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_COROUTINE)


def _run_to_end(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """In a loop of its own: the kernel's is busy with this magic, and profiles and interrupts need this thread."""
    kernels = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            return runner.run(coroutine)
    finally:
        asyncio._set_running_loop(kernels)
