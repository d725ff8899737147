"""The members of Vulkan's feature and property structures that gpulab uses.

The binding hands any structure over as 32-bit words, so a new extension needs no C++ and no newer header to build.
"""

from __future__ import annotations

from typing import NamedTuple

from gpulab.runtime import _native


class Structure(NamedTuple):
    name: str  # without its prefix, VkPhysicalDevice
    type: int  # its VkStructureType
    members: dict[str, int]  # where each starts, in words after sType and pNext

    def words(self, adapter: _native.Adapter, member: str) -> list[int]:
        """The device's answer, from that member on."""
        query = adapter.features if "Features" in self.name else adapter.properties
        return query(self.type)[self.members[member] :]

    def read(self, adapter: _native.Adapter, member: str) -> int:
        return self.words(adapter, member)[0]


def _in_order(*members: str) -> dict[str, int]:
    return {member: word for word, member in enumerate(members)}


FEATURES = Structure("Features2", 1000059000, {"robustBufferAccess": 0, "shaderInt16": 41})
VULKAN_1_1 = Structure("Vulkan11Features", 49, _in_order("storageBuffer16BitAccess"))
VULKAN_1_2 = Structure(
    "Vulkan12Features",
    51,
    {
        "storageBuffer8BitAccess": 2,
        "shaderFloat16": 7,
        "hostQueryReset": 36,
        "vulkanMemoryModel": 41,
        "vulkanMemoryModelDeviceScope": 42,
    },
)
SUBGROUP_CONTROL = Structure(
    "SubgroupSizeControlFeatures", 1000225002, _in_order("subgroupSizeControl", "computeFullSubgroups")
)
ROBUSTNESS_2 = Structure("Robustness2FeaturesKHR", 1000286000, _in_order("robustBufferAccess2"))
PIPELINE_ROBUSTNESS = Structure("PipelineRobustnessFeatures", 1000068001, _in_order("pipelineRobustness"))
MAINTENANCE_4 = Structure("Maintenance4Features", 1000413000, _in_order("maintenance4"))
PIPELINE_STATISTICS = Structure(
    "PipelineExecutablePropertiesFeaturesKHR", 1000269000, _in_order("pipelineExecutableInfo")
)
COOPERATIVE_MATRIX = Structure("CooperativeMatrixFeaturesKHR", 1000506000, _in_order("cooperativeMatrix"))
COOPERATIVE_MATRIX_2 = Structure(
    "CooperativeMatrix2FeaturesNV",
    1000593000,
    _in_order(
        "cooperativeMatrixWorkgroupScope",
        "cooperativeMatrixFlexibleDimensions",
        "cooperativeMatrixReductions",
        "cooperativeMatrixConversions",
        "cooperativeMatrixPerElementOperations",
        "cooperativeMatrixTensorAddressing",
    ),
)
BFLOAT16 = Structure(
    "ShaderBfloat16FeaturesKHR", 1000141000, {"shaderBFloat16Type": 0, "shaderBFloat16CooperativeMatrix": 2}
)

SUBGROUPS = Structure(
    "SubgroupProperties", 1000094000, _in_order("subgroupSize", "supportedStages", "supportedOperations")
)
SUBGROUP_SIZES = Structure(
    "SubgroupSizeControlProperties",
    1000225000,
    _in_order("minSubgroupSize", "maxSubgroupSize", "maxComputeWorkgroupSubgroups", "requiredSubgroupSizeStages"),
)
FLOAT_CONTROLS = Structure(
    "FloatControlsProperties",
    1000197000,
    {"shaderSignedZeroInfNanPreserveFloat32": 3, "shaderRoundingModeRTEFloat16": 11},
)
DRIVER = Structure("DriverProperties", 1000196000, {"driverID": 0, "driverName": 1, "driverInfo": 65})
MAINTENANCE_3 = Structure("Maintenance3Properties", 1000168000, {"maxMemoryAllocationSize": 2})
NVIDIA_CORES = Structure("ShaderSMBuiltinsPropertiesNV", 1000154001, _in_order("shaderSMCount"))
AMD_CORES = Structure("ShaderCoreProperties2AMD", 1000227000, {"activeComputeUnitCount": 1})
ARM_CORES = Structure("ShaderCoreBuiltinsPropertiesARM", 1000497001, {"shaderCoreCount": 2})
