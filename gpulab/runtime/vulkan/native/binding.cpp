// Kompute's Tensor, Algorithm and Sequence for Python. Mechanism only: every decision is made in gpulab.runtime,
// which also serialises access (only compiling and building pipelines may run on several threads at once).
#include <kompute/Algorithm.hpp>
#include <kompute/Sequence.hpp>
#include <kompute/Tensor.hpp>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <functional>

#include "mend.hpp"

VULKAN_HPP_DEFAULT_DISPATCH_LOADER_DYNAMIC_STORAGE
namespace nb = nanobind;
using std::make_shared, std::shared_ptr, std::string, std::vector;
using Words = vector<uint32_t>;
using Stage = vk::PipelineStageFlagBits;
using Access = vk::AccessFlagBits;

Words compile_glsl(const string& source, bool lines);
void* load_function(const string& library, const char* name);

// Vulkan's feature and property structs are a header and a row of words. Python names them by structure type, so
// the build does not depend on the age of the installed headers.
struct Chained {
  uint32_t type;
  void* next = nullptr;
  std::array<uint32_t, 256> words = {};
};

void check(VkResult result, const char* call) {
  if (result < 0) throw vk::SystemError(vk::make_error_code(vk::Result(result)), call);
}

vk::Instance instance;

struct Adapter {
  vk::PhysicalDevice physical;

  nb::dict describe() const {
    auto properties = physical.getProperties();
    auto& limits = properties.limits;
    nb::dict facts;
    facts["name"] = properties.deviceName.data();
    facts["type"] = int(properties.deviceType);
    facts["vendor"] = properties.vendorID;
    facts["model"] = properties.deviceID;
    facts["api_version"] = properties.apiVersion;
    facts["driver_version"] = properties.driverVersion;
    facts["binding_bytes"] = limits.maxStorageBufferRange;
    facts["bindings"] = limits.maxPerStageDescriptorStorageBuffers;
    facts["push_bytes"] = limits.maxPushConstantsSize;
    facts["shared_bytes"] = limits.maxComputeSharedMemorySize;
    facts["threads"] = std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]);
    facts["groups"] = std::array<uint32_t, 3>(limits.maxComputeWorkGroupCount);
    facts["timestamp_period"] = limits.timestampPeriod;
    vector<string> extensions;
    for (auto& extension : physical.enumerateDeviceExtensionProperties()) extensions.push_back(extension.extensionName.data());
    facts["extensions"] = extensions;
    vector<std::pair<uint32_t, uint32_t>> families;
    for (auto& family : physical.getQueueFamilyProperties()) families.emplace_back(uint32_t(family.queueFlags), family.timestampValidBits);
    facts["queue_families"] = families;
    return facts;
  }

  std::array<uint32_t, 256> features(uint32_t type) const {
    Chained wanted{type};
    vk::PhysicalDeviceFeatures2 head;
    head.pNext = &wanted;
    physical.getFeatures2(type == uint32_t(head.sType) ? reinterpret_cast<vk::PhysicalDeviceFeatures2*>(&wanted) : &head);
    return wanted.words;
  }

  std::array<uint32_t, 256> properties(uint32_t type) const {
    Chained wanted{type};
    vk::PhysicalDeviceProperties2 head;
    head.pNext = &wanted;
    physical.getProperties2(&head);
    return wanted.words;
  }

  // VkCooperativeMatrixPropertiesKHR: M, N, K, the types of A, B, C and the result, saturation, scope.
  vector<std::array<uint32_t, 9>> matrix_shapes() const {
    struct Shape { uint32_t type = 1000506001; void* next = nullptr; std::array<uint32_t, 9> words; };
    auto query = reinterpret_cast<VkResult (*)(VkPhysicalDevice, uint32_t*, Shape*)>(
        instance.getProcAddr("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"));
    uint32_t count = 0;
    if (query) query(physical, &count, nullptr);
    vector<Shape> shapes(count);
    if (count) query(physical, &count, shapes.data());
    vector<std::array<uint32_t, 9>> rows;
    for (auto& shape : shapes) rows.push_back(shape.words);
    return rows;
  }

  // Flags and heap of each memory type; size, usage and budget of each heap.
  auto memory(bool with_budget) const {
    vk::PhysicalDeviceMemoryBudgetPropertiesEXT budget;
    vk::PhysicalDeviceMemoryProperties2 head;
    if (with_budget) head.pNext = &budget;
    physical.getMemoryProperties2(&head);
    auto& found = head.memoryProperties;
    vector<std::pair<uint32_t, uint32_t>> types;
    vector<std::array<uint64_t, 3>> heaps;
    for (uint32_t i = 0; i < found.memoryTypeCount; i++) types.emplace_back(uint32_t(found.memoryTypes[i].propertyFlags), found.memoryTypes[i].heapIndex);
    for (uint32_t i = 0; i < found.memoryHeapCount; i++) heaps.push_back({found.memoryHeaps[i].size, budget.heapUsage[i], budget.heapBudget[i]});
    return std::pair(types, heaps);
  }
};

// The instance lives as long as the process, and the dispatch table is filled from it alone, so it serves any device.
vector<Adapter> adapters(const string& loader_path) {
  if (!instance) {
    VULKAN_HPP_DEFAULT_DISPATCHER.init(reinterpret_cast<PFN_vkGetInstanceProcAddr>(load_function(loader_path, "vkGetInstanceProcAddr")));
    vk::ApplicationInfo application("gpulab", 1, "Kompute", 1, VK_API_VERSION_1_3);
    vk::InstanceCreateInfo info({}, &application);
    const char* portability = VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME;  // MoltenVK is hidden without it
    for (auto& extension : vk::enumerateInstanceExtensionProperties())
      if (string(extension.extensionName.data()) == portability)
        info.setFlags(vk::InstanceCreateFlagBits::eEnumeratePortabilityKHR).setPEnabledExtensionNames(portability);
    instance = vk::createInstance(info);
    VULKAN_HPP_DEFAULT_DISPATCHER.init(instance);
    mend::install();
  }
  vector<Adapter> found;
  for (auto physical : instance.enumeratePhysicalDevices()) found.push_back({physical});
  return found;
}

// Everything made from a device shares its handle, so the device is destroyed last, whatever Python drops first.
struct Device {
  static constexpr uint32_t POOL_SETS = 128, POOL_DESCRIPTORS = 2048;
  // Programs share query pools, two timestamps at a time, because Metal allows 32 pools of up to 4,096.
  static constexpr uint32_t POOL_QUERIES = 4096;
  using QueryPair = std::pair<vk::QueryPool, uint32_t>;
  shared_ptr<vk::PhysicalDevice> physical;
  shared_ptr<vk::Device> handle;
  shared_ptr<vk::Queue> queue;
  uint32_t family;
  vector<vk::UniqueDescriptorPool> idle_pools;
  vector<VkFence> idle_fences;
  vector<vk::UniqueQueryPool> query_pools;
  vector<QueryPair> idle_queries;

  Device(const Adapter& adapter, uint32_t family, const vector<string>& extensions, const std::map<uint32_t, Words>& features)
      : physical(make_shared<vk::PhysicalDevice>(adapter.physical)), family(family) {
    vector<const char*> names;
    for (auto& name : extensions) names.push_back(name.c_str());
    vector<Chained> chain;
    chain.reserve(features.size());
    for (auto& [type, flags] : features) {
      chain.push_back({type, chain.empty() ? nullptr : &chain.back()});
      std::copy(flags.begin(), flags.end(), chain.back().words.begin());
    }
    float priority = 1;
    vk::DeviceQueueCreateInfo queue_info({}, family, 1, &priority);
    vk::DeviceCreateInfo info({}, queue_info, {}, names, nullptr, &chain.back());
    handle.reset(new vk::Device(physical->createDevice(info)), [](vk::Device* device) { device->destroy(), delete device; });
    queue = make_shared<vk::Queue>(handle->getQueue(family, 0));
  }
  Device(const Device&) = delete;
  ~Device() {
    for (auto fence : idle_fences) mend::driver.vkDestroyFence(*handle, fence, nullptr);
  }

  shared_ptr<kp::Tensor> slab(uint32_t bytes, bool host, uint32_t preferred_memory_types) {
    using Tensor = kp::Tensor;
    std::unique_ptr<void, void (*)(void*)> zeros(calloc(host ? bytes : 1, 1), free);  // Kompute insists on contents
    if (!zeros) throw std::bad_alloc();
    mend::call = {};
    mend::call.preferred_memory_types = preferred_memory_types;
    try {
      return make_shared<Tensor>(physical, handle, zeros.get(), bytes / 4, 4, Tensor::TensorDataTypes::eUnsignedInt,
                                 host ? Tensor::TensorTypes::eHost : Tensor::TensorTypes::eStorage);
    } catch (const vk::SystemError&) {
      mend::driver.vkDestroyBuffer(*handle, mend::call.buffer, nullptr);
      mend::driver.vkFreeMemory(*handle, mend::call.memory, nullptr);
      throw std::bad_alloc();
    }
  }

  vk::UniqueDescriptorPool take_pool() {
    vk::DescriptorPoolSize size(vk::DescriptorType::eStorageBuffer, POOL_DESCRIPTORS);
    if (idle_pools.empty()) return handle->createDescriptorPoolUnique({{}, POOL_SETS, size});
    auto pool = std::move(idle_pools.back());
    idle_pools.pop_back();
    handle->resetDescriptorPool(*pool);
    return pool;
  }

  QueryPair take_queries() {
    if (idle_queries.empty()) {
      query_pools.push_back(handle->createQueryPoolUnique({{}, vk::QueryType::eTimestamp, POOL_QUERIES}));
      for (uint32_t end = POOL_QUERIES; end; end -= 2) idle_queries.emplace_back(*query_pools.back(), end - 2);
    }
    auto pair = idle_queries.back();
    idle_queries.pop_back();
    return pair;
  }

  VkFence take_fence() {
    VkFence fence;
    VkFenceCreateInfo info{VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
    if (idle_fences.empty()) check(mend::driver.vkCreateFence(*handle, &info, nullptr, &fence), "vkCreateFence");
    else fence = idle_fences.back(), idle_fences.pop_back();
    return fence;
  }
};

// One kp::Algorithm serves every dispatch of a shader: a layout defined just like Kompute's is compatible with it,
// so each dispatch binds its own byte ranges.
struct Pipeline {
  shared_ptr<vk::Device> device;
  shared_ptr<kp::Algorithm> algorithm;
  vk::UniqueDescriptorSetLayout set_layout;
  vk::UniquePipelineLayout layout;
  vk::Pipeline handle;  // the algorithm's
  bool with_texts;

  Pipeline(Device& owner, shared_ptr<kp::Tensor> placeholder, nb::bytes spirv, uint32_t bindings, uint32_t push_words,
           uint32_t subgroup_size, bool unchecked, uint32_t flags, uint32_t stage_flags)
      : device(owner.handle), with_texts(flags & VK_PIPELINE_CREATE_CAPTURE_INTERNAL_REPRESENTATIONS_BIT_KHR) {
    auto* words = reinterpret_cast<const uint32_t*>(spirv.c_str());
    Words code(words, words + spirv.size() / 4);
    vector tensors(bindings, placeholder);
    nb::gil_scoped_release released;
    mend::call = {};
    mend::call.subgroup_size = subgroup_size;
    mend::call.unchecked = unchecked;
    mend::call.flags = flags;
    mend::call.stage_flags = stage_flags;
    algorithm = make_shared<kp::Algorithm>(device, tensors, code, kp::Workgroup{1, 1, 1}, Words(), Words(push_words));
    handle = mend::call.pipeline;
    vector<vk::DescriptorSetLayoutBinding> slots;
    for (uint32_t i = 0; i < bindings; i++) slots.emplace_back(i, vk::DescriptorType::eStorageBuffer, 1, vk::ShaderStageFlagBits::eCompute);
    set_layout = device->createDescriptorSetLayoutUnique({{}, slots});
    vk::PushConstantRange push(vk::ShaderStageFlagBits::eCompute, 0, 4 * push_words);
    layout = device->createPipelineLayoutUnique({{}, 1, &*set_layout, push_words ? 1u : 0u, &push});
  }

  // The driver's counts, such as registers and spills, under its own names. `flags` must have asked for them.
  std::map<string, uint64_t> statistics() const {
    using Format = vk::PipelineExecutableStatisticFormatKHR;
    std::map<string, uint64_t> counts;
    for (auto& each : device->getPipelineExecutableStatisticsKHR({handle, 0}))
      if (each.format == Format::eUint64 || each.format == Format::eInt64) counts[each.name.data()] = each.value.u64;
    return counts;
  }

  // All that the driver tells of each executable: its statistics and, if `flags` asked for them, its texts, such as
  // the assembly. Each is a name, a description and a value.
  nb::list executables() const {
    using Format = vk::PipelineExecutableStatisticFormatKHR;
    nb::list found;
    uint32_t index = 0;
    for (auto& executable : device->getPipelineExecutablePropertiesKHR(vk::PipelineInfoKHR(handle))) {
      vk::PipelineExecutableInfoKHR which(handle, index++);
      nb::list numbers, texts;
      for (auto& each : device->getPipelineExecutableStatisticsKHR(which)) {
        nb::object value = each.format == Format::eBool32    ? nb::cast(bool(each.value.b32))
                           : each.format == Format::eFloat64 ? nb::cast(each.value.f64)
                           : each.format == Format::eInt64   ? nb::cast(each.value.i64)
                                                             : nb::cast(each.value.u64);
        numbers.append(nb::make_tuple(string(each.name.data()), string(each.description.data()), value));
      }
      auto forms = with_texts ? device->getPipelineExecutableInternalRepresentationsKHR(which)
                              : vector<vk::PipelineExecutableInternalRepresentationKHR>();
      vector<string> data(forms.size());
      for (size_t i = 0; i < forms.size(); i++) data[i].resize(forms[i].dataSize), forms[i].pData = data[i].data();
      auto count = uint32_t(forms.size());
      if (count) check(VkResult(device->getPipelineExecutableInternalRepresentationsKHR(&which, &count, forms.data())), "vkGetPipelineExecutableInternalRepresentationsKHR");
      for (size_t i = 0; i < count; i++)
        if (forms[i].isText) texts.append(nb::make_tuple(string(forms[i].name.data()), string(forms[i].description.data()), nb::bytes(data[i].c_str())));
      found.append(nb::make_tuple(string(executable.name.data()), executable.subgroupSize, numbers, texts));
    }
    return found;
  }
};

// Dispatches whose memory is not known yet. A range is an index into the program's blocks, an offset and a size.
using Range = std::tuple<uint32_t, uint64_t, uint64_t>;
using Step = std::tuple<shared_ptr<Pipeline>, vector<Range>, kp::Workgroup, Words, bool /* barrier first */>;
struct Recipe {
  vector<Step> steps;
  bool feeds_host;
};

struct Recording : kp::OpBase {
  std::function<void(const vk::CommandBuffer&)> body;
  void record(const vk::CommandBuffer& commands) override { body(commands); }
  void preEval(const vk::CommandBuffer&) override {}
  void postEval(const vk::CommandBuffer&) override {}
};

enum class Timing { NONE, WHOLE, EACH };

// A recipe recorded over real memory. It can be submitted any number of times, one at a time.
struct Program {
  using Block = std::pair<shared_ptr<kp::Tensor>, uint64_t>;
  shared_ptr<Device> device;
  shared_ptr<Recipe> recipe;
  vector<Block> blocks;
  vector<vk::UniqueDescriptorPool> pools;
  vector<Device::QueryPair> queries;  // ours, because Kompute never resets its own
  uint32_t stamps = 0, sets_left = 0, descriptors_left = 0;
  VkFence fence;
  VkCommandBuffer recorded;
  bool running = false;
  vector<shared_ptr<Program>> batched;  // submitted with this one, and kept alive until its fence signals
  shared_ptr<kp::Sequence> sequence;

  Program(shared_ptr<Device> device, shared_ptr<Recipe> recipe, vector<Block> blocks, Timing timing)
      : device(device), recipe(recipe), blocks(std::move(blocks)), fence(device->take_fence()) {
    sequence = make_shared<kp::Sequence>(device->physical, device->handle, device->queue, device->family);
    auto recording = make_shared<Recording>();
    recording->body = [this, timing](auto& commands) { record(commands, timing); };
    sequence->record(recording)->end();
  }
  Program(const Program&) = delete;
  ~Program() {
    if (running) {
      mend::driver.vkWaitForFences(*device->handle, 1, &fence, VK_TRUE, UINT64_MAX);
      mend::driver.vkResetFences(*device->handle, 1, &fence);
    }
    sequence.reset();
    device->idle_fences.push_back(fence);
    device->idle_queries.insert(device->idle_queries.end(), queries.begin(), queries.end());
    for (auto& pool : pools) device->idle_pools.push_back(std::move(pool));
  }

  vk::DescriptorSet describe(const Pipeline& pipeline, const vector<Range>& ranges) {
    if (!sets_left || descriptors_left < ranges.size()) {
      pools.push_back(device->take_pool());
      sets_left = Device::POOL_SETS, descriptors_left = Device::POOL_DESCRIPTORS;
    }
    sets_left--, descriptors_left -= ranges.size();
    auto set = device->handle->allocateDescriptorSets({*pools.back(), *pipeline.set_layout})[0];
    vector<vk::DescriptorBufferInfo> buffers;
    for (auto& [block, offset, bytes] : ranges) {
      auto& [slab, start] = blocks.at(block);
      buffers.emplace_back(slab->constructDescriptorBufferInfo().buffer, start + offset, bytes);
    }
    device->handle->updateDescriptorSets(vk::WriteDescriptorSet(set, 0, 0, vk::DescriptorType::eStorageBuffer, {}, buffers), {});
    return set;
  }

  void record(const vk::CommandBuffer& commands, Timing timing) {
    recorded = commands;
    auto barrier = [&](Stage stage, vk::AccessFlags access) {
      commands.pipelineBarrier(Stage::eComputeShader, stage, {}, vk::MemoryBarrier(Access::eShaderWrite, access), {}, {});
    };
    auto stamp = [&] {
      if (stamps % 2 == 0) queries.push_back(device->take_queries());
      commands.writeTimestamp(Stage::eComputeShader, queries.back().first, queries.back().second + stamps++ % 2);
    };
    if (timing != Timing::NONE) stamp();
    for (auto& [pipeline, ranges, grid, push, barrier_first] : recipe->steps) {
      if (barrier_first || timing == Timing::EACH) barrier(Stage::eComputeShader, Access::eShaderRead | Access::eShaderWrite);
      auto& algorithm = *pipeline->algorithm;
      algorithm.recordBindCore(commands);
      commands.bindDescriptorSets(vk::PipelineBindPoint::eCompute, *pipeline->layout, 0, describe(*pipeline, ranges), {});
      algorithm.setPushConstants(push.data(), push.size(), 4);
      algorithm.recordBindPush(commands);
      algorithm.setWorkgroup(grid);
      algorithm.recordDispatch(commands);
      if (timing == Timing::EACH) stamp();
    }
    if (timing == Timing::WHOLE) stamp();
    if (recipe->feeds_host) barrier(Stage::eHost, Access::eHostRead);
  }

  void add_to_batch() {
    for (auto [pool, first] : queries) device->handle->resetQueryPool(pool, first, 2);
    mend::call.batch.push_back(recorded);
  }

  // Starts `earlier` and then this program as one submission. They have ended when this one has.
  void submit(vector<shared_ptr<Program>> earlier) {
    mend::call = {};
    mend::call.fence = fence;
    batched = std::move(earlier);
    for (auto& program : batched) program->add_to_batch();
    add_to_batch();
    sequence->evalAsync();
    check(mend::call.result, "vkQueueSubmit");
    running = true;
  }

  // Whether the program has ended. It polls for `spin_ns`, which wakes sooner than a sleep, then sleeps `sleep_ns`.
  bool wait(uint64_t spin_ns, uint64_t sleep_ns) {
    if (!running) return true;
    VkDevice handle = *device->handle;
    VkResult status = mend::driver.vkGetFenceStatus(handle, fence);
    if (status == VK_NOT_READY && (spin_ns || sleep_ns)) {
      nb::gil_scoped_release released;
      auto until = std::chrono::steady_clock::now() + std::chrono::nanoseconds(spin_ns);
      while (status == VK_NOT_READY && std::chrono::steady_clock::now() < until) status = mend::driver.vkGetFenceStatus(handle, fence);
      if (status == VK_NOT_READY) status = mend::driver.vkWaitForFences(handle, 1, &fence, VK_TRUE, sleep_ns);
    }
    check(status, "vkWaitForFences");
    if (status != VK_SUCCESS) return false;
    sequence->evalAwait();  // only now: on a time-out Kompute would drop a fence that is in flight
    running = false;
    batched.clear();
    return true;
  }

  vector<uint64_t> timestamps() const {
    auto flags = vk::QueryResultFlagBits::e64 | vk::QueryResultFlagBits::eWait;
    vector<uint64_t> found(stamps);
    for (uint32_t i = 0; i < stamps; i += 2) {
      auto [pool, first] = queries[i / 2];
      uint32_t count = stamps - i > 1 ? 2 : 1;
      check(VkResult(device->handle->getQueryPoolResults(pool, first, count, 8 * count, &found[i], 8, flags)), "vkGetQueryPoolResults");
    }
    return found;
  }
};

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // objects that a notebook still holds at exit are no leak
  nb::exception<vk::SystemError>(module, "VulkanError", PyExc_RuntimeError);
  module.def("adapters", &adapters);
  module.def("compile_glsl", [](const string& source, bool lines) {
    Words words;
    {
      nb::gil_scoped_release released;
      words = compile_glsl(source, lines);
    }
    return nb::bytes(words.data(), 4 * words.size());
  }, nb::arg("source"), nb::arg("lines") = false);
  nb::enum_<Timing>(module, "Timing").value("NONE", Timing::NONE).value("WHOLE", Timing::WHOLE).value("EACH", Timing::EACH);
  nb::class_<Adapter>(module, "Adapter")
      .def("describe", &Adapter::describe)
      .def("features", &Adapter::features)
      .def("properties", &Adapter::properties)
      .def("matrix_shapes", &Adapter::matrix_shapes)
      .def("memory", &Adapter::memory);
  nb::class_<kp::Tensor>(module, "Slab").def("host", [](kp::Tensor& slab) {
    return nb::ndarray<nb::numpy, uint8_t>(slab.rawData(), {slab.memorySize()}, nb::find(&slab));
  });
  nb::class_<Device>(module, "Device")
      .def(nb::init<const Adapter&, uint32_t, const vector<string>&, const std::map<uint32_t, Words>&>())
      .def("slab", &Device::slab);
  nb::class_<Pipeline>(module, "Pipeline")
      .def(nb::init<Device&, shared_ptr<kp::Tensor>, nb::bytes, uint32_t, uint32_t, uint32_t, bool, uint32_t, uint32_t>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg("flags") = 0, nb::arg("stage_flags") = 0)
      .def("statistics", &Pipeline::statistics)
      .def("executables", &Pipeline::executables);
  nb::class_<Recipe>(module, "Recipe").def(nb::init<vector<Step>, bool>());
  nb::class_<Program>(module, "Program")
      .def(nb::init<shared_ptr<Device>, shared_ptr<Recipe>, vector<Program::Block>, Timing>())
      .def("submit", &Program::submit)
      .def("wait", &Program::wait)
      .def("timestamps", &Program::timestamps);
}
