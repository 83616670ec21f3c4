"""Asynchronous copies between host and device."""

from typing import Any

import numpy.typing as npt
import torch


def stage(array: npt.NDArray[Any], device: torch.device) -> torch.Tensor:
    """A host copy of `array` that is safe to send to `device` with `non_blocking`.

    torch's pinned allocator does not reuse a buffer until the copies queued from it have run.
    """
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor.clone()


def upload(array: npt.NDArray[Any], device: torch.device) -> torch.Tensor:
    """Queue a copy of `array` to `device`. The caller may change `array` at once."""
    return stage(array, device).to(device, non_blocking=device.type == "cuda")


def download(tensor: torch.Tensor) -> torch.Tensor:
    """Queue a copy to the host. Read it only after waiting for a later `DeviceEvent`."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)


class StaticBuffer:
    """A device tensor at a fixed address, as a CUDA graph's input needs, written from the host."""

    def __init__(self, size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.tensor = torch.zeros(size, dtype=dtype, device=device)
        self._written = b""

    def write(self, array: npt.NDArray[Any]) -> None:
        """Queue a copy to the tensor's start, unless it holds that already."""
        if (content := array.tobytes()) != self._written:
            staged = stage(array.ravel(), self.tensor.device)
            self.tensor[: array.size].copy_(staged, non_blocking=True)
            self._written = content


class DeviceEvent:
    """A CUDA event, recorded on creation. On a CPU there is nothing to wait for."""

    def __init__(self, device: torch.device, *, spins: bool = False) -> None:
        """If it `spins`, a wait keeps its core busy, and saves the time that waking takes."""
        self._event = torch.cuda.Event(blocking=not spins) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()
