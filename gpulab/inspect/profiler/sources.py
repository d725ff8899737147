"""Takes the GLSL of a dispatch apart into the files that it was made from."""

from __future__ import annotations

import re

from gpulab.inspect.profiler.dispatches import TimedDispatch
from gpulab.runtime.compiler import lowering
from gpulab.runtime.compiler.dispatch import ELEMENTWISE

GENERATED = "loads and stores"

_MARK = re.compile(r'^#line \d+ "([^"]*)"\n', re.MULTILINE)
_DECLARATION = re.compile(r"^// (?=(?:constant|input|output|inout) [\w ,*\[\]]+;)", re.MULTILINE)


def source_files(dispatch: TimedDispatch) -> dict[str, str]:
    """The text of each file, the one to read first at the front. What fusion wrote is under GENERATED."""
    head, *marked = _MARK.split(dispatch.source)
    if lowering.GENERATED not in marked[::2]:
        return {dispatch.shader: _MARK.sub("", dispatch.source)}
    files, current = {lowering.GENERATED: head}, lowering.GENERATED
    for name, text in zip(marked[::2], marked[1::2], strict=True):
        if name not in files and not name.endswith(".comp"):
            files[current] += f'#include "{name}"\n'
        files[name] = files.get(name, "") + text
        current = name
    files[GENERATED] = files.pop(lowering.GENERATED)
    own = [name for name in files if name.endswith(".comp")]
    first = [GENERATED, *own] if dispatch.shader == ELEMENTWISE else [*own, GENERATED]
    rest = sorted(files.keys() - set(first), key=lambda name: (name.startswith(("include/", "functions/")), name))
    return {name: _DECLARATION.sub("", files[name]).strip("\n") for name in [*first, *rest]}
