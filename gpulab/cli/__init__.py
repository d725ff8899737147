"""The `gpulab` command. Each module here is a subcommand: a docstring, `configure(parser)` and `run(arguments)`."""

from __future__ import annotations

import argparse
import importlib
import io
import pkgutil
import sys
from collections.abc import Sequence

from gpulab.errors import DeviceError


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):  # on Windows a pipe's encoding lacks some of the tables' characters
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    parser = argparse.ArgumentParser(prog="gpulab", description="Build neural networks on any Vulkan GPU.")
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{found.name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        subparser = subcommands.add_parser(found.name, help=summary, description=module.__doc__)
        subparser.set_defaults(subcommand=module.run)
        module.configure(subparser)
    arguments = parser.parse_args(argv)
    try:
        return arguments.subcommand(arguments) or 0
    except DeviceError as error:
        print(f"gpulab: {error}", file=sys.stderr)
        return 1
