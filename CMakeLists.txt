cmake_minimum_required(VERSION 3.24)
project(gpulab LANGUAGES CXX)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
find_package(SPIRV-Tools-opt QUIET)  # an installed glslang may link to it without saying so
include(FetchContent)

# Each of these three is taken from the system if it is installed there, and is built from its release if not.
set(ENABLE_OPT OFF CACHE BOOL "glslang: the drivers optimise")
set(ENABLE_HLSL OFF CACHE BOOL "glslang")
set(ENABLE_SPVREMAPPER OFF CACHE BOOL "glslang")
set(ENABLE_GLSLANG_BINARIES OFF CACHE BOOL "glslang")
set(VULKAN_HEADERS_ENABLE_MODULE OFF CACHE BOOL "Vulkan's headers")
set(FMT_INSTALL OFF CACHE BOOL "fmt")
FetchContent_Declare(glslang GIT_REPOSITORY https://github.com/KhronosGroup/glslang GIT_TAG 16.6.0 GIT_SHALLOW ON
                     FIND_PACKAGE_ARGS CONFIG)
FetchContent_Declare(VulkanHeaders GIT_REPOSITORY https://github.com/KhronosGroup/Vulkan-Headers GIT_TAG v1.4.341
                     GIT_SHALLOW ON FIND_PACKAGE_ARGS CONFIG)
FetchContent_Declare(fmt GIT_REPOSITORY https://github.com/fmtlib/fmt GIT_TAG 12.1.0 GIT_SHALLOW ON
                     FIND_PACKAGE_ARGS CONFIG)

# Kompute is released as the source archive of the Python package `kp`. Its own build clones three git
# repositories, so only the three core classes are compiled, unmodified.
execute_process(COMMAND ${Python_EXECUTABLE} -m unearth kp==0.9.0 --no-binary --link-only
                OUTPUT_VARIABLE kompute_url OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
FetchContent_Declare(kompute URL ${kompute_url} SOURCE_SUBDIR none
                     URL_HASH SHA256=98e583dc6e9731ff6d7a3e3317817e4d93f7b2945929619e29a56325db279949)
FetchContent_MakeAvailable(glslang VulkanHeaders fmt kompute)
set(kompute ${kompute_SOURCE_DIR}/src)

set(native gpulab/runtime/vulkan/native)
set(own_sources ${native}/binding.cpp ${native}/compiler.cpp ${native}/library.cpp)
nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${own_sources}
                    ${kompute}/Algorithm.cpp ${kompute}/Sequence.cpp ${kompute}/Tensor.cpp)
target_include_directories(_native SYSTEM PRIVATE ${kompute}/include)
target_compile_definitions(_native PRIVATE VULKAN_HPP_DISPATCH_LOADER_DYNAMIC=1 VULKAN_HPP_ENABLE_DYNAMIC_LOADER_TOOL=0
                           KOMPUTE_OPT_LOG_LEVEL_DISABLED=1 KOMPUTE_DISABLE_VK_DEBUG_LAYERS=1)
target_link_libraries(_native PRIVATE Vulkan::Headers fmt::fmt-header-only glslang::glslang glslang::SPIRV
                      glslang::glslang-default-resource-limits ${CMAKE_DL_LIBS})
if(MSVC)  # Kompute ignores some results, and omits <cstdint>
  target_compile_options(_native PRIVATE /wd4834 /FIcstdint /bigobj)
else()
  target_compile_options(_native PRIVATE -Wno-unused-result -include cstdint)
endif()
if(MINGW)  # refuses GCC's extensions, as MSVC would
  set_source_files_properties(${own_sources} PROPERTIES COMPILE_OPTIONS -pedantic-errors)
endif()

# A wheel must not need the C++ library of the compiler that built it.
if(MINGW)
  target_link_options(_native PRIVATE -static)
  set_target_properties(_native PROPERTIES SUFFIX .pyd)  # a cross-build would take the host's
elseif(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_link_options(_native PRIVATE -static-libstdc++ -Wl,--exclude-libs,ALL)
endif()
set_target_properties(_native PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

install(TARGETS _native LIBRARY DESTINATION gpulab/runtime)
if(NOT SKBUILD_STATE STREQUAL "editable")  # a checkout reads these two folders where they are
  install(DIRECTORY shaders_glsl notebooks DESTINATION gpulab PATTERN .ipynb_checkpoints EXCLUDE)
endif()
