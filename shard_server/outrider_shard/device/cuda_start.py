"""The slow parts of starting CUDA and Triton that need no GIL, to run beside the imports.

All are only done sooner than they would be. If one fails, it fails again where it is needed.
"""

import ctypes
import os
import threading
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

_TORCH_CUDA = "libtorch_cuda.so"  # which a CPU build lacks


def create_context_early(local_rank: int) -> None:
    """Creates the primary context of the GPU that `claim_device` will choose, without torch."""
    spec = find_spec("torch")
    if spec and spec.origin and Path(spec.origin).with_name("lib").joinpath(_TORCH_CUDA).exists():
        os.environ.setdefault("CUDA_MODULE_LOADING", "LAZY")  # the default only since CUDA 12.2
        threading.Thread(target=_create_context, args=[local_rank], daemon=True).start()


def _create_context(local_rank: int) -> None:
    count, device, context = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    with suppress(OSError):  # no driver
        driver = ctypes.CDLL("libcuda.so.1")  # its functions return 0 for success
        if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
            return
        if not driver.cuDeviceGet(ctypes.byref(device), local_rank % count.value):
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)


def start_cublas_early(local_rank: int) -> None:
    """Its first product sets it up. Call it in the launch thread, which owns its handle."""
    import torch

    torch.cuda.set_device(local_rank % torch.cuda.device_count())
    matrix = torch.zeros(256, 256, dtype=torch.float16, device="cuda")
    torch.nn.functional.linear(matrix, matrix)


def hash_triton_early() -> None:
    """Triton's cache keys hold a hash of its 400 MB library, which it takes at its first kernel."""
    with suppress(ImportError):
        from triton.runtime.cache import triton_key

        threading.Thread(target=triton_key, daemon=True).start()
