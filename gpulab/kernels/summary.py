"""What a kernel takes and which constants it runs with, in words, for its `repr` and its panel."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpulab.kernels.kernel import Kernel


def workgroups(kernel: Kernel) -> str:
    texts = []
    for interface in map(kernel.interface_with, in_use(kernel)):
        shape = " x ".join(str(n) for n in interface.workgroup if n > 1) or "1"
        texts.append(shape + f", {interface.shared_bytes} bytes shared" * bool(interface.shared_bytes))
    return "workgroups of " + " or ".join(dict.fromkeys(texts))


def rows(kernel: Kernel) -> list[tuple[str, str]]:
    """Each argument after its kind, and then what `tune` chose."""
    interface, declared, found = kernel.interface, kernel.declared, []
    for binding in interface.bindings:
        operand = declared.operands.get(binding.name)
        text = f"{operand.type} {operand}" if operand else f"{binding.type} {binding.name}[]"
        found.append((kernel.roles[binding.name], text))
    for each in interface.constants:
        if each.name in kernel.required:
            default = f" = {declared.defaults[each.name]}" if each.name in declared.defaults else ""
            count = f"[{len(each.words)}]" * (len(each.words) > 1)
            found.append(("constant", f"{declared.constants.get(each.name, each.kind + count)} {each.name}{default}"))
    used = in_use(kernel)
    for name in kernel.constants:
        found.append(("tunable", f"{name} = {' or '.join(dict.fromkeys(str(each[name]) for each in used))}"))
    for choice in kernel.choices():
        values = " ".join(f"{name}={value}" for name, value in choice.constants.items())
        call = ", ".join(f"{name} {value}" for name, value in ast.literal_eval(choice.signature).items())
        found.append(("tuned", f"{values} {'at' if choice.general else 'only for'} {call}"))
    return found


def in_use(kernel: Kernel) -> list[dict[str, Any]]:
    """The constants of a call that names none. Each size takes the nearest one that was tuned."""
    return [kernel.constants | choice.constants for choice in kernel.choices() if choice.general] or [kernel.constants]
