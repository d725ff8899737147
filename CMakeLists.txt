cmake_minimum_required(VERSION 3.24)
project(gpulab LANGUAGES CXX)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(fmt REQUIRED)
find_package(Threads REQUIRED)
find_package(SPIRV-Tools-opt REQUIRED)
find_package(glslang CONFIG REQUIRED)
find_path(VULKAN_HEADERS vulkan/vulkan.hpp REQUIRED)

# Kompute is released as the source archive of the Python package `kp`. Its own build clones three git
# repositories, so only the three core classes are compiled, unmodified.
execute_process(COMMAND ${Python_EXECUTABLE} -m unearth kp==0.9.0 --no-binary --link-only
                OUTPUT_VARIABLE kompute_url OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
include(FetchContent)
FetchContent_Declare(kompute URL ${kompute_url} SOURCE_SUBDIR none
                     URL_HASH SHA256=98e583dc6e9731ff6d7a3e3317817e4d93f7b2945929619e29a56325db279949)
FetchContent_MakeAvailable(kompute)
set(kompute ${kompute_SOURCE_DIR}/src)

set(native gpulab/runtime/vulkan/native)
nanobind_add_module(_native NOMINSIZE ${native}/binding.cpp ${native}/compiler.cpp
                    ${kompute}/Algorithm.cpp ${kompute}/Sequence.cpp ${kompute}/Tensor.cpp)
target_include_directories(_native SYSTEM PRIVATE ${kompute}/include ${VULKAN_HEADERS})
target_compile_definitions(_native PRIVATE VULKAN_HPP_DISPATCH_LOADER_DYNAMIC=1
                           KOMPUTE_OPT_LOG_LEVEL_DISABLED=1 KOMPUTE_DISABLE_VK_DEBUG_LAYERS=1)
target_compile_options(_native PRIVATE -Wno-unused-result -include cstdint)  # Kompute omits that header
target_link_libraries(_native PRIVATE fmt::fmt-header-only glslang::glslang glslang::SPIRV
                      glslang::glslang-default-resource-limits ${CMAKE_DL_LIBS})
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")  # a wheel must not need the new C++ library that it was built with
  target_link_options(_native PRIVATE -static-libstdc++ -Wl,--exclude-libs,ALL)
endif()
set_target_properties(_native PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

install(TARGETS _native LIBRARY DESTINATION gpulab/runtime)
install(FILES ${kompute_SOURCE_DIR}/LICENSE DESTINATION gpulab/runtime RENAME KOMPUTE_LICENSE)
if(NOT SKBUILD_STATE STREQUAL "editable")  # a checkout reads these two folders where they are
  install(DIRECTORY shaders_glsl notebooks DESTINATION gpulab PATTERN .ipynb_checkpoints EXCLUDE)
endif()
