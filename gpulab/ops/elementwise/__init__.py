"""Ops whose every element is a formula, which fusion can take anywhere."""
