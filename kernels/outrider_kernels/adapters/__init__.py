"""LoRA: each token adds the low-rank product of the adapter in its own slot."""

from typing import Any, Protocol

import torch
from torch import Tensor

from outrider_kernels.adapters.cpu import CpuSlots
from outrider_kernels.adapters.reference import NO_SLOT, Shape, StackedSlots
from outrider_kernels.cpu import library_for
from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.ops import RmsNorm

__all__ = ["NO_SLOT", "Shape", "Slots", "slots_for"]


class Slots(Protocol):
    """For one matrix of the model. They start empty."""

    def prepare(self, down: Tensor, up: Tensor) -> Any:
        """From [rank, inputs] and [outputs, rank] on the host. Any thread may call it."""

    def fill(self, slot: int, prepared: Any | None) -> None:
        """In the order of the device's work, and without waiting for it. None empties the slot."""

    def add(
        self, onto: Tensor, x: Tensor, norm: RmsNorm | None, slots: Tensor, scale: float = 1.0
    ) -> None:
        """`slots` has each token's, or `NO_SLOT`. This can be captured in a graph."""


def slots_for(
    shape: Shape, dtype: torch.dtype, device: torch.device, fast_paths: FastPaths
) -> Slots:
    if device.type == "cuda":
        from outrider_kernels.adapters.fused import FusedSlots

        return FusedSlots(shape, dtype, device)
    library = library_for(fast_paths)
    return (
        StackedSlots(shape, dtype, device) if library is None else CpuSlots(shape, dtype, library)
    )
