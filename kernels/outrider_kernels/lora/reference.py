"""Adapters in plain PyTorch: the definition, and what runs where we have no kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from outrider_kernels.ops.reference import RMSNormWeights, rms_norm

NO_SLOT = -1


class LoRAShape(NamedTuple):
    slots: int
    rank: int  # the highest
    outputs: int
    inputs: int


class TorchLoRASlots:
    """A slot's rows beyond its adapter's rank may hold anything."""

    def __init__(self, shape: LoRAShape, dtype: torch.dtype, device: torch.device) -> None:
        self._downs = torch.empty(shape.slots, shape.rank, shape.inputs, dtype=dtype, device=device)
        self._ups = self._downs.new_empty(shape.slots, shape.rank, shape.outputs)
        self._ranks = torch.zeros(shape.slots, dtype=torch.int32, device=device)

    def prepare(self, down: Tensor, up: Tensor) -> list[Tensor]:
        parts = [part.to(self._downs.dtype).contiguous() for part in (down, up.T)]
        if not self._downs.is_cuda:
            return parts
        with torch.cuda.device(self._downs.device):
            return [part.pin_memory() for part in parts]

    def fill(self, slot: int, prepared: list[Tensor] | None) -> None:
        self._ranks[slot].fill_(len(prepared[0]) if prepared else 0)
        for stack, part in zip((self._downs, self._ups), prepared or (), strict=False):
            stack[slot, : len(part)].copy_(part, non_blocking=True)

    def group(self, slots: Tensor) -> Tensor:
        return slots

    def add(
        self,
        onto: Tensor,
        x: Tensor,
        norm: RMSNormWeights | None,
        slots: Tensor,
        scale: float = 1.0,
    ) -> None:
        for slot in set(slots.tolist()) - {NO_SLOT}:
            tokens, rank = slots == slot, int(self._ranks[slot])
            own = x[tokens] if norm is None else rms_norm(x[tokens], norm)
            onto[tokens] += own @ self._downs[slot, :rank].T @ self._ups[slot, :rank] * scale
