"""Forward passes, in CUDA graphs where one fits."""
