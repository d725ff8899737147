"""`%%gpulab kernel`, and `%gpulab check`, `trace`, `bench`, `tune` and `shader`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import itertools
import keyword
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from IPython.core.error import UsageError

from gpulab import kernels
from gpulab.errors import LimitError, ShaderError
from gpulab.kernels import Kernel, KernelOp, editing
from gpulab.kernels.network_tuning import tune
from gpulab.kernels.pairing import forward_of
from gpulab.kernels.tracing import MemoryModel
from gpulab.nn.module import Module
from gpulab.notebook.html import theme
from gpulab.notebook.magics import answered, kernel_cells, kernel_formulas, session
from gpulab.notebook.magics.commands import Command
from gpulab.notebook.views import kernel_views
from gpulab.notebook.views.trace_view import trace_panel

_SETTING = re.compile(r"(\w+)=(?!=)(.+)", re.DOTALL)
_KERNEL = re.compile(r"\w+(\[\w+\]|\.\w+)*(\.specialise\(.*\))?")  # and no expression that runs ops
_REFERENCE = 'a function such as np.matmul, another kernel, or a formula in the kernel\'s names such as "a @ b"'


@contextlib.contextmanager
def _briefly() -> Iterator[None]:
    """The fault is in the user's GLSL, and the message has its line, so no traceback is shown."""
    try:
        yield
    except (ShaderError, LimitError) as error:
        lines = [f"{type(error).__name__}: {error}"]
        error._render_traceback_ = lambda: lines  # type: ignore[union-attr]
        raise


def _configure_kernel(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the variable for the kernel")
    parser.add_argument("--no-guard", action="store_true", help="run without bounds checks, once it passes `check`")


def _kernel(arguments: argparse.Namespace, cell: str | None, shell: Any) -> None:
    with _briefly():
        kernel_cells.define(_variable(arguments.name), kernel_cells.listing_of(cell), not arguments.no_guard, shell)


def _variable(name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(f"{name!r} cannot be a variable's name")
    return str(name)


def _add_workload(parser: argparse.ArgumentParser, words: str, about: str) -> None:
    parser.usage = f"%(prog)s {words} [options]"
    parser.add_argument("words", nargs="+", metavar="KERNEL ...", help=about)
    parser.add_argument("--inputs", metavar="FUNCTION", help="takes sizes and returns a dict of the kernel's arguments")
    parser.add_argument("--into", metavar="NAME", help="also keep the result in this variable")


def _configure_check(parser: argparse.ArgumentParser) -> None:
    about = f"the kernel; the reference: {_REFERENCE}; and any arguments or sizes, as a=2.0 or n=100,4096"
    _add_workload(parser, "KERNEL [REFERENCE] [NAME=VALUE ...]", about)
    parser.add_argument("--rtol", type=float, help="the relative tolerance (default: 1e-4 for float32)")
    parser.add_argument("--atol", type=float, help="the absolute tolerance (default: rtol of a typical value)")


def _check(arguments: argparse.Namespace, cell: str | None, shell: Any) -> None:
    functions, settings = _read(arguments, shell, most=2)
    result = kernels.check(*functions, **{"rtol": arguments.rtol, "atol": arguments.atol} | settings)
    _present(result, kernel_views.check_parts(result), arguments, shell)


def _configure_trace(parser: argparse.ArgumentParser) -> None:
    about = 'the kernel, and any arguments or sizes, as n=4096. Or an expression that runs built-in ops, as "a @ b"'
    _add_workload(parser, "KERNEL [NAME=VALUE ...] | EXPRESSION", about)
    parser.add_argument("--op", metavar="NAME", help="which of an expression's dispatches (default: the heaviest)")
    parser.add_argument("--workgroup", metavar="N", type=int, help="trace only this one")
    parser.add_argument("--step", metavar="N", type=int, default=0, help="draw from this many barriers on")
    for each in dataclasses.fields(MemoryModel):
        about = "of the GPU that it is judged for (default: %(default)s)"
        parser.add_argument(f"--{each.name.replace('_', '-')}", metavar="N", type=int, default=each.default, help=about)


def _trace(arguments: argparse.Namespace, cell: str | None, shell: Any) -> None:
    options = {each.name: getattr(arguments, each.name) for each in dataclasses.fields(MemoryModel)}
    options |= {"op": arguments.op, "workgroups": arguments.workgroup}
    first, *others = map(str, arguments.words)
    if (not others and _KERNEL.fullmatch(first)) or any(map(_SETTING.fullmatch, arguments.words)):
        (subject,), settings = _read(arguments, shell, most=1)
        settings = answered.with_defaults(forward_of(subject), settings)
    else:
        _refuse_replacing(arguments, shell)
        subject, settings = functools.partial(session.evaluate, " ".join([first, *others]), shell), {}
    with _briefly():
        result = kernels.trace(subject, **options | settings)
    _present(result, [trace_panel(result, arguments.step)], arguments, shell)


def _configure_bench(parser: argparse.ArgumentParser) -> None:
    about = 'kernels, functions such as gl.matmul and formulas such as "a @ b"; and any arguments or sizes, as n=4096'
    _add_workload(parser, "KERNEL [VARIANT ...] [NAME=VALUE ...]", about)
    parser.add_argument("--repeats", metavar="N", type=int, help="timed runs of each (default: about 0.2 s of them)")
    parser.add_argument("--backward", action="store_true", help="time forward and backward, and compare the gradients")


def _bench(arguments: argparse.Namespace, cell: str | None, shell: Any) -> None:
    functions, settings = _read(arguments, shell)
    result = kernels.bench(*functions, **{"backward": arguments.backward, "repeats": arguments.repeats} | settings)
    _present(result, kernel_views.bench_parts(result), arguments, shell)


def _configure_tune(parser: argparse.ArgumentParser) -> None:
    about = f"the kernel; the reference: {_REFERENCE}; the constants to try, as TILE=8,16,32; and any sizes, as n=4096"
    about += ". Or a network and a batch of its inputs, to find the fastest tiles of the built-in kernels"
    _add_workload(parser, "KERNEL [REFERENCE] [NAME=VALUES ...] | NETWORK INPUT ...", about)
    parser.add_argument("--autocast", action="store_true", default=None, help="a network, in mixed precision")
    parser.add_argument("--no-backward", action="store_true", help="a network's forward pass alone")
    parser.add_argument("--seconds", type=float, default=120, help="for a network (default: %(default)s)")
    parser.add_argument("--repeats", metavar="N", type=int, help="timed runs of each (default: about 0.2 s of them)")
    parser.add_argument("--rtol", type=float, help="the relative tolerance (default: 1e-4 for float32)")


def _tune(arguments: argparse.Namespace, cell: str | None, shell: Any) -> None:
    first = str(arguments.words[0])
    if not _SETTING.fullmatch(first) and isinstance(net := session.evaluate(first, shell), Module):
        return _tune_network(net, arguments, shell)
    functions, settings = _read(arguments, shell, most=2)
    result = kernels.tune(*functions, **{"repeats": arguments.repeats, "rtol": arguments.rtol} | settings)
    _present(result, kernel_views.tuning_parts(result), arguments, shell)


def _tune_network(net: Module, arguments: argparse.Namespace, shell: Any) -> None:
    name, *words = arguments.words
    if not words:
        raise UsageError(f"tune needs a batch of the size that {name} trains with, as in %gpulab tune {name} x[:64]")
    inputs = [session.evaluate(str(word), shell) for word in words]
    found = tune(
        net, *inputs, autocast=arguments.autocast, backward=not arguments.no_backward, seconds=arguments.seconds
    )
    _present(found, [kernel_views.network_tuning_html(name, found)], arguments, shell)


def _present(result: object, parts: list[Any], arguments: argparse.Namespace, shell: Any) -> None:
    if arguments.into:
        shell.user_ns[arguments.into] = result
    theme.show(*parts, text=repr(result))


def _refuse_replacing(arguments: argparse.Namespace, shell: Any) -> None:
    if arguments.into and isinstance(shell.user_ns.get(_variable(arguments.into)), (Kernel, KernelOp)):
        raise UsageError(f"--into {arguments.into} would replace that kernel; name a new variable for the result")


def _read(arguments: argparse.Namespace, shell: Any, most: int | None = None) -> tuple[list[Any], dict[str, Any]]:
    """The kernel and the functions after it, and the values of the words like `n=100`."""
    _refuse_replacing(arguments, shell)
    for word, following in itertools.pairwise(arguments.words):
        if word.endswith(("=", ",")) or ("=" in word and following.isdigit()):
            raise UsageError(f"there is a space after `{word}`; a setting has none, as in n=64,128")
    matches = [_SETTING.fullmatch(word) for word in arguments.words]
    words = [str(word) for word, match in zip(arguments.words, matches, strict=True) if not match]
    kernel = session.evaluate(words[0], shell) if words else None
    if not isinstance(kernel, (Kernel, KernelOp)):
        first = words[0] if words else "the first word"
        raise UsageError(f"{first} is not a kernel. The kernel comes first, and %%gpulab kernel NAME makes one")
    if most == 1 and words[1:]:
        raise UsageError(f"expected one kernel, and then settings such as n=64, but got {words[1]}")
    if most and len(words) > most:
        raise UsageError(f'expected a kernel and one reference; put a formula in quotes: "{" ".join(words[1:])}"')
    functions = [kernel_formulas.function_of(word, forward_of(kernel), shell) for word in words[1:]]
    settings = {match[1]: _value(match, forward_of(kernel), shell) for match in matches if match}
    settings |= {"inputs": session.evaluate(str(arguments.inputs), shell)} if arguments.inputs else {}
    return [kernel, *functions], settings


def _value(setting: re.Match[str], kernel: Kernel, shell: Any) -> Any:
    try:
        return session.evaluate(setting[2], shell)
    except UsageError:
        if setting[1] in kernel.allocated:
            raise UsageError(f'a formula is only what {setting[1]} should be: write "{setting[2]}"') from None
        raise


def _configure_shader(parser: argparse.ArgumentParser) -> None:
    about = "a shader such as norm/softmax, a folder such as matmul, or a function such as gelu; without it, list all"
    parser.add_argument("name", nargs="?", help=about)
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--edit", action="store_true", help="load it into a new cell; running that cell swaps it in")
    action.add_argument("--copy", action="store_true", help="load it into a new cell as a kernel of your own")
    action.add_argument("--restore", action="store_true", help="put the original back; without a name, all of them")


def _shader(arguments: argparse.Namespace, cell: str | None, shell: Any) -> None:
    name = arguments.name
    if (cell is not None or arguments.edit or arguments.copy) and not name:
        raise UsageError("shader: needs a name; %gpulab shader lists them")
    if cell is not None and (arguments.edit or arguments.copy or arguments.restore):
        raise UsageError("shader: --edit, --copy and --restore take one line, with a single %")
    with _briefly():
        if cell is not None:
            file, uses = editing.find_file(name), kernels.swap_shader(name, kernel_cells.listing_of(cell))
            tried = "" if uses else " Nothing has used it yet, so any compile error will come at its first use."
            print(f"Swapped {file} in.{tried} To put it back: %gpulab shader {name} --restore")
        elif arguments.restore:
            restored = kernels.restore_shader(name)
            print(f"Put back {', '.join(restored)}." if restored else "Nothing was swapped.")
        elif arguments.copy:
            variable = "my_" + re.sub(r"\W", "_", PurePosixPath(name).stem)
            shell.set_next_input(f"%%gpulab kernel {variable}\n{kernels.copy_shader(name).rstrip()}")
        elif arguments.edit:
            shell.set_next_input(f"%%gpulab shader {editing.find_file(name)}\n{kernels.shader_source(name).rstrip()}")
        elif len(files := editing.matching_files(name) if name else kernels.shader_files()) > 1:
            theme.show(kernel_views.shader_list(files), text="\n".join(files))
        else:
            theme.show(kernel_views.shader_panel(files[0]), text=kernels.shader_source(files[0]))


def _shader_names() -> list[str]:
    return [file.rpartition(".")[0] for file in kernels.shader_files()]


COMMANDS = [
    Command("kernel", "make a gl.Kernel of the cell's GLSL", _kernel, _configure_kernel, "cell"),
    Command("check", "a kernel against a reference at awkward sizes, and where it is wrong", _check, _configure_check),
    Command("trace", "which thread touches which element; transactions and bank conflicts", _trace, _configure_trace),
    Command("bench", "time kernels side by side, on the roofline", _bench, _configure_bench),
    Command("tune", "find and remember the fastest constants or tiles", _tune, _configure_tune),
    Command("shader", "read, edit or copy a built-in shader", _shader, _configure_shader, "either", _shader_names),
]
