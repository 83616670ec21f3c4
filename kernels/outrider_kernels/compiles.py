"""Reports Triton kernels that compile late, and prevents some. Import this only on CUDA."""

import inspect
from collections.abc import Callable
from typing import Any

import triton


def unspecialized_jit(function: Callable[..., None]) -> Any:
    """`triton.jit`, with no variants for an integer's value or a pointer's alignment."""
    parameters = inspect.signature(function).parameters.values()
    names = [one.name for one in parameters if one.annotation is not triton.language.constexpr]
    return triton.jit(function, do_not_specialize=names)


def on_first_use(callback: Callable[[str], None] | None) -> None:
    """Call `callback` with the name of each kernel variant that is new to this process."""
    triton.knobs.runtime.jit_post_compile_hook = callback and (lambda fn, **_: callback(fn.name))
