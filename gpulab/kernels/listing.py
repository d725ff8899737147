"""GLSL as its author sees it, so that messages can point at a line of the cell, the string or the file."""

from __future__ import annotations

import re
from dataclasses import dataclass

from gpulab.errors import ShaderError
from gpulab.runtime.compiler import frame, scanning, shaders
from gpulab.runtime.compiler.declarations import DeclarationError, Declarations, parse
from gpulab.runtime.compiler.frame import PRELUDE

_COMPLAINT = re.compile(r"^ERROR: (?:(.+?):(\d+): )?(.*)$", re.MULTILINE)
_NOISE = ("compilation terminated", "compilation errors", "preprocessing errors")
_QUALIFIED = re.compile(
    r"'(?:layout\([^)]*\))?(?: *\b(?:readonly|writeonly|temp|highp|const|global|uniform)\b)+ (\w+)'"
)
_MISSING_FILE = re.compile(r"no shader file '(?:include/)?(.*)'")
_OPERATORS = {"and": "&&", "or": "||", "not": "!", "elif": "else if"}
_UNFINISHED = r"(?!#|(if|for|while|else)\b[^=]*$).*[\w\])]"
_SHOWN = 3
_HINTS = [
    (
        r"unexpected (IN|OUT|INOUT|BUFFER|SHARED|SAMPLE|FLAT|SMOOTH|PATCH)\b.*IDENTIFIER|Reserved word",
        "that word is GLSL's own",
    ),
    (
        r"structure\{[^}]*uint x,[^},]*uint y\}",
        "an int64 has no operators: write op_add(a, op_to_int64(1)), op_lt(a, b)",
    ),
    (r"unexpected STAR|no operation '\^'.*float", "a power is pow(x, y), or x * x"),
    (r"no operation '%'.*float", "for floats it is mod(x, y)"),
    (r"explicit typecast", "a conversion is written float(x)"),
    (r"cannot convert from '(\w+)' to '(\w+)'", r"convert it with \2(...)"),
    (r"scalar integer expression required", "an index is a whole number: convert it with uint(...)"),
    (r"boolean expression expected", "compare it, as in x != 0"),
    (r"void function cannot return", "write the result into an output, as in y[i] = ..."),
    (r"entry point cannot return", "write `void main()`"),
    (r"can't modify a uniform", "sizes and constants cannot change: copy it into a variable"),
    (r"can't modify a readonly", "an input cannot be written: declare it as output or inout"),
    (r"array size must be a constant", "sizes are known only at the call: use a #define"),
    (r"Too (few|many) args in [Mm]acro (\w+)", r"if \2 is a tensor, \2(...) takes an index for each of its sizes"),
    (r"can only apply to 'in'", "it ends with `in;`"),
    (r"GL_EXT_shader_atomic_float", "there are no float atomics: write each thread's share, and sum those"),
    (r"'(threads|groups|flops)' : (undeclared|no matching)", r"it is declared as `\1 n;`, with no `=` or brackets"),
    (r"'(i|row|column)' : undeclared", r"only a body is given \1; in a function, work it out or pass it in"),
    (r"'col' : undeclared", "a body calls it column"),
    (r"'(np|math|torch|gl|std)' : undeclared", "GLSL's functions have no prefix: exp(x), sqrt(x)"),
    (r"'(M_)?(PI|pi)' : undeclared", "define it: const float PI = 3.14159265;"),
    (r"'f?(exp|log|sqrt|pow|sin|cos|tanh|abs|max|min|floor)f?(?<=f)' : no matching", r"in GLSL it is \1"),
    (r"'f(abs|max|min|mod)' : no matching", r"in GLSL it is \1"),
    (r"'(relu|gelu|silu)' : no matching", r'it is op_\1, from #include "functions/activations.glsl"'),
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

    def line_at(self, position: int) -> int:
        return self.text.count("\n", 0, position) + 1

    def error(self, name: str, position: int, message: str) -> ShaderError:
        """A complaint about the character at `position`."""
        return self.error_at(name, self.mark, self.line_at(position), message)

    def error_at(self, name: str, file: str, line: int, message: str) -> ShaderError:
        return ShaderError(f"{name}: {self.place(file, line)}: {message}\n{self.excerpt(file, line)}")

    def parse(self, name: str) -> Declarations:
        try:
            code, seen = scanning.without_comments(shaders.expand(self.text, self.mark, {PRELUDE})), {PRELUDE}
            # Codegen puts the files of the functions that it calls before it, and none may come twice.
            called = shaders.called_functions(code, set(re.findall(r"op_\w+", code)))
            frame.included(frame.function_files(called, False), seen)
            return parse(shaders.expand(self.text, self.mark, seen))
        except DeclarationError as error:
            raise self.error_at(name, error.file, error.line, error.message) from None
        except ShaderError as error:
            raise self.explain(name, str(error)) from None

    def explain(self, name: str, log: str) -> ShaderError:
        """The compiler's log as an error that shows the first faulty lines."""
        if (missing := _MISSING_FILE.search(log)) and (position := self.text.find(f'"{missing[1]}"')) >= 0:
            return self.error(name, position, log)
        complaints: dict[tuple[str, str], str] = {}
        for file, line, message in _COMPLAINT.findall(log):
            if not any(noise in message for noise in _NOISE):
                message = _QUALIFIED.sub(r"'\1'", " ".join(message.removeprefix("'' :").split()))
                complaints.setdefault(self._origin(file, line, message), message.partition(" (or there is no")[0])
        parts = []
        for (file, line), message in list(complaints.items())[:_SHOWN]:
            if not line:
                parts.append(message)
                continue
            hint = self._hint(message, int(line) if file == self.mark else None)
            message += f" ({hint})" * bool(hint)
            parts.append(
                f"{self.place(file, int(line))}: {message}\n{self.excerpt(file, int(line), before=1)}".rstrip()
            )
        return ShaderError(f"{name}: " + ("\n".join(parts) or log))

    def _origin(self, file: str, line: str, message: str) -> tuple[str, str]:
        """In the code that gpulab adds, only the names are the user's; so a complaint there goes to the name's line."""
        word = re.search(r"^'(\w+)'|unexpected (\w+)", message) if line and "." not in file else None
        code = re.sub(r"//.*", "", self.text)
        if word and (
            use := re.search(rf"(\[|\b(constant|input|output|inout)\b)[^;]*\b{word[1] or word[2].lower()}\b", code)
        ):
            return self.mark, str(code.count("\n", 0, use.end()) + 1)
        return file, line

    def _hint(self, message: str, line: int | None) -> str:
        if line is not None and "syntax error" in message:
            lines = [each.partition("//")[0].strip() for each in self.text.split("\n")[:line]]
            if word := re.search(r"\b(and|or|not|elif)\b", lines[-1]):
                return f"in GLSL `{word[1]}` is written `{_OPERATORS[word[1]]}`"
            above = next((n for n in range(len(lines) - 1, 0, -1) if lines[n - 1]), 0)
            if (
                "SEMICOLON" in message.partition("expecting")[2]
                and above
                and re.fullmatch(_UNFINISHED, lines[above - 1])
            ):
                return f"is a semicolon missing at the end of line {above + self.first_line - 1}?"
        return next((found.expand(hint) for pattern, hint in _HINTS if (found := re.search(pattern, message))), "")

    def _clamped(self, line: int) -> int:
        """The compiler notices an open bracket only after the last line."""
        return max(1, min(line, self.text.rstrip().count("\n") + 1))
