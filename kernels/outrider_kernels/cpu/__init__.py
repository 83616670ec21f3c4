"""Loads and calls the C++ kernels of `kernels/csrc`."""

from outrider_kernels.cpu.choice import choose_instructions, library_for
from outrider_kernels.cpu.library import Library, type_code

__all__ = ["Library", "choose_instructions", "library_for", "type_code"]
