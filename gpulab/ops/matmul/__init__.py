"""Matrix multiplication, and the GEMM that other ops build on."""
