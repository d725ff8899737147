"""Runs with no browser: starting them, what they record, and sweeps of many."""
