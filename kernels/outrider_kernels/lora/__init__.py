"""LoRA: each token adds the low-rank product of the adapter in its own slot."""

from typing import Any, Protocol

import torch
from torch import Tensor

from outrider_kernels.cpu import library_for
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.lora.cpu import CpuLoRASlots
from outrider_kernels.lora.reference import NO_SLOT, LoRAShape, TorchLoRASlots
from outrider_kernels.ops import RMSNormWeights

__all__ = ["NO_SLOT", "LoRAShape", "LoRASlots", "lora_slots_for"]


class LoRASlots(Protocol):
    """For one matrix of the model. They start empty."""

    def prepare(self, down: Tensor, up: Tensor) -> Any:
        """From [rank, inputs] and [outputs, rank] on the host. Any thread may call it."""

    def fill(self, slot: int, prepared: Any | None) -> None:
        """In the order of the device's work, and without waiting for it. None empties the slot."""

    def group(self, slots: Tensor) -> Tensor:
        """From each token's slot, or `NO_SLOT`, to what `add` takes for any matrix of the model.

        It must come before the pass's first kernel, since `add` may read it early.
        """

    def add(
        self,
        onto: Tensor,
        x: Tensor,
        norm: RMSNormWeights | None,
        slots: Tensor,
        scale: float = 1.0,
    ) -> None:
        """`slots` is from `group`. Both can be captured in a graph."""


def lora_slots_for(
    shape: LoRAShape, dtype: torch.dtype, device: torch.device, fast_paths: FastPaths
) -> LoRASlots:
    if device.type == "cuda":
        from outrider_kernels.lora.fused import TritonLoRASlots

        return TritonLoRASlots(
            shape, dtype, device, dependent=FastPath.DEPENDENT_LAUNCH in fast_paths
        )
    library = library_for(fast_paths)
    return (
        TorchLoRASlots(shape, dtype, device)
        if library is None
        else CpuLoRASlots(shape, dtype, library)
    )
