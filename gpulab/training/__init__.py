"""Training loops, inference, and the files that keep their results."""
