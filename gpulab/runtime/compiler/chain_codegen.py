"""Writes one shader for a chain: its stages one after another, and a `main` that takes a block of rows through them.

GLSL has no namespaces. So each stage's global names get a prefix, its macros end with it, and it finds the number of
the workgroup that it stands in for in `stage_group`.
"""

from __future__ import annotations

import itertools
import re
import sys

from gpulab.runtime.compiler import frame, scanning
from gpulab.runtime.compiler.accessors import HANDED_ON, Binding
from gpulab.runtime.compiler.codegen import Assembly, Generator, push_block
from gpulab.runtime.compiler.dispatch import Node
from gpulab.runtime.compiler.lowering import GENERATED
from gpulab.runtime.compiler.variants import Stage
from gpulab.runtime.vulkan.adapters import DeviceInfo

# Plain `coherent` reaches the whole device, and so passes the core's cache by.
_WORKGROUP_COHERENT = (
    "#extension GL_KHR_memory_scope_semantics : require",
    "#pragma use_vulkan_memory_model",
    f"#define {HANDED_ON} workgroupcoherent",
)
_TILES = re.compile(r"^shared \w+ (\w+_tiles)\[.*\];", re.MULTILINE)
_BUFFER = re.compile(r"\bbuffer (\w+) *\{[^}]*?(\w+)\[")
_BRACKETS = re.compile(r"\([^(){}]*\)|\{[^{}]*\}|\[[^][]*\]")
_WORD = re.compile(r'//[^\n]*|"[^"\n]*"|(?<![\w.])\w+')


def assemble_chain(chain: Node, info: DeviceInfo) -> tuple[Assembly, list[list[Binding]]]:
    """With the assembly come the bindings of each stage."""
    generators = [Generator(node, info, specialise=True) for node, _ in chain.stages]
    bindings = [generator.define() for generator in generators]
    for earlier, later in itertools.combinations(bindings, 2):
        for one, other in itertools.product(earlier, later):
            if (one.writes or other.writes) and one.view.overlaps(other.view):
                one.is_handed_on = other.is_handed_on = True

    firsts = itertools.accumulate(map(len, bindings), initial=0)
    prefixes = [f"s{number}_" for number in range(len(generators))]
    texts = list(map(_stage_text, generators, prefixes, firsts))
    tile_vectors = max(1, *(stage.tile_bytes // 16 for _, stage in chain.stages))
    pushed = [
        (prefix + name, value) for prefix, each in zip(prefixes, generators, strict=True) for name, value in each.pushed
    ]
    functions = {function for each in generators for function in each.functions | each.shader.functions}
    files = frame.function_files(functions, any(each.meets_int64() for each in generators))
    subgroup_size = max(each.subgroup_size() for each in generators)
    on_matrices = any(each.values.get("COOPERATIVE_MATRIX") for each in generators)
    lines = [
        *frame.opening(generators[0].declared),
        *frame.definitions(info, subgroup_size, {"COOPERATIVE_MATRIX": on_matrices, "CHAINED": True}),
        frame.included([frame.PRELUDE, *files], set()),
        "#undef COOPERATIVE_MATRIX",
        *(_WORKGROUP_COHERENT if "memory_model" in info.features else [f"#define {HANDED_ON} coherent"]),
        *push_block((name, value.kind) for name, value in pushed),
        f"shared {'uvec4' if on_matrices else 'vec4'} tiles[{tile_vectors}];",
        "uvec3 stage_group;",
        "#define workgroup stage_group",
        *(_TILES.sub(r"#define \1 tiles", text) for text in texts),
        "void main() {",
        *(_run(prefix, stage) for prefix, (_, stage) in zip(prefixes, chain.stages, strict=True)),
        "}",
    ]
    push = [value.bits for _, value in pushed]
    source = sys.intern("\n".join(lines))
    return Assembly(source, [*itertools.chain(*bindings)], push, chain.call.grid, subgroup_size, True), bindings


def _stage_text(generator: Generator, prefix: str, first_binding: int) -> str:
    buffers, arrays = generator.declarations(first_binding)
    own = [*frame.define_lines(generator.defines()), *generator.fixed, *buffers, *generator.code, *generator.own_names]
    text = "\n".join([*own, *arrays, generator.shader.text, f'#line 1 "{GENERATED}"'])
    code = scanning.without_comments(text)
    names = _global_names(code) | {name for name, _ in generator.pushed}
    names |= {start for start in re.findall(r"\b(\w+_)##", code) if any(name.startswith(start) for name in names)}
    macros = dict.fromkeys(re.findall(r"#define (\w+)", code))
    text = "\n".join([text, *(f"#undef {macro}" for macro in macros)])
    return _WORD.sub(lambda word: prefix * (word[0] in names) + word[0], text)


def _global_names(code: str) -> set[str]:
    """What is declared outside all functions: a name follows a type or a comma, and comes before any `=`."""
    code = scanning.without_directives(code)
    names = {name for pair in _BUFFER.findall(code) for name in pair}
    while (flat := _BRACKETS.sub(lambda found: ";" if found[0][0] == "{" else "@", code)) != code:
        code = flat
    return names | set(re.findall(r"(?:\w|,) +(\w+) *(?=[@,;])", re.sub(r"=[^,;]*", "", code).replace("\n", " ")))


def _run(prefix: str, stage: Stage) -> str:
    """The barriers hand on the block's rows, which no other workgroup touches, and the shared memory."""
    columns, _, layers = stage.grid
    group = "n, 0, 0" if layers == 1 else f"n % {columns}, 0, n / {columns}"
    return (
        f"  [[dont_unroll]] for (uint turn = 0; turn < {stage.each}; turn++) {{\n"
        f"    uint n = gl_WorkGroupID.x * {stage.each} + turn;\n"
        f"    stage_group = uvec3({group});\n"
        f"    {prefix}main();\n"
        f"    if (turn + 1 == {stage.each}) groupMemoryBarrier();\n"
        "    barrier();\n"
        "  }"
    )
