"""Running a model to look at it."""
