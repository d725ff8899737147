"""GLSL for an operand that is a plain array: contiguous, of its declared type, and bound from end to end."""

from __future__ import annotations

from gpulab.runtime.compiler.accessors import converter, zero
from gpulab.runtime.compiler.declarations import Operand
from gpulab.runtime.compiler.usage import Usage

_VECTORS = {"float": "vec4", "int": "ivec4", "uint": "uvec4", "bool": "bvec4", "int64": "int64x4"}


def buffers(operand: Operand, usage: Usage) -> list[str]:
    """The declarations of its memory, each to follow a `layout`."""
    name = _array_name(operand, usage)
    arrays = {name: operand.type}
    if operand.type == "float" and f"{name}_vec4" in usage.words:
        arrays[f"{name}_vec4"] = "vec4"  # the same memory, four at a time
    access = "readonly " * (operand.role == "input") + "coherent volatile " * ("coherent" in operand.qualifiers)
    return [f"{access}buffer Buffer_{array} {{ {kind} {array}[]; }};" for array, kind in arrays.items()]


def flat_index(operand: Operand) -> tuple[str, str]:
    """A macro's parameters, one for each axis, and the place of that element in row-major order."""
    place = "(i0_)" if operand.dims else "0"
    for axis in range(1, len(operand.dims)):
        place = f"({place} * {_size(operand, axis)} + (i{axis}_))"
    return ", ".join(f"i{axis}_" for axis in range(len(operand.dims))), place


def size_functions(operand: Operand) -> dict[str, str]:
    """Sizes are functions, defined last: there they see every #define, and no variable can hide a name."""
    return {_size(operand, axis): f"uint({dim})" for axis, dim in enumerate(operand.dims)}


def accessors(operand: Operand, usage: Usage) -> list[str]:
    """Those that the code calls. Macros let the sanitizer name the caller's line."""
    name, array, called = operand.name, _array_name(operand, usage), usage.accessors(operand.name)
    kind = "float" if operand.type.endswith("float16_t") else operand.type
    vector, (indices, place), is_there = _VECTORS.get(kind), flat_index(operand), "absent" not in operand.qualifiers
    with_value = ", ".join(filter(None, [indices, "value_"]))
    last = f"i{len(operand.dims) - 1}_"
    typed = ", ".join(f"uint i{axis}_" for axis in range(len(operand.dims)))

    def load(at: str) -> str:
        return f"{converter(kind)}({array}[{at}])" if is_there else zero(kind)

    def store(at: str, value: str) -> str:
        return f"{array}[{at}] = {converter(operand.type)}({value})" if is_there else value

    definitions = {
        "has_": f"const bool has_{name} = {str(is_there).lower()};",
        "address_": f"#define address_{name}({indices}) {place}",
        "data_": f"#define data_{name} {array}" * (array == name),
        "prefetch_": f"#define prefetch_{name}({indices}) 0.0",
        "load_": f"#define load_{name}({indices}) {load(place)}",
        "store_": f"#define store_{name}({with_value}) ({store(place, 'value_')})",
    }
    if operand.dims:
        size = _size(operand, len(operand.dims) - 1)
        start, inside = f"{last} &= ~3u; uint at_ = {place};", [f"{last} + {lane} < {size}" for lane in range(4)]
        inside[0] = "true"
        loads = ", ".join(f"{inside[lane]} ? {load(f'at_ + {lane}')} : {zero(kind)}" for lane in range(4))
        stores = " ".join(f"if ({inside[n]}) {store(f'at_ + {n}', f'value_.{c}')};" for n, c in enumerate("xyzw"))
        definitions["load4_"] = f"{vector} load4_{name}({typed}) {{ {start} return {vector}({loads}); }}"
        definitions["store4_"] = f"void store4_{name}({typed}, {vector} value_) {{ {start} {stores} }}"
        if "load8_" in called and (half := usage.declared.types.get("HALF")):
            low, high = f"load4_{name}({indices})", f"{last} + 4 < {size} ? load4_{name}({indices} + 4) : vec4(0)"
            packs = f"uvec4(pack4_{half}({low}), pack4_{half}({high}))"
            definitions["load8_"] = f"uvec4 load8_{name}({typed}) {{ return {packs}; }}"
            called = ["load4_", *called]
    if operand.role == "input":
        called = [prefix for prefix in called if not prefix.startswith("store")]
    lines = [definitions[prefix] for prefix in dict.fromkeys(called) if prefix in definitions]
    return lines + [f"#define {name}({indices}) {name}[{place}]"] * (array == name)


def _array_name(operand: Operand, usage: Usage) -> str:
    return operand.name if usage.goes_by_name(operand.name) else f"data_{operand.name}"


def _size(operand: Operand, axis: int) -> str:
    return f"size{axis}_of_{operand.name}()"
