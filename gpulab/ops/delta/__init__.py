"""Gated DeltaNet-2: the gated delta rule, its triangular solve and its short convolution."""
