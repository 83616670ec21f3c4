"""Batched multi-LoRA: each token adds the low-rank update of the adapter in its slot."""

from typing import Any, Protocol

import torch
from torch import Tensor

from outrider_kernels.cpu import library_for
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.lora.cpu import CpuLoRASlots
from outrider_kernels.lora.reference import NO_SLOT, LoRAShape, TorchLoRASlots
from outrider_kernels.norm_rope.reference import RMSNormWeights

__all__ = ["NO_SLOT", "LoRAShape", "LoRASlots", "lora_slots_for"]


class LoRASlots(Protocol):
    """The loaded adapters of one linear layer. All slots start empty."""

    def prepare(self, lora_a: Tensor, lora_b: Tensor) -> Any:
        """Convert A [rank, inputs] and B [outputs, rank], on the host. Thread-safe."""

    def fill(self, slot: int, prepared: Any | None) -> None:
        """Queue the copy of a prepared adapter into a slot. None empties the slot."""

    def group(self, slots: Tensor) -> Tensor:
        """From each token's slot, or `NO_SLOT`, build the index that every layer's `add` takes.

        Call it before the forward pass's first kernel: with PDL, `add` reads it early.
        """

    def add(
        self,
        residual: Tensor,
        x: Tensor,
        norm: RMSNormWeights | None,
        slots: Tensor,
        scale: float = 1.0,
    ) -> None:
        """Add the update to `residual`. `slots` is from `group`; a graph can capture both."""


def lora_slots_for(
    shape: LoRAShape, dtype: torch.dtype, device: torch.device, fast_paths: FastPaths
) -> LoRASlots:
    if device.type == "cuda":
        from outrider_kernels.lora.fused import TritonLoRASlots

        return TritonLoRASlots(shape, dtype, device, pdl=FastPath.DEPENDENT_LAUNCH in fast_paths)
    if library := library_for(fast_paths):
        return CpuLoRASlots(shape, dtype, library)
    return TorchLoRASlots(shape, dtype, device)
