"""Tensors as data: their storage, launching shaders on them, and moving them to and from the host."""
