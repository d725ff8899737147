"""Sorting and scans."""
