"""Turns what is pasted into a block, such as a printed model, into Python that has the same lines."""

from __future__ import annotations

import re

from gpulab.building.source import Source

_ENTRY = re.compile(r"\((\w+|\d+-\d+)\): *(.*)")
_OPENING = re.compile(r"([\w.]+)\(")
_BARE_WORD = re.compile(r"\b(padding|padding_mode)=(same|valid|zeros|reflect|replicate|circular)\b")


def is_printed(source: Source) -> bool:
    """Whether it has lines as `print(model)` gives them: `(fc): Linear(in_features=64, out_features=10)`."""
    return any(_ENTRY.match(line.strip()) for line in source.text.split("\n"))


def as_python(source: Source) -> str:
    lines = [line.strip() for line in source.text.split("\n")]
    if not is_printed(source):
        # A paste often loses the indentation of its first line alone.
        return source.text if any(line.endswith(":") for line in lines) else "\n".join(lines)
    python, depth = [], 0
    for number, line in enumerate(lines, 1):
        name, call = entry.groups() if (entry := _ENTRY.fullmatch(line)) else ("", line)
        call = _BARE_WORD.sub(r'\1="\2"', call)
        label = "" if not name else f'"{name}": ' if depth else f"{name} = " if name.isidentifier() else ""
        if "-" in name:
            raise source.error(number, "these layers are a ModuleList's; write them as they are called: Linear(8) * 3")
        if opening := _OPENING.fullmatch(call):
            if opening[1] != "Sequential":
                raise source.error(
                    number,
                    f"a printed {opening[1]} does not show what its forward does. Write its layers in the order in "
                    "which forward calls them, with the functions between them, such as ReLU() and Flatten()",
                )
            python.append(f"{label}Sequential({{")
            depth += 1
        elif call == ")" and depth:
            depth -= 1
            python.append("})" + "," * bool(depth))
        else:
            python.append(label + call + "," * bool(depth and name))
    return "\n".join(python)
