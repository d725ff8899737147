"""Attention that never stores its score matrix."""
