"""The ways to compute a convolution, one a file. `methods` picks among them."""
