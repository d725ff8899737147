# Everything that is not a Python package: the compiler, the shader compiler and Vulkan itself.
# PyTorch is the tests' reference; it and torchvision come from here because these builds carry no CUDA.
name: gpulab
channels: [conda-forge]
dependencies:
  - python=3.12
  - pip
  - cxx-compiler
  - binutils
  - cmake
  - ninja
  - patchelf
  - fmt
  - glslang
  - libvulkan-headers
  - libvulkan-loader
  - mesa-lavapipe
  - vulkan-validation-layers
  - pytorch-cpu
  - torchvision=*=cpu*
