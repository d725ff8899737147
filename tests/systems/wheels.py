"""The wheels that `make` has just built."""

import os
import re
import zipfile
from pathlib import Path

from packaging import tags, utils

ROOT = Path(__file__).parents[2]


def wheel_for(version, *systems):
    """The one that pip would take for this Python, on a platform whose name has one of `systems` in it."""

    def suits(wheel):
        offered = utils.parse_wheel_filename(wheel.name)[-1]
        platforms = [tag.platform for tag in offered if any(system in tag.platform for system in systems)]
        major, minor = map(int, version.split("."))
        return platforms and offered & set(tags.cpython_tags((major, minor), [f"cp{major}{minor}"], platforms))

    (wheel,) = filter(suits, Path(os.environ["GPULAB_DIST"]).glob("*.whl"))
    return wheel


def assert_complete(wheel):
    """It has one binding, every shader and tutorial, and a notice for each library that came with it."""
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/")]
    assert sum(bool(re.search(r"/_native.*\.(so|pyd)$", name)) for name in names) == 1
    for pattern in ("shaders_glsl/**/*.*", "notebooks/*.ipynb"):
        assert {f"gpulab/{path.relative_to(ROOT)}" for path in ROOT.glob(pattern)} <= set(names)
    lessons = [path for path in ROOT.glob("gpulab/course/lessons/**/*.*") if path.suffix != ".pyc"]
    assert {str(path.relative_to(ROOT)) for path in lessons} <= set(names)
    notices = {Path(name).stem for name in names if ".dist-info/licenses/notices/" in name}
    assert notices >= {"Kompute", "glslang", "Vulkan-Headers", "fmt", "nanobind", "robin-map"}
    for library in (Path(name).name for name in names if name.startswith(("gpulab.libs/", "gpulab/.dylibs/"))):
        known = re.sub(r"^libSPIRV(?!-Tools)", "libglslang", library)  # glslang's code generator
        assert any(known.startswith(f"lib{notice}") for notice in notices), f"{library} has no notice"


def assert_the_demo_learned(output):
    assert float(re.search(r"([\d.]+)% of the held-out", output)[1]) >= 95
    assert re.search(r"linear +head\.1 +forward .* [µm]?s .* bias, relu", output)
