"""LoRA on an x86 CPU."""

import torch
from torch import Tensor

from outrider_kernels.cpu import Library, type_code
from outrider_kernels.cpu.packing import NO_GATING, Epilogue, Packed, pack_plain
from outrider_kernels.lora.reference import LoRAShape
from outrider_kernels.norm_rope.reference import RMSNormWeights


class CpuLoRASlots:
    """A slot only points to its adapter's prepacked matrices."""

    def __init__(self, shape: LoRAShape, dtype: torch.dtype, library: Library) -> None:
        self._shape = shape
        self._dtype = dtype
        self._call = library.call
        self._table = torch.zeros(shape.slots, 3, dtype=torch.int64)  # of `LoRASlot`
        self._keep_alive: dict[int, list[Packed] | None] = {}

    def prepare(self, lora_a: Tensor, lora_b: Tensor) -> list[Packed]:
        shape, rank = self._shape, len(lora_a)
        fits = (*lora_a.shape, *lora_b.shape) == (rank, shape.inputs, shape.outputs, rank)
        if rank > shape.rank or not fits:
            raise ValueError(f"the adapter does not fit {shape}")
        return [pack_plain(part.to(self._dtype), _zeros) for part in (lora_a, lora_b)]

    def fill(self, slot: int, prepared: list[Packed] | None) -> None:
        self._keep_alive[slot] = prepared
        self._table.numpy()[slot] = (
            (*(part.blocks.data_ptr() for part in prepared), prepared[0].outputs) if prepared else 0
        )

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
        norm_weight, eps = norm or (None, 0)
        code, shrunk = type_code(x, residual, norm_weight), x.new_empty(len(x), self._shape.rank)
        self._call(
            "lora_gemm",
            *(code, x, *x.shape, norm_weight, float(eps), None, None, shrunk, shrunk.shape[1]),
            *(Epilogue.PLAIN, 1.0, *NO_GATING, slots, self._table, False),
        )
        self._call(
            "lora_gemm",
            *(code, shrunk, *shrunk.shape, None, 0.0, None, None, residual, residual.shape[1]),
            *(Epilogue.ADD, float(scale), *NO_GATING, slots, self._table, True),
        )


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.zeros(shape, dtype=dtype)
