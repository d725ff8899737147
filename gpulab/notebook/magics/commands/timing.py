"""`%%gpulab profile`, `%%gpulab watch` and `%gpulab memory`."""

from __future__ import annotations

import argparse
import builtins
import keyword
from pathlib import Path
from typing import Any, TypeVar

from IPython.core.error import UsageError

from gpulab.inspect.profiler.memory import MemoryStats, memory_report, memory_stats
from gpulab.inspect.profiler.profile import Profile, profile
from gpulab.inspect.profiler.roofline import ceilings
from gpulab.notebook.magics import session
from gpulab.notebook.magics.cells import compile_cell
from gpulab.notebook.magics.commands import Command
from gpulab.runtime import device as runtime
from gpulab.runtime.per_device import PerDevice

T = TypeVar("T")
_UNNAMED = "_profile"
_memory_baseline = PerDevice(memory_stats)


def _configure_profile(parser: argparse.ArgumentParser) -> None:
    about = "the variable that gets the cell's profile (default: _profile); on a single line, the profile to show"
    parser.add_argument("name", nargs="?", default=_UNNAMED, help=about)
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
    name = arguments.name
    if not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(f"profile: {name!r} cannot be the name of a variable")
    if not _is_free(name, shell):
        raise UsageError(f"profile: {name} is in use, and the profile would replace it. Try {name}_profile.")
    run, result = compile_cell(shell, cell), None
    session.warn_of_pytorch("profile", cell, shell)
    try:
        with profile() as result:
            value = run()
    except KeyboardInterrupt:
        if result is not None:
            _keep(result, name, shell, is_whole=False)
            _present(result, before, arguments)
        raise
    _keep(result, name, shell, is_whole=True)
    _present(result, before, arguments)
    return value


def _is_free(name: str, shell: Any) -> bool:
    """Whether a profile may go into this variable."""
    if name in shell.user_ns:
        return name == _UNNAMED or isinstance(shell.user_ns[name], Profile | None)
    return not hasattr(builtins, name)


def _keep(result: Profile, name: str, shell: Any, is_whole: bool) -> None:
    """The cell itself may have taken the name, and part of a profile does not replace a whole one."""
    if name != _UNNAMED and name in shell.user_ns and not (is_whole and _is_free(name, shell)):
        print(f"{name} keeps its value, and this profile is in {_UNNAMED}.")
        name = _UNNAMED
    shell.user_ns[name] = result


def _present(result: Profile, before: Profile | None, arguments: argparse.Namespace) -> None:
    from gpulab.notebook.html import theme
    from gpulab.notebook.views import profile_view

    if arguments.trace:
        result.export_chrome_trace(arguments.trace)
    if before is not None:
        comparison = result.compare(before)
        theme.show(*profile_view.comparison_parts(comparison), text=comparison.table())
    device = runtime.current_if_open()
    measurable = result.gpu_us and device is not None and device.info == result.device and not arguments.no_roofline
    profile_view.show_profile(result, ceilings() if measurable else None)


def _watch(arguments: argparse.Namespace, cell: str | None, shell: Any) -> Any:
    from gpulab.notebook.views.watch_view import watch_live

    run = compile_cell(shell, cell or "")
    with watch_live():
        return run()


def _configure_memory(parser: argparse.ArgumentParser) -> None:
    baseline = parser.add_mutually_exclusive_group()
    baseline.add_argument("--baseline", action="store_true", help="later reports show the use since now")
    baseline.add_argument("--since", metavar="STATS", help="show the use since this result of gl.memory_stats()")
    parser.add_argument("--top", metavar="N", type=int, default=15, help="how many places to list (default: 15)")


def _memory(arguments: argparse.Namespace, cell: str | None, shell: Any) -> None:
    from gpulab.notebook.html import theme
    from gpulab.notebook.views import memory_view
    from gpulab.notebook.widgets import inspector

    if arguments.top < 1:
        raise UsageError(f"memory: --top must be at least 1, not {arguments.top}")
    if arguments.baseline:
        _memory_baseline.renew()
    since = arguments.since and _find(arguments.since, MemoryStats, "gl.memory_stats()", shell)
    variables = shell.user_ns | {"an open inspector": list(vars(inspector).values())}  # that module keeps them
    report = memory_report(since or _memory_baseline.if_made(), variables)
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
