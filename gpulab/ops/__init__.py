"""The operations, one family a file: checks, forward, gradient and the choice of kernel."""
