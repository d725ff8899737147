// GLSL to SPIR-V through glslang, in this process.
#include <glslang/Include/glslang_c_interface.h>
#include <glslang/Public/resource_limits_c.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

std::vector<uint32_t> compile_glsl(const std::string& source, bool lines) {
  bool newer = source.find("#extension GL_NV_cooperative_matrix2") != std::string::npos;  // it needs SPIR-V 1.6
  [[maybe_unused]] static int started = glslang_initialize_process();
  glslang_input_t input{GLSLANG_SOURCE_GLSL, GLSLANG_STAGE_COMPUTE, GLSLANG_CLIENT_VULKAN, newer ? GLSLANG_TARGET_VULKAN_1_3 : GLSLANG_TARGET_VULKAN_1_2,
                        GLSLANG_TARGET_SPV,  newer ? GLSLANG_TARGET_SPV_1_6 : GLSLANG_TARGET_SPV_1_5, source.c_str(),        460,
                        GLSLANG_NO_PROFILE};
  input.resource = glslang_default_resource();
  std::unique_ptr<glslang_shader_t, void (*)(glslang_shader_t*)> shader(glslang_shader_create(&input), glslang_shader_delete);
  std::unique_ptr<glslang_program_t, void (*)(glslang_program_t*)> program(glslang_program_create(), glslang_program_delete);
  if (!glslang_shader_preprocess(shader.get(), &input) || !glslang_shader_parse(shader.get(), &input))
    throw std::invalid_argument(glslang_shader_get_info_log(shader.get()));
  glslang_program_add_shader(program.get(), shader.get());
  if (!glslang_program_link(program.get(), GLSLANG_MSG_SPV_RULES_BIT | GLSLANG_MSG_VULKAN_RULES_BIT))
    throw std::invalid_argument(glslang_program_get_info_log(program.get()));
  glslang_spv_options_t options{};
  options.generate_debug_info = lines;
  options.disable_optimizer = true;
  glslang_program_SPIRV_generate_with_options(program.get(), input.stage, &options);
  const uint32_t* words = glslang_program_SPIRV_get_ptr(program.get());
  return {words, words + glslang_program_SPIRV_get_size(program.get())};
}
