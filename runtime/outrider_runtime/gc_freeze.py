"""Takes what start-up has allocated out of the garbage collector's way."""

import ctypes
import gc
from contextlib import suppress


def freeze_gc_heap() -> None:
    gc.freeze()  # a full collection of all that start-up made would pause every stream
    with suppress(AttributeError):  # only glibc has it, and keeps what loading has freed
        ctypes.CDLL(None).malloc_trim(0)
