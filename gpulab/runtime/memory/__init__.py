"""Device memory: pools of slabs, and where a plan's temporaries lie."""
