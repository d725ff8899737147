// Kompute 0.9.0 calls Vulkan through vulkan.hpp's dispatch table. Replacing a few entries of that table mends what
// it does badly, and its source stays as released. `call` carries each mend's arguments and results.
#pragma once
#include <utility>
#include <vulkan/vulkan.hpp>

namespace mend {

// VkPipelineRobustnessCreateInfo, spelled out because older headers lack it.
struct Robustness {
  uint32_t type = 1000068000;
  const void* next = nullptr;
  uint32_t storage_buffers = 1 /* disabled */, uniform_buffers = 0, vertex_inputs = 0, images = 0;
};

struct Call {
  VkResult result = VK_SUCCESS;  // of an allocation or a submit: Kompute ignores both
  VkFence fence = {};            // lent to Kompute, which would otherwise create one for every submit
  std::vector<VkCommandBuffer> batch;  // submitted in place of Kompute's one command buffer
  VkBuffer buffer = {};          // Kompute leaks these two when its constructor throws
  VkDeviceMemory memory = {};
  uint32_t preferred_memory_types = 0;
  uint32_t subgroup_size = 0;
  bool unchecked = false;
  uint32_t flags = 0, stage_flags = 0;  // of a pipeline, for which Kompute sets none
  VkPipeline pipeline = {};             // Kompute keeps it private
};

inline thread_local Call call;
inline std::remove_reference_t<decltype(VULKAN_HPP_DEFAULT_DISPATCHER)> driver;

inline void install() {
  using Allocator = const VkAllocationCallbacks*;
  auto& table = VULKAN_HPP_DEFAULT_DISPATCHER;
  driver = table;
  table.vkCreateFence = [](VkDevice, const VkFenceCreateInfo*, Allocator, VkFence* fence) {
    *fence = std::exchange(call.fence, VkFence{});  // lent once, so that two submissions never share it
    return *fence ? VK_SUCCESS : VK_ERROR_INITIALIZATION_FAILED;
  };
  table.vkDestroyFence = [](VkDevice device, VkFence fence, Allocator) { driver.vkResetFences(device, 1, &fence); };
  table.vkQueueSubmit = [](VkQueue queue, uint32_t, const VkSubmitInfo* original, VkFence fence) {
    VkSubmitInfo info = *original;
    auto batch = std::exchange(call.batch, {});
    if (!batch.empty()) info.commandBufferCount = batch.size(), info.pCommandBuffers = batch.data();
    return call.result = driver.vkQueueSubmit(queue, 1, &info, fence);
  };
  table.vkGetBufferMemoryRequirements = [](VkDevice device, VkBuffer buffer, VkMemoryRequirements* needs) {
    driver.vkGetBufferMemoryRequirements(device, call.buffer = buffer, needs);
    if (needs->memoryTypeBits & call.preferred_memory_types) needs->memoryTypeBits &= call.preferred_memory_types;
  };
  table.vkAllocateMemory = [](VkDevice device, const VkMemoryAllocateInfo* info, Allocator allocator, VkDeviceMemory* memory) {
    call.result = driver.vkAllocateMemory(device, info, allocator, memory);
    if (call.result == VK_SUCCESS) call.memory = *memory;
    return call.result;
  };
  table.vkBindBufferMemory = [](VkDevice device, VkBuffer buffer, VkDeviceMemory memory, VkDeviceSize offset) {
    return call.result != VK_SUCCESS ? call.result : driver.vkBindBufferMemory(device, buffer, memory, offset);
  };
  table.vkCreateComputePipelines = [](VkDevice device, VkPipelineCache cache, uint32_t, const VkComputePipelineCreateInfo* original,
                                      Allocator allocator, VkPipeline* pipeline) {
    VkComputePipelineCreateInfo info = *original;
    vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo size(call.subgroup_size);
    Robustness robustness;
    if (call.subgroup_size) info.stage.pNext = &size;
    if (call.unchecked) info.pNext = &robustness;
    info.flags |= call.flags, info.stage.flags |= call.stage_flags;
    VkResult result = driver.vkCreateComputePipelines(device, cache, 1, &info, allocator, pipeline);
    call.pipeline = *pipeline;
    return result;
  };
}

}  // namespace mend
