"""ctypes bindings for the C++ kernels. They run on torch's threads, without the GIL."""

import ctypes
import struct
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

Argument = Tensor | int | float | None

_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def type_code(first: Tensor, *others: Tensor | None) -> int:
    """The kernels' dtype number. Raises unless all are contiguous and of that dtype."""
    for tensor in (first, *others):
        if tensor is not None and not (tensor.dtype == first.dtype and tensor.is_contiguous()):
            raise ValueError(f"a kernel needs contiguous tensors that are all {first.dtype}")
    return _TYPES.index(first.dtype)


class Library:
    """One build of the C++ kernels, loaded."""

    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        self._library.run.argtypes = (ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
        self._library.run.restype = ctypes.c_char_p
        self._library.is_permitted.restype = ctypes.c_bool
        self._library.split_floats.argtypes = (ctypes.c_int64,)
        self._kernels: dict[str, ctypes.c_int64] = {}
        # While set, it receives each call and its arguments, and nothing runs.
        self.recorder: Callable[[bytes, tuple[Argument, ...]], None] | None = None

    def is_permitted(self) -> bool:
        """Asks the operating system for the registers that this build needs."""
        return bool(self._library.is_permitted())

    def split_floats(self, head_dim: int) -> int:
        """The size of attention's buffer of KV splits, for each query head of each token."""
        return int(self._library.split_floats(head_dim))

    def call(self, kernel: str, *arguments: Argument) -> None:
        """`arguments` are the fields of the kernel's struct: a double must come as a `float`."""
        if (found := self._kernels.get(kernel)) is None:
            found = self._kernels[kernel] = ctypes.c_int64.in_dll(self._library, kernel)
        if found.value != 8 * len(arguments):
            raise RuntimeError(f"the CPU kernel {kernel} is of another version; install again")
        packed = struct.pack(
            "".join(["q", *("d" if type(one) is float else "q" for one in arguments)]),
            ctypes.addressof(found),
            *[one.data_ptr() if isinstance(one, Tensor) else one or 0 for one in arguments],
        )
        if self.recorder is None:
            self.run(packed)
        else:
            self.recorder(packed, arguments)

    def run(self, calls: bytes) -> None:
        """Run serialized calls in order."""
        # A profiler range costs as much as a small kernel.
        is_profiled = torch._C._autograd._profiler_enabled()
        with torch.profiler.record_function("CPU kernels") if is_profiled else nullcontext():
            failure = self._library.run(calls, len(calls), torch.get_num_threads())
        if failure:
            raise IndexError(failure.decode())
