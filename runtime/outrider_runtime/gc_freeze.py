"""Takes what start-up has allocated out of the garbage collector's way."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def without_gc() -> Iterator[None]:
    """For imports and the like: they leave little garbage, and looking for it takes much time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def freeze_gc_heap() -> None:
    gc.freeze()  # a full collection of all that start-up made would pause every stream
    with suppress(AttributeError):  # only glibc has it, and keeps what loading has freed
        ctypes.CDLL(None).malloc_trim(0)
