"""From dispatches to a plan: the IR, fusion, scheduling and code generation."""
