"""Ops that move or blend the pixels of [batch, channels, ...]. Each keeps its input's memory order."""
