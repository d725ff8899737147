# environment.yml for macOS, where MoltenVK runs Vulkan on Metal. The compiler needs Xcode's command line tools.
name: gpulab
channels: [conda-forge]
dependencies:
  - python=3.12
  - pip
  - cxx-compiler
  - cmake
  - ninja
  - fmt
  - glslang
  - libvulkan-headers
  - libvulkan-loader
  - moltenvk
  - vulkan-validation-layers
  - pytorch-cpu
  - torchvision=*=cpu*
