"""Swaps the text of a built-in shader while the session runs, and puts it back."""

from __future__ import annotations

import contextlib
import difflib
import itertools
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

from gpulab.errors import LimitError, ShaderError
from gpulab.kernels.listing import Listing, normalised
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler import shaders
from gpulab.runtime.compiler.codegen import assemble
from gpulab.runtime.compiler.dispatch import Call, make_node
from gpulab.runtime.compiler.plan import describe
from gpulab.runtime.compiler.views import View
from gpulab.runtime.spirv.bounds import check_shared
from gpulab.runtime.spirv.module import Module
from gpulab.runtime.vulkan.pipelines import compile_glsl

_MOST_TRIALS = 24


def shader_files() -> list[str]:
    """Every built-in shader and include, such as `norm/softmax.comp`."""
    paths = (path for path in shaders.ROOT.rglob("*") if path.suffix in (".comp", ".glsl"))
    return sorted(path.relative_to(shaders.ROOT).as_posix() for path in paths)


def swapped_shaders() -> dict[str, str]:
    """Each file that has been swapped, with its present text."""
    return dict(shaders.overrides())


def apply_swaps(swaps: Mapping[str, str]) -> None:
    """Makes these the only swaps. They are what `swapped_shaders` gave, as a rule in another process.

    It opens no device, and takes the texts as they are, since `swap_shader` has tried them.
    """
    for file in swaps:
        shaders.read(file)  # an unknown file is refused before anything changes
    with _swapping() if runtime.current_if_open() else contextlib.nullcontext():
        for file in swapped_shaders() | dict(swaps):
            shaders.override(file, swaps.get(file))


def matching_files(name: str) -> list[str]:
    """The files that a name may mean: a path, a folder, a file's own name, a function in it, or an op that ran."""
    files = [PurePosixPath(file) for file in shader_files()]
    for found in (
        [file for file in files if name in (str(file), str(file.with_suffix("")))],
        [file for file in files if str(file.parent) == name.rstrip("/")],
        [file for file in files if name in (file.name, file.stem)],
        [file for function, file in shaders.function_files().items() if function == name.removeprefix("op_")],
        _files_of_op(name),
    ):
        if found:
            return list(map(str, found))
    known = [*(str(file.with_suffix("")) for file in files), *(file.stem for file in files), *shaders.function_files()]
    close = difflib.get_close_matches(name, dict.fromkeys(known), 3)
    raise ShaderError(f"there is no built-in shader {name!r}" + f"; did you mean {' or '.join(close)}?" * bool(close))


def _files_of_op(name: str) -> list[str]:
    """The shaders behind a name in a profile."""
    functions = shaders.function_files()
    calls = recent_calls() if runtime.current_if_open() else []
    return sorted(
        {functions.get(call.function or "", f"{call.shader.name}.comp") for call in calls if call.name == name}
    )


def find_file(name: str) -> str:
    files = matching_files(name)
    shader = [file for file in files if f"/{file}".endswith(f"/{name}.comp")]  # before an include of the same name
    first, *others = shader or files
    if others:
        raise ShaderError(f"{name!r} could be any of {', '.join(files)}")
    return first


def shader_source(name: str) -> str:
    """The present text of a built-in shader, such as `norm/softmax`, or of the file with a function such as `gelu`."""
    return shaders.read(find_file(name))


def swap_shader(name: str, source: str | Listing) -> int:
    """Replaces the text of a built-in shader in this session. Weights stay, and captured steps are recorded again.

    The new text is first compiled for the dispatches that lately used the old one, and their number is returned. If
    that fails, or the operands or constants differ, it raises `gl.ShaderError` and nothing changes.
    """
    file = find_file(name)
    listing = source if isinstance(source, Listing) else Listing(normalised(source), file)
    listing = Listing(listing.text, listing.where, listing.first_line, mark=file)
    with _swapping():
        before, interface = swapped_shaders().get(file), _interface()
        shaders.override(file, listing.text)
        try:
            now = _interface()
            if changed := next((key for key, value in interface.items() if now.get(key) != value), None):
                raise ShaderError(f"{file}: the Python that calls it relies on {changed}, so that must stay")
            return _compile_uses(file, listing)
        except BaseException:
            shaders.override(file, before)
            raise


def restore_shader(name: str | None = None) -> list[str]:
    """Puts back the original text of a shader, or of all. Returns the files that had been swapped."""
    files = [file for file in swapped_shaders() if name is None or file in matching_files(name)]
    apply_swaps({file: text for file, text in swapped_shaders().items() if file not in files})
    return files


@contextlib.contextmanager
def _swapping() -> Iterator[None]:
    """What was asked for before a swap runs with the text of that time or, if that does not compile, with the new."""
    stream = runtime.current().stream
    with stream.lock:
        stream.refuse_in_capture("swapping a shader")
        with contextlib.suppress(ShaderError, LimitError):
            if stream.pending:
                stream.plan(describe(stream.pending, stream.fuse, specialise=False)[0])  # a failed flush drops work
                stream.flush()
        try:
            yield
        finally:
            stream.pending[:] = [each._replace(call=_renewed(each.call)) for each in stream.pending]
            runtime.renew_captures()


def _renewed(call: Call) -> Call:
    return call._replace(shader=shaders.load(call.shader.name)) if call.shader.built_in else call


def _interface() -> dict[str, object]:
    """What Python relies on, each part under the words that name it in an error."""
    parts: dict[str, object] = {f"the function op_{function}": True for function in shaders.function_files()}
    for shader in map(shaders.load, shaders.names()):
        parts[f"the inputs, outputs and constants that {shader.name} declares"] = shader.slots, set(shader.constants)
    return parts


def recent_calls() -> list[Call]:
    """The last of each kind that ran lately, newest first, with the shaders as they are now."""
    stream, kinds = runtime.current().stream, dict[object, Call]()
    planned = (call for signature in stream.recent_signatures() for call, _ in reversed(signature.calls))
    for call in itertools.chain((each.call for each in reversed(stream.pending)), planned):
        if call.shader.built_in:
            defines = tuple(pair for pair in call.values if pair[0].isupper())
            kinds.setdefault((call.name, call.shader.name, call.function, call.kinds, defines), call)
    return list(map(_renewed, kinds.values()))


def _compile_uses(file: str, listing: Listing) -> int:
    info, count = runtime.current().info, 0
    for call in recent_calls():
        buffers = tuple(range(sum(isinstance(operand, View) for operand in call.operands)))
        try:
            source = assemble(make_node(0, call, buffers), info, specialise=False).source
            if f'"{file}"' in source:
                check_shared(Module(compile_glsl(source)), info)
                count += 1
        except ShaderError as error:
            raise listing.explain(file, str(error)) from None
        except LimitError as error:
            raise LimitError(f"{file}: {error}") from None
        if count == _MOST_TRIALS:
            break
    return count
