"""Adapters on an x86 CPU. A slot only points to its adapter's packed matrices."""

import torch
from torch import Tensor

from outrider_kernels.cpu import Library, type_code
from outrider_kernels.cpu.packing import Ending, Packed, pack_plain
from outrider_kernels.lora.reference import LoRAShape
from outrider_kernels.ops import RMSNormWeights


class CpuLoRASlots:
    def __init__(self, shape: LoRAShape, dtype: torch.dtype, library: Library) -> None:
        self._shape = shape
        self._dtype = dtype
        self._call = library.call
        self._table = torch.zeros(shape.slots, 3, dtype=torch.int64)  # of `LoRASlot`
        self._pointed_to: dict[int, list[Packed] | None] = {}

    def prepare(self, down: Tensor, up: Tensor) -> list[Packed]:
        shape, rank = self._shape, len(down)
        if rank > shape.rank or (*down.shape, *up.shape) != (
            rank,
            shape.inputs,
            shape.outputs,
            rank,
        ):
            raise ValueError(f"the adapter does not fit {shape}")
        return [pack_plain(part.to(self._dtype), _zeros) for part in (down, up)]

    def fill(self, slot: int, prepared: list[Packed] | None) -> None:
        self._pointed_to[slot] = prepared
        self._table.numpy()[slot] = (
            (*(part.blocks.data_ptr() for part in prepared), prepared[0].outputs) if prepared else 0
        )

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
        gains, eps = norm or (None, 0)
        code, between = type_code(x, onto, gains), x.new_empty(len(x), self._shape.rank)
        self._call(
            "lora_gemm",
            *(code, x, *x.shape, gains, float(eps), None, None, between, between.shape[1]),
            *(Ending.PLAIN, 1.0, slots, self._table, False),
        )
        self._call(
            "lora_gemm",
            *(code, between, *between.shape, None, 0.0, None, None, onto, onto.shape[1]),
            *(Ending.ONTO, float(scale), slots, self._table, True),
        )


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.zeros(shape, dtype=dtype)
