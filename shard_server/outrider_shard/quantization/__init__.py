"""Quantized weights: from each stored format, or from plain ones, to the kernels' layouts."""
