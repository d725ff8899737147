"""Runs dispatches on a Vulkan device: stream, then fusion and levels, then a plan, then the queue."""
