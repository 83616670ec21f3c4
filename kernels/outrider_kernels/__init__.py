"""Tensors in, tensors out. Each op has a plain PyTorch reference and a fast version."""
