"""Matrix multiplication in Triton, for plain and quantized weights."""
