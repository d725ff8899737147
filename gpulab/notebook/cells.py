"""Runs the body of a cell magic."""

from __future__ import annotations

import ast
from collections.abc import Callable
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
    statements = shell.compile(tree, file, "exec")
    expression = last and shell.compile(ast.Expression(last), file, "eval")

    def run() -> Any:
        exec(statements, shell.user_global_ns, shell.user_ns)
        return expression and eval(expression, shell.user_global_ns, shell.user_ns)

    return run
