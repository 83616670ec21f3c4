"""Outrider's kernels: tensors in, tensors out.

Each kernel family has a folder, with its PyTorch definition in `reference.py`, its Triton kernels
(mostly `fused.py`), and its calls into the C++ of `kernels/csrc` (`cpu.py`, or `ops/cpu.py`).
"""
