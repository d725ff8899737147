"""Vulkan itself: finding devices, building pipelines and submitting work."""
