"""What can be asked of an installed wheel on a machine that has no Vulkan."""

from gpulab.runtime import _native

assert _native.compile_glsl("#version 460\nvoid main() {}").startswith(b"\x03\x02\x23\x07")  # SPIR-V's magic number
