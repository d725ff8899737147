"""`%%gpulab profile`, `%%gpulab watch` and `%gpulab memory`."""

from __future__ import annotations

import argparse
import keyword
from pathlib import Path
from typing import Any, TypeVar

from IPython.core.error import UsageError

from gpulab.inspect.memory import MemoryStats, memory_report, memory_stats
from gpulab.inspect.profile import Profile, profile
from gpulab.inspect.roofline import ceilings
from gpulab.notebook import session
from gpulab.notebook.cells import compile_cell
from gpulab.notebook.commands import Command
from gpulab.runtime import device as runtime

T = TypeVar("T")
_BASELINE = "memory baseline"


def _configure_profile(parser: argparse.ArgumentParser) -> None:
    about = "the variable that gets the cell's profile (default: _profile); on a single line, the profile to show"
    parser.add_argument("name", nargs="?", default="_profile", help=about)
    parser.add_argument("--compare", metavar="PROFILE", help="show how it differs from this earlier profile")
    parser.add_argument("--trace", metavar="FILE", type=Path, help="also write a trace that Perfetto opens")
    parser.add_argument("--no-roofline", action="store_true", help="do not measure the device's ceilings")


def _profile(arguments: argparse.Namespace, cell: str | None, shell: Any) -> Any:
    before = arguments.compare and _find(arguments.compare, Profile, "%%gpulab profile NAME", shell)
    if arguments.trace and (arguments.trace.is_dir() or not arguments.trace.parent.is_dir()):
        raise UsageError(f"profile: cannot write a file at {arguments.trace}")
    if cell is None:
        _present(_find(arguments.name, Profile, "%%gpulab profile NAME", shell), before, arguments)
        return None
    if not arguments.name.isidentifier() or keyword.iskeyword(arguments.name):
        raise UsageError(f"profile: {arguments.name!r} cannot be the name of a variable")
    run = compile_cell(shell, cell)
    try:
        with profile() as result:
            shell.user_ns[arguments.name] = result
            value = run()
    except KeyboardInterrupt:
        _present(result, before, arguments)
        raise
    _present(result, before, arguments)
    return value


def _present(result: Profile, before: Profile | None, arguments: argparse.Namespace) -> None:
    from gpulab.notebook import profile_view, theme

    if arguments.trace:
        result.export_chrome_trace(arguments.trace)
    if before is not None:
        comparison = result.compare(before)
        theme.show(*profile_view.comparison_parts(comparison), text=comparison.table())
    device = runtime.current_if_open()
    measurable = result.gpu_us and device is not None and device.info == result.device and not arguments.no_roofline
    profile_view.show_profile(result, ceilings() if measurable else None)


def _watch(arguments: argparse.Namespace, cell: str | None, shell: Any) -> Any:
    from gpulab.notebook.watch_view import watch_live

    run = compile_cell(shell, cell or "")
    with watch_live():
        return run()


def _configure_memory(parser: argparse.ArgumentParser) -> None:
    baseline = parser.add_mutually_exclusive_group()
    baseline.add_argument("--baseline", action="store_true", help="later reports show the use since now")
    baseline.add_argument("--since", metavar="STATS", help="show the use since this result of gl.memory_stats()")
    parser.add_argument("--top", metavar="N", type=int, default=15, help="how many places to list (default: 15)")


def _memory(arguments: argparse.Namespace, cell: str | None, shell: Any) -> None:
    from gpulab.notebook import memory_view, theme

    if arguments.top < 1:
        raise UsageError(f"memory: --top must be at least 1, not {arguments.top}")
    residents = runtime.current().residents
    if arguments.baseline:
        residents[_BASELINE] = memory_stats()
    since = arguments.since and _find(arguments.since, MemoryStats, "gl.memory_stats()", shell)
    report = memory_report(since or residents.get(_BASELINE), shell.user_ns)
    theme.show(*memory_view.memory_parts(report, arguments.top), text=report.table(arguments.top))


def _find(expression: str, kind: type[T], maker: str, shell: Any) -> T:
    unknown = expression.isidentifier() and expression not in shell.user_ns
    value = None if unknown else session.evaluate(expression, shell)
    if not isinstance(value, kind):
        raise UsageError(f"{expression} is not a {kind.__name__}; {maker} makes one")
    return value


COMMANDS = [
    Command("profile", "time every dispatch of a cell, down to its GLSL", _profile, _configure_profile, "either"),
    Command("watch", "live timings while a cell runs", _watch, form="cell"),
    Command("memory", "device memory over time, and the largest buffers", _memory, _configure_memory),
]
