"""Hooks on Triton's JIT, to report and prevent late compiles. Import this only on CUDA."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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


@contextmanager
def cache_misses() -> Iterator[list[str]]:
    """Collects the names of the kernels that are compiled, and not read from Triton's cache."""
    names: list[str] = []

    def note(*, src: Any, cache_hit: bool, **_: object) -> None:
        if not cache_hit:
            names.append(src.name)

    triton.knobs.compilation.listener = note
    try:
        yield names
    finally:
        triton.knobs.compilation.listener = None
