"""The subcommands of `%gpulab`. Each module here lists its own in `COMMANDS`."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Command:
    """`run(arguments, cell, shell)` returns what to show, if anything. `cell` is None for a line magic."""

    name: str
    summary: str
    run: Callable[[argparse.Namespace, str | None, Any], Any]
    configure: Callable[[argparse.ArgumentParser], object] = lambda parser: None
    form: Literal["line", "cell", "either"] = "line"
    completions: Callable[[], list[str]] = list  # for its arguments, beyond options and the user's variables
    refused: Callable[[list[str], Any], object] = lambda words, shell: None  # told of a cell whose words do not parse
