"""Copies to the device that do not make the host wait."""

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
