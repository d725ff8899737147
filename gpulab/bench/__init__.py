"""Benchmarks: training workloads, kernels and the op table, each beside PyTorch where that is installed."""
