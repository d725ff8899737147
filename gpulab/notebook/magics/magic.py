"""The `%gpulab` magic: it finds the commands, reads their arguments and completes their names."""

from __future__ import annotations

import argparse
import importlib
import numbers
import pkgutil
import re
from typing import Any, NoReturn

from IPython.core.error import UsageError

from gpulab.notebook.magics import commands, session
from gpulab.notebook.magics.commands import Command
from gpulab.notebook.magics.mistakes import told_briefly
from gpulab.runtime import device as runtime

_PIECE = re.compile(r"""'[^']*'|"[^"]*"|.""", re.DOTALL)
_QUOTED = re.compile(r"""(--[\w-]+=)?(?:'([^']*)'|"([^"]*)")""")
_PREFIXES = {"line": "%gpulab", "cell": "%%gpulab", "either": "%%gpulab"}


class _HelpShown(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    """Reports to the notebook, where a plain parser would exit."""

    def options(self) -> dict[str, argparse.Action]:
        return {option: action for action in self._actions for option in action.option_strings}

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{self.prog}: {message}\n{self.format_usage().rstrip()}")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise _HelpShown


def register(shell: Any) -> None:
    """Adds `%gpulab` and `%%gpulab` to an IPython shell."""

    def gpulab(line: str, cell: str | None = None) -> Any:
        return run(line, cell, shell)

    gpulab.__doc__ = describe_commands()
    shell.register_magic_function(gpulab, "line_cell")
    for prefix in ("%gpulab", "%%gpulab"):
        shell.set_hook("complete_command", complete, str_key=prefix)


def all_commands() -> dict[str, Command]:
    names = [f"{commands.__name__}.{found.name}" for found in pkgutil.iter_modules(commands.__path__)]
    found = [command for name in names for command in getattr(importlib.import_module(name), "COMMANDS", ())]
    return {command.name: command for command in sorted(found, key=lambda command: command.name)}


def run(line: str, cell: str | None, shell: Any) -> Any:
    """Runs one use of the magic. Beside its own arguments, a command finds its whole text in `arguments.line`."""
    name, *words = split_words(line) or ["--help"]
    if name in ("--help", "-h") and cell is None:
        print(f"{describe_commands()}\n\n{describe_state(shell)}")
        return None
    known = all_commands()
    if name not in known:
        problem = "needs a command" if name.startswith("-") else f"has no command {name!r}"
        raise UsageError(f"%gpulab {problem}. The commands are: {', '.join(known)}")
    command = known[name]
    try:
        parser, arguments = _parser(command), argparse.Namespace(line=line.partition(name)[2].strip())
        parser.parse_intermixed_args(_in_parsers_spelling(words, parser, shell), arguments)
    except _HelpShown:
        return None
    except UsageError:
        if cell is not None:
            command.refused(words, shell)
        raise
    if command.form == "cell" and cell is None:
        raise UsageError(f"{name} takes a whole cell: write %%gpulab {name} on the cell's first line")
    if command.form == "line" and cell is not None:
        raise UsageError(f"{name} takes one line: write %gpulab {name}, with a single %")
    with told_briefly(f"{'%' if cell is None else '%%'}gpulab {line.strip()}", shell):
        return command.run(arguments, cell, shell)


def _in_parsers_spelling(words: list[str], parser: _Parser, shell: Any) -> list[str]:
    """As in Python, an option may have underscores, and a number may be given by its variable."""
    options, spelled = parser.options(), list[str]()
    for word in words:
        name, *value = word.partition("=")
        takes_number = spelled and spelled[-1] in options and options[spelled[-1]].type in (int, float)
        if takes_number and isinstance(shell.user_ns.get(word), numbers.Real):
            word = str(shell.user_ns[word])
        elif "_" in name and (option := name.replace("_", "-")) in options:
            word = "".join([option, *value])
        spelled.append(word)
    return spelled


def split_words(line: str) -> list[str]:
    """Splits at spaces outside quotes and brackets, so `x[:, 0]` is one word. A word that starts with # ends it."""
    words, depth = [""], 0
    for piece in _PIECE.findall(line):
        if piece == "#" and not words[-1]:
            break
        depth += (piece in ("(", "[", "{")) - (piece in (")", "]", "}"))
        if piece.isspace() and depth <= 0:
            words.append("")
        else:
            words[-1] += piece
    return [
        session.Quoted("".join(quoted.groups(""))) if (quoted := _QUOTED.fullmatch(word)) else word
        for word in words
        if word
    ]


def describe_commands() -> str:
    uses = {f"{_PREFIXES[command.form]:>8} {name}": command.summary for name, command in all_commands().items()}
    width = max(map(len, uses), default=0)
    rows = [f"{use:<{width}}  {summary}" for use, summary in uses.items()]
    return "\n".join(["Build a network on the GPU and see inside it. Every command takes --help.", "", *rows])


def describe_state(shell: Any) -> str:
    device, name = runtime.current_if_open(), session.current_name(shell)
    network = "none yet; start one with %gpulab net NAME --input SHAPE"
    if name is not None:
        net = shell.user_ns[name]
        count = sum(parameter.numel() for parameter in net.parameters())
        network = f"{name}, with {count:,} parameters in blocks: {', '.join(dict(net.named_children())) or 'none yet'}"
    return f"Device:  {device.info.name if device else 'none is open yet'}\nNetwork: {network}"


def complete(shell: Any, event: Any) -> list[str]:
    """The words that may follow. IPython keeps those that begin with what was typed."""
    known = all_commands()
    prefix, *words = event.text_until_cursor.split()
    if len(words) <= (not event.text_until_cursor[-1].isspace()):
        unfit = "line" if prefix.startswith("%%") else "cell"
        return [name for name, command in known.items() if command.form != unfit]
    if words[0] not in known:
        return []
    command = known[words[0]]
    options = _parser(command).options()
    if event.symbol.startswith("-"):
        return [option for option in options if option.startswith("--")]
    before = options.get(words[-2] if event.symbol and len(words) > 1 else words[-1])
    if before is not None and before.choices:
        return [str(choice) for choice in before.choices]
    variables = [name for name in shell.user_ns if name[0] != "_" and name not in shell.user_ns_hidden]
    return [*command.completions(), *variables]


def _parser(command: Command) -> _Parser:
    parser = _Parser(prog=f"{_PREFIXES[command.form]} {command.name}", description=command.summary)
    command.configure(parser)
    return parser
