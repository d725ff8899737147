"""GLSL as its author sees it, so that messages can point at a line of the cell, the string or the file."""

from __future__ import annotations

import re
from dataclasses import dataclass

from gpulab.errors import ShaderError
from gpulab.runtime import shaders

_COMPLAINT = re.compile(r"^ERROR: (?:(.+?):(\d+): )?(.*)$", re.MULTILINE)
_NOISE = ("compilation terminated", "compilation errors", "preprocessing errors")
_SHOWN = 3
_HINTS = [
    (
        r"unexpected (IN|OUT|INOUT|BUFFER|SHARED|SAMPLE|FLAT|SMOOTH|PATCH)\b.*IDENTIFIER|Reserved word",
        "that word is GLSL's own",
    ),
    (r"unexpected STAR", "a power is pow(x, y), or x * x"),
    (r"syntax error(?!.*expecting)|SEMICOLON", "is a semicolon or a bracket missing before it?"),
    (r"left of '\[' is not", "a tensor is flat: write x(row, column), or x[i]"),
    (r"'threadIdx'", "in GLSL it is gl_LocalInvocationID"),
    (r"'blockIdx'", "in GLSL it is gl_WorkGroupID"),
    (r"'blockDim'", "in GLSL it is gl_WorkGroupSize"),
    (r"'__syncthreads'", "in GLSL it is barrier()"),
    (r"'(sigmoid|log1p|expm1|erf)' : no matching", 'it needs #include "math.glsl"'),
]


def normalised(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\0", " ")


@dataclass(frozen=True)
class Listing:
    """`mark` is the file name that the compiler knows the text by. In a cell, the first line is the magic's."""

    text: str
    where: str = ""
    first_line: int = 1
    mark: str = "kernel.comp"

    def place(self, file: str, line: int) -> str:
        if file != self.mark:
            return f"{file}:{line}" if "." in file else "the code that gpulab adds"
        return f"line {self._clamped(line) + self.first_line - 1}{self.where and ' of '}{self.where}"

    def excerpt(self, file: str, line: int, before: int = 0) -> str:
        """A line with its number, after some of those before it."""
        if file == self.mark:
            lines, line, shift = self.text.split("\n"), self._clamped(line), self.first_line - 1
        elif (shaders.ROOT / file).is_file():
            lines, shift = shaders.read(file).split("\n"), 0
        else:
            return ""
        numbers = [n for n in range(1, min(line, len(lines)) + 1) if n == line or lines[n - 1].strip()][-1 - before :]
        return "\n".join(f"{'>' if n == line else ' '} {n + shift:3} | {lines[n - 1].rstrip()}" for n in numbers)

    def error(self, name: str, position: int, message: str) -> ShaderError:
        """A complaint about the character at `position`."""
        line = self.text.count("\n", 0, position) + 1
        return ShaderError(f"{name}: {self.place(self.mark, line)}: {message}\n{self.excerpt(self.mark, line)}")

    def explain(self, name: str, log: str) -> ShaderError:
        """The compiler's log as an error that shows the first faulty lines."""
        complaints: dict[tuple[str, str], str] = {}
        for file, line, message in _COMPLAINT.findall(log):
            if not any(noise in message for noise in _NOISE):
                complaints.setdefault((file, line), " ".join(message.removeprefix("'' :").split()))
        parts = []
        for (file, line), message in list(complaints.items())[:_SHOWN]:
            if not line:
                parts.append(message)
                continue
            message += next((f" ({hint})" for pattern, hint in _HINTS if re.search(pattern, message)), "")
            parts.append(
                f"{self.place(file, int(line))}: {message}\n{self.excerpt(file, int(line), before=1)}".rstrip()
            )
        return ShaderError(f"{name}: " + ("\n".join(parts) or log))

    def _clamped(self, line: int) -> int:
        """The compiler notices an open bracket only after the last line."""
        return max(1, min(line, self.text.rstrip().count("\n") + 1))
