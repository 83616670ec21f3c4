"""LoRA in plain PyTorch: the reference, and the fallback."""

from typing import NamedTuple

import torch
from torch import Tensor

from outrider_kernels.norm_rope.reference import RMSNormWeights, rms_norm

NO_SLOT = -1


class LoRAShape(NamedTuple):
    """The size of one linear layer's `LoRASlots`."""

    slots: int
    rank: int  # the maximum
    outputs: int
    inputs: int


class TorchLoRASlots:
    """Stacked A and B matrices. A slot's rows beyond its adapter's rank may hold anything."""

    def __init__(self, shape: LoRAShape, dtype: torch.dtype, device: torch.device) -> None:
        self._lora_a = torch.empty(
            shape.slots, shape.rank, shape.inputs, dtype=dtype, device=device
        )
        self._lora_b = self._lora_a.new_empty(shape.slots, shape.rank, shape.outputs)
        self._ranks = torch.zeros(shape.slots, dtype=torch.int32, device=device)

    def prepare(self, lora_a: Tensor, lora_b: Tensor) -> list[Tensor]:
        parts = [part.to(self._lora_a.dtype).contiguous() for part in (lora_a, lora_b.T)]
        if not self._lora_a.is_cuda:
            return parts
        with torch.cuda.device(self._lora_a.device):
            return [part.pin_memory() for part in parts]

    def fill(self, slot: int, prepared: list[Tensor] | None) -> None:
        self._ranks[slot].fill_(len(prepared[0]) if prepared else 0)
        for stack, part in zip((self._lora_a, self._lora_b), prepared or (), strict=False):
            stack[slot, : len(part)].copy_(part, non_blocking=True)

    def group(self, slots: Tensor) -> Tensor:
        return slots

    def add(
        self,
        residual: Tensor,
        x: Tensor,
        norm: RMSNormWeights | None,
        slots: Tensor,
        scale: float = 1.0,
    ) -> None:
        for slot in set(slots.tolist()) - {NO_SLOT}:
            tokens, rank = slots == slot, int(self._ranks[slot])
            inputs = x[tokens] if norm is None else rms_norm(x[tokens], norm)
            residual[tokens] += (
                inputs @ self._lora_a[slot, :rank].T @ self._lora_b[slot, :rank] * scale
            )
