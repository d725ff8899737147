"""Reads and rewrites SPIR-V, as far as looking into a user's shader and guarding it need."""

from __future__ import annotations

import array
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from gpulab.errors import ShaderError

# fmt: off
Op = IntEnum("Op", {
    "NAME": 5, "MEMBER_NAME": 6, "STRING": 7, "LINE": 8, "IMPORT": 11, "EXTENDED": 12, "EXECUTION_MODE": 16,
    "CAPABILITY": 17, "VOID": 19, "BOOL": 20, "INT": 21, "FLOAT": 22, "VECTOR": 23, "MATRIX": 24, "ARRAY": 28,
    "RUNTIME_ARRAY": 29, "STRUCT": 30, "POINTER": 32, "TRUE": 41, "FALSE": 42, "CONSTANT": 43, "COMPOSITE": 44,
    "SPEC_TRUE": 48, "SPEC_FALSE": 49, "SPEC_CONSTANT": 50, "SPEC_COMPOSITE": 51, "SPEC_OP": 52, "FUNCTION": 54,
    "PARAMETER": 55, "CALL": 57, "VARIABLE": 59, "LOAD": 61, "STORE": 62, "CHAIN": 65, "ARRAY_LENGTH": 68,
    "DECORATE": 71, "DECORATE_MEMBER": 72, "EXTRACT": 81, "CONVERT": 113, "BITCAST": 124, "ADD": 128, "SUBTRACT": 130,
    "MULTIPLY": 132, "DIVIDE": 134, "AND": 167, "SELECT": 169, "AT_MOST": 178, "BARRIER": 224, "ATOMIC_LOAD": 227,
    "ATOMIC_STORE": 228, "LOOP": 246, "LABEL": 248, "BRANCH": 249, "TILE": 4456, "TILE_LOAD": 4457, "TILE_STORE": 4458,
    "TENSOR_LOAD": 5367, "TENSOR_STORE": 5368,
})
Storage = IntEnum("Storage", {
    "OPAQUE": 0, "UNIFORM": 2, "SHARED": 4, "PRIVATE": 6, "LOCAL": 7, "PUSH": 9, "BUFFER": 12,
})
Mark = IntEnum("Mark", {
    "SPEC_ID": 1, "STRIDE": 6, "BUILT_IN": 11, "VOLATILE": 21, "COHERENT": 23, "WRITE_ONLY": 25, "BINDING": 33,
    "SET": 34, "OFFSET": 35,
})
_SPEC_OPERATIONS: dict[int, Callable[..., int]] = {
    113: int, 114: int, 126: operator.neg, 128: operator.add, 130: operator.sub, 132: operator.mul,
    134: operator.floordiv, 135: operator.floordiv, 137: operator.mod, 139: operator.mod, 166: operator.or_,
    167: operator.and_, 168: operator.not_, 169: lambda test, a, b: a if test else b, 170: operator.eq,
    171: operator.ne, 172: operator.gt, 173: operator.gt, 174: operator.ge, 175: operator.ge, 176: operator.lt,
    177: operator.lt, 178: operator.le, 179: operator.le, 194: operator.rshift, 195: operator.rshift,
    196: operator.lshift, 197: operator.or_, 198: operator.xor, 199: operator.and_, 200: operator.invert,
}
# fmt: on
ATOMICS = frozenset({*range(227, 243), 5614, 5615, 6035})
_TYPES = frozenset({*range(19, 34), Op.TILE})
_GLOBALS = frozenset({1, *range(41, 53), Op.VARIABLE})  # undefined values, constants and variables

Instruction = list[int]  # the opcode, then the operands


class Hop(NamedTuple):
    """One index of an access chain: where it is among the instruction's words, and the type that it steps into."""

    position: int
    type: int


def text_of(words: Sequence[int]) -> str:
    return array.array("I", words).tobytes().partition(b"\0")[0].decode(errors="replace")


class Module:
    """A compiled shader: its `header` of declarations, its `code`, and tables of what they define."""

    def __init__(self, spirv: bytes) -> None:
        words = array.array("I", spirv).tolist()
        self.preamble, instructions, at = words[:5], [], 5
        while at < len(words):
            instructions.append([words[at] & 0xFFFF, *words[at + 1 : at + (words[at] >> 16)]])
            at += words[at] >> 16
        first = next(i for i, instruction in enumerate(instructions) if instruction[0] == Op.FUNCTION)
        self.header, self.code = instructions[:first], instructions[first:]
        self.defined = {each[1]: each for each in self.header if each[0] in _TYPES}
        results = [each for each in self.code if len(each) > 2 and each[1] in self.defined]  # they begin with a type
        self.defined |= {each[2]: each for each in self.find(*_GLOBALS) + results}
        self.names = {each[1]: text_of(each[2:]) for each in self.header if each[0] in (Op.NAME, Op.STRING)}
        self.members = {(each[1], each[2]): text_of(each[3:]) for each in self.find(Op.MEMBER_NAME)}
        self.marks: dict[int | tuple[int, int], dict[int, int]] = defaultdict(dict)  # a member's key is a pair
        for _, target, mark, *values in self.find(Op.DECORATE):
            self.marks[target][mark] = values[0] if values else 1
        for _, target, member, mark, *values in self.find(Op.DECORATE_MEMBER):
            self.marks[target, member][mark] = values[0] if values else 1
        self._declared: dict[tuple[int, ...], int] = {}

    def assemble(self) -> bytes:
        words = list(self.preamble)
        for opcode, *operands in self.header + self.code:
            words += [len(operands) + 1 << 16 | opcode, *operands]
        return array.array("I", words).tobytes()

    def find(self, *opcodes: int) -> list[Instruction]:
        return [each for each in self.header if each[0] in opcodes]

    def variables(self, storage: int) -> list[int]:
        return [each[2] for each in self.find(Op.VARIABLE) if each[3] == storage]

    def pointee(self, pointer: int) -> int:
        """The type that a variable or an access chain points at."""
        return self.defined[self.defined[pointer][1]][3]

    def storage(self, pointer: int) -> int:
        return self.defined[self.defined[pointer][1]][2]

    def chains(self, pointer: int) -> tuple[int, list[Instruction]]:
        """The variable behind a pointer, and the access chains that lead from it."""
        chains: list[Instruction] = []
        while self.defined[pointer][0] == Op.CHAIN:
            chains.insert(0, self.defined[pointer])
            pointer = chains[0][3]
        return pointer, chains

    def hops(self, chain: Instruction) -> Iterator[Hop]:
        inside = self.pointee(chain[3])
        for position in range(4, len(chain)):
            yield Hop(position, inside)
            declaration = self.defined[inside]
            inside = declaration[2 + (self.value(chain[position]) if declaration[0] == Op.STRUCT else 0)]

    def access(self, instruction: Instruction) -> tuple[int, str] | None:
        """The pointer through which an instruction touches memory, and how: read, write or atomic."""
        opcode = instruction[0]
        if opcode in (Op.LOAD, Op.TILE_LOAD, Op.TENSOR_LOAD):
            return instruction[3], "read"
        if opcode in (Op.STORE, Op.TILE_STORE, Op.TENSOR_STORE):
            return instruction[1], "write"
        return (instruction[1 if opcode == Op.ATOMIC_STORE else 3], "atomic") if opcode in ATOMICS else None

    def value(self, constant: int) -> int:
        """The bits of a constant, with the specialisation constants as they stand."""
        opcode, _, _, *operands = self.defined[constant]
        if opcode in (Op.CONSTANT, Op.SPEC_CONSTANT):
            return operands[0]
        if opcode in (Op.TRUE, Op.FALSE, Op.SPEC_TRUE, Op.SPEC_FALSE):
            return int(opcode in (Op.TRUE, Op.SPEC_TRUE))
        if opcode == Op.SPEC_OP and operands[0] == Op.EXTRACT:
            return self.value(self.defined[operands[1]][3 + operands[2]])
        if opcode != Op.SPEC_OP or operands[0] not in _SPEC_OPERATIONS:
            raise ShaderError("the size of an array is an expression that gpulab cannot work out")
        try:
            return int(_SPEC_OPERATIONS[operands[0]](*map(self.value, operands[1:]))) & 0xFFFFFFFF
        except ZeroDivisionError:
            raise ShaderError("a constant expression divides by zero") from None

    def length(self, type_id: int) -> int | None:
        """How many elements an array, a vector or a matrix has, if that is fixed."""
        opcode, _, *operands = self.defined[type_id]
        if opcode == Op.ARRAY:
            return self.value(operands[1])
        return operands[1] if opcode in (Op.VECTOR, Op.MATRIX) else None

    def scalars(self, type_id: int) -> dict[int, int]:
        """How many scalars of each type make up a value. An array without a size counts as one element."""
        opcode, _, *operands = self.defined[type_id]
        if opcode in (Op.BOOL, Op.INT, Op.FLOAT):
            return {type_id: 1}
        counts: dict[int, int] = defaultdict(int)
        length = self.length(type_id)
        for part in operands if opcode == Op.STRUCT else operands[:1]:
            for scalar, count in self.scalars(part).items():
                counts[scalar] += count * (1 if length is None else length)
        return counts

    def size(self, type_id: int) -> int:
        """The bytes of a value, without padding."""
        counts = self.scalars(type_id).items()
        return sum(count * [*self.defined[scalar], 32][2] // 8 for scalar, count in counts)  # a bool has no width

    def shared_bytes(self) -> int:
        """The shared memory of a workgroup, with the most padding that Vulkan lets a device add."""
        return self._packed([self.pointee(variable) for variable in self.variables(Storage.SHARED)])[0]

    def padded(self, type_id: int) -> tuple[int, int]:
        """The size and the alignment of a value, laid out as in a buffer."""
        opcode, _, *operands = self.defined[type_id]
        if opcode == Op.STRUCT:
            return self._packed(operands)
        if (length := self.length(type_id)) is None:
            return self.size(type_id), self.size(type_id)
        size, alignment = self.padded(operands[0])
        if opcode == Op.VECTOR:
            return length * size, size * (length + length % 2)
        return length * (size + -size % alignment), alignment

    def stride(self, type_id: int) -> int:
        """The bytes from one element of an array, a vector or a matrix to the next."""
        size, alignment = self.padded(self.defined[type_id][2])
        return self.marks[type_id].get(Mark.STRIDE, size + -size % alignment)

    def offset(self, struct: int, member: int) -> int:
        if Mark.OFFSET in self.marks[struct, member]:
            return self.marks[struct, member][Mark.OFFSET]
        members = self.defined[struct][2 : 3 + member]
        return self._packed(members)[0] - self.padded(members[-1])[0]

    def _packed(self, types: list[int]) -> tuple[int, int]:
        end, widest = 0, 1
        for size, alignment in map(self.padded, types):
            end, widest = end + -end % alignment + size, max(widest, alignment)
        return end, widest

    def new_id(self) -> int:
        self.preamble[3] += 1
        return self.preamble[3] - 1

    def type(self, opcode: int, *operands: int) -> int:
        """The id of a type, which is declared if the shader lacks it."""
        key = (opcode, *operands)
        if key not in self._declared:
            found = next((each for each in self.find(opcode) if tuple(each[2:]) == operands), None)
            if found is None:
                self.header.append(found := [opcode, self.new_id(), *operands])
            self.defined[found[1]], self._declared[key] = found, found[1]
        return self._declared[key]

    @property
    def uint(self) -> int:
        return self.type(Op.INT, 32, 0)

    def number(self, value: int) -> int:
        """The id of a uint constant."""
        key = (Op.CONSTANT, value)
        if key not in self._declared:
            self._declared[key] = self.emit(self.header, Op.CONSTANT, value)
        return self._declared[key]

    def emit(self, code: list[Instruction], opcode: int, *operands: int, type: int | None = None) -> int:
        """Appends an instruction whose result is a uint, or of `type`, and returns the result's id."""
        instruction = [opcode, type or self.uint, self.new_id(), *operands]
        self.defined[instruction[2]] = instruction
        code.append(instruction)
        return instruction[2]

    def as_uint(self, code: list[Instruction], index: int) -> int:
        """An integer as a uint, so that a negative one is past every end."""
        own = self.defined[index][1]
        return index if own == self.uint else self.emit(code, Op.BITCAST if self.size(own) == 4 else Op.CONVERT, index)

    def bound(self, code: list[Instruction], chain: Instruction, hop: Hop) -> int | None:
        """The id of the number that an index must stay below. None for a struct, whose index is a constant."""
        if self.defined[hop.type][0] == Op.RUNTIME_ARRAY:  # always the last member of a buffer's block
            block, _ = self.chains(chain[2])
            return self.emit(code, Op.ARRAY_LENGTH, block, len(self.defined[self.pointee(block)]) - 3)
        length = self.length(hop.type)
        return None if length is None else self.number(length)
