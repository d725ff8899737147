"""Features that a driver offers and gpulab leaves alone, each with its reason. The self-test finds the unknown ones."""

from __future__ import annotations

_LAVAPIPE, _MOLTENVK = 13, 14  # VkDriverId


def switched_off(driver: int, vendor: str, subgroup_size: int) -> dict[str, str]:
    quirks = [
        # On Apple's GPUs it takes every timestamp when the Metal encoder ends, and before macOS 15 no barrier ends one.
        ("inner_timestamps", driver == _MOLTENVK, "MoltenVK defers them"),
        # They are reported to give wrong results on AMD, and on Intel Metal picks a width for each pipeline.
        ("subgroups", driver == _MOLTENVK and vendor != "Apple", "MoltenVK gets them right only on Apple's GPUs"),
        # Its 8 x 8 matrices are written for a lane to a column. With more lanes it crashes as it builds the pipeline.
        ("cooperative_matrix", driver == _LAVAPIPE and subgroup_size != 8, "lavapipe's need subgroups of 8"),
        # It joins a sum and its carry into a 64-bit sum, and 16 lanes of those overrun an array in its compiler.
        ("carries", driver == _LAVAPIPE and subgroup_size > 8, "lavapipe's need subgroups of 8 or fewer"),
    ]
    return {feature: reason for feature, applies, reason in quirks if applies}
