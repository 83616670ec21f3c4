"""Notice of kernels as Triton compiles or loads them. Import this only on CUDA."""

from collections.abc import Callable

import triton


def on_first_use(tell: Callable[[str], None] | None) -> None:
    """Have `tell` called with the name of each kernel variant that is new to this process."""
    triton.knobs.runtime.jit_post_compile_hook = tell and (lambda fn, **_: tell(fn.name))
