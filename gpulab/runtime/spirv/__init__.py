"""Reads and rewrites compiled shaders."""
