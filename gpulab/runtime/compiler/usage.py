"""How a shader's code uses its operands, which decides what may be fused into it.

Every answer errs one way: what is not plainly so is denied, and the operand then stays an array.
"""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from gpulab.runtime.compiler import scanning
from gpulab.runtime.compiler.declarations import Declarations, Operand

ACCESSORS = ("load_", "load4_", "load8_", "store_", "store4_", "prefetch_", "has_", "data_", "address_")
_TYPE = r"\b(?:void|float|u?int|int64|bool|[iub]?vec\d|mat\d\w*|\w+_t|(?<!#define )[A-Z]\w*)(?:\[\w*\])?"
_LOOP = re.compile(r"\b(for|while|do)\b")
_UNPARSED = re.compile(r"\b(if|else|for|while|do|switch)\b")  # inside a statement, as after a macro
_KEYWORD = re.compile(r"\s*(?:\[\[\w+\]\]\s*)?(\{|(?:if|for|while|switch)\s*\(|do\b|)")


class Use(NamedTuple):
    """An operand with its index: `x[j]` or `x(r, c)`."""

    start: int
    opening: int
    closing: int


class Usage:
    def __init__(self, declared: Declarations) -> None:
        self.declared = declared
        self.code = code = scanning.edited(
            declared.code,
            [
                (start, end, " " * (end - start - declared.code.count("\n", start, end)))
                for start, end in declared.spans
            ],
        )
        pasted = (
            [
                prefix + name
                for prefix in re.findall(r"\b(\w+_)##", code)
                for name in [*declared.operands, *(each.name for each in declared.absent)]
            ]
            if "##" in code
            else []
        )
        self.words = frozenset(re.findall(r"\w+", code) + pasted)

    @functools.cached_property
    def defined(self) -> frozenset[str]:
        """The names that the code gives to its own functions, macros and variables."""
        return frozenset(re.findall(rf"(?:#define|{_TYPE})[ \t]+(\w+)", self.code))

    def accessors(self, name: str) -> list[str]:
        """Those that the code calls for an operand. It may have a `load_x` of its own."""
        taken = self.defined | self.declared.operands.keys() | {*self.declared.constants, *self.declared.sizes}
        return [prefix for prefix in ACCESSORS if prefix + name in self.words and prefix + name not in taken]

    def goes_by_name(self, name: str) -> bool:
        """Whether `x` means the operand. Code that calls its accessors may use that name for something else."""
        if not self.accessors(name) or f"{name}_vec4" in self.words:
            return True
        if name in self.defined or name not in self.words:
            return False
        return bool(re.search(rf"{name}(?<![\w.#]{name})\s*([\[(]|\.\s*length)", self.code))

    @functools.cached_property
    def _scopes(self) -> list[tuple[int, int]]:
        """The macros, the functions and the body."""
        header = scanning.without_directives(self.code[: self.declared.body])
        found = [match.span() for match in scanning.DIRECTIVE.finditer(self.code) if "define" in match[0]]
        found += [(start, start + len(statement)) for start, statement in scanning.statements(header)]
        return [*found, (len(header), len(self.code))]

    def indexings(self, name: str) -> list[Use] | None:
        """Every use of an operand, unless one is not a plain indexing, or might mean something else."""
        code, word = self.code, re.compile(rf"(?<![\w.\"/]){name}\b\s*")
        if f"{name}_vec4" in self.words or re.search(rf"\b{name}\s*\.\s*length|#\s*(define|undef)\s+{name}\b", code):
            return None
        uses, is_hidden, is_in_macro = set(), False, False
        for start, end in self._scopes:
            matches = list(word.finditer(code, start, end))
            indexed = [match for match in matches if code.startswith(("[", "("), match.end())]
            is_macro = code[start:end].lstrip().startswith("#")
            own = rf"{_TYPE}\s+{name}\b|,\s*{name}\s*=(?!=)|#define \w+\([^)]*\b{name}\b"
            if matches and re.search(own, code[start:end]):
                if indexed:
                    return None
                is_hidden = True
            elif len(indexed) < len(matches):
                return None
            is_in_macro |= is_macro and bool(indexed)
            uses |= {Use(match.start(), match.end(), scanning.closing(code, match.end())) for match in indexed}
        return None if is_hidden and is_in_macro else sorted(uses)

    def is_own_element(self, operand: Operand, uses: list[Use]) -> bool:
        """Whether these are uses in a body with one thread for each element, each of that thread's element."""
        declared, first = self.declared, self.declared.first_output
        if declared.body is None or first is None or operand.dims != first.dims or "groups" in declared.formulas:
            return False
        if "threads" in declared.formulas and declared.formulas["threads"] != first.dims:
            return False
        names = set()
        for use in uses:
            index = "".join(self.code[use.opening : use.closing + 1].split())
            if use.start < declared.body or index not in ("[i]", "(i)", "(row,column)"):
                return False
            names |= set(index[1:-1].split(","))
        if not names.isdisjoint({*declared.operands, *declared.constants, *declared.sizes}):
            return False
        word = rf"(?<![\w.])({'|'.join(names)})\b"
        changes = rf"({_TYPE}|#define|\+\+|--)\s*{word}|{word}\s*(\+\+|--|([-+*/%&|^]|<<|>>)?=(?!=))|,\s*{word}\s*;"
        return not re.search(changes, self._macros + self.code[declared.body :])

    @functools.cached_property
    def _macros(self) -> str:
        return "\n".join(scanning.DIRECTIVE.findall(self.code))

    def is_read_once(self, operand: Operand, uses: list[Use]) -> bool:
        """Repeats of `x[i]` outside loops are one load to a compiler."""
        is_own = bool(uses) and self.is_own_element(operand, uses)
        return is_own and not _LOOP.search(self._macros + self.code[self.declared.body : uses[-1].start])

    def is_always_assigned(self, operand: Operand, uses: list[Use]) -> bool:
        """Whether each thread assigns its own element of an output on every path, and before it reads it."""
        if not uses or not self.is_own_element(operand, uses):
            return False
        body = self.code[self.declared.body :]
        macros = re.findall(r"#define[ \t]+(\w+)((?:\\\n|.)*)", self._macros)
        steering = {name for name, text in macros if re.search(r"[;{}]|\b(return|if|else|for|while|do)\b", text)}
        if "#" in body or (steering and {name for name, _ in macros} & set(re.findall(r"\w+", body))):
            return False
        return _Flow(operand.name, f"{{{body}}}").statement(0, False)[1] is True


class _Flow:
    """Definite assignment. The state is whether the element has its value, or None once that is in doubt."""

    def __init__(self, name: str, code: str) -> None:
        self.code = code
        self.needs_value = re.compile(rf"(?<![\w.]){name}\b|\breturn\b")
        self.assignment = re.compile(rf"\s*{name}\s*[\[(][\w\s,]*[\])]\s*=(?!=)")

    def statement(self, start: int, state: bool | None) -> tuple[int, bool | None]:
        """Where the statement at `start` ends, and the state after it."""
        code, head = self.code, _KEYWORD.match(self.code, start)
        assert head is not None
        keyword, at = head[1].rstrip("( \t\n"), head.end()
        if keyword == "{":
            end = scanning.closing(code, at - 1)
            while code[at:end].strip():
                at, state = self.statement(at, state)
            return end + 1, state
        if not keyword:
            end = code.find(";", at) + 1 or len(code)
            if not state and _UNPARSED.search(code, at, end):
                return end, None
            assignment = self.assignment.match(code, at, end)
            state = self._passing(assignment.end() if assignment else at, end, state)
            return end, True if assignment and state is not None else state
        if keyword != "do":
            at = scanning.closing(code, at - 1) + 1
        if keyword != "if":  # a loop or a switch may not reach its assignments
            end, _ = self.statement(at, state)
            end = self.statement(end, state)[0] if keyword == "do" else end
            return end, self._passing(start, end, state)
        state = self._passing(start, at, state)
        end, taken = self.statement(at, state)
        if otherwise := re.compile(r"\s*else\b").match(code, end):
            end, state = self.statement(otherwise.end(), state)
        if taken is None or state is None:
            return end, None
        return end, taken and state

    def _passing(self, start: int, end: int, state: bool | None) -> bool | None:
        return None if not state and self.needs_value.search(self.code, start, end) else state
