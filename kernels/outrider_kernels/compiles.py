"""A hook on Triton's JIT, to report kernels that compile late. Import this only on CUDA."""

from collections.abc import Callable

import triton


def on_first_use(callback: Callable[[str], None] | None) -> None:
    """Call `callback` with the name of each kernel variant that is new to this process."""
    triton.knobs.runtime.jit_post_compile_hook = callback and (lambda fn, **_: callback(fn.name))
