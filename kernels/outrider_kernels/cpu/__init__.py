"""Reaches the compiled kernels of `kernels/csrc`: which build to use, and how to call it."""

from outrider_kernels.cpu.choice import choose_instructions, library_for
from outrider_kernels.cpu.library import Library, type_code

__all__ = ["Library", "choose_instructions", "library_for", "type_code"]
