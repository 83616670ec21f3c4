"""GEMM for linear layers, on unquantized and quantized weights."""
