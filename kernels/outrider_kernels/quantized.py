"""Quantized weights: the few layouts into which every checkpoint format is repacked."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor
from torch.nn import functional

GROUP_STEP = 16  # every group's size is a multiple of it
NO_INPUT = -1
SCALE_BLOCK = 128  # the rows and the columns that share a scale in block-FP8 checkpoints

Fp4Format = Literal["mxfp4", "nvfp4"]
FP4_BLOCKS: dict[Fp4Format, int] = {"mxfp4": 32, "nvfp4": 16}  # the inputs that share a scale
E2M1_VALUES = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
E8M0_BIAS = 127


@dataclass(frozen=True)
class EncodedWeight(ABC):
    """A matrix held as codes and scales. For experts, every tensor has an extra leading dimension.

    Its fields that are not tensors describe its layout.
    """

    codes: Tensor

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def __len__(self) -> int:
        return len(self.codes)

    def __iter__(self) -> Iterator[Self]:
        return (self[expert] for expert in range(len(self)))

    def __getitem__(self, expert: int) -> Self:
        return self.with_tensors({name: tensor[expert] for name, tensor in self.tensors.items()})

    def with_tensors(self, tensors: dict[str, Tensor]) -> Self:
        return replace(self, **tensors)

    @abstractmethod
    def dequantized(self) -> Tensor:
        """[outputs, inputs], in float32."""


@dataclass(frozen=True)
class QuantizedWeight(EncodedWeight):
    """A group-quantized matrix: weight = scale * (the code's value - zero point).

    An int8 or float8_e4m3fn code is its own value. A uint8 holds two 4-bit codes, low nibble first,
    whose values come from `table`, or else run from -8 to 7.
    """

    codes: Tensor  # [outputs, width], or half as wide for 4 bits
    scales: Tensor  # [outputs, groups], float32; a group is a run of columns, all equally long
    zeros: Tensor | None  # zero points, of the same shape; integers within the codes' range
    table: Tensor | None  # [16], float32
    order: Tensor | None  # [width], int32: each column's input. None: in order, then padding
    inputs: int
    quantize_activations: bool = False  # W8A8: a GEMM may quantize its inputs to the codes' dtype
    scale_rows: int = 1  # each run of so many rows has the same scales: a kernel need read only one

    @property
    def is_int4(self) -> bool:
        """Integer codes dequantize faster than those with a lookup table."""
        return self.bits == 4 and self.table is None

    @property
    def bits(self) -> int:
        return 4 if self.codes.dtype == torch.uint8 else 8

    @property
    def outputs(self) -> int:
        return self.codes.shape[-2]

    @property
    def width(self) -> int:
        return self.codes.shape[-1] * 8 // self.bits

    @property
    def group(self) -> int:
        return self.width // self.scales.shape[-1]

    def with_scale_rows(self) -> "QuantizedWeight":
        """Sets `scale_rows`, if it has FP8 block scales. A loader may have cut or moved blocks."""
        is_blocks = self.codes.dtype == torch.float8_e4m3fn and self.group < self.width
        for rows in (SCALE_BLOCK, SCALE_BLOCK // 4) if is_blocks else ():
            if self.outputs % rows == 0 and not self.scales.is_meta:
                blocks = self.scales.unflatten(-2, (-1, rows))
                if (blocks == blocks[..., :1, :]).all():
                    return replace(self, scale_rows=rows)
        return self

    def dequantized(self) -> Tensor:
        """[outputs, inputs], in float32."""
        codes = split_nibbles(self.codes) if self.bits == 4 else self.codes
        if self.table is not None:
            values = self.table[codes.int()]
        else:
            values = codes.float() - (8 if self.bits == 4 else 0)
        values = values.unflatten(1, (-1, self.group))
        if self.zeros is not None:
            values = values - self.zeros[..., None]
        columns: Tensor = (values * self.scales[..., None]).flatten(1)
        if self.order is None:
            return columns[:, : self.inputs]
        return columns[:, self.order.argsort()[-self.inputs :]]


@dataclass(frozen=True)
class Fp4Weight(EncodedWeight):
    """An MXFP4 or NVFP4 matrix in plain order: weight = E2M1 code * block scale * global scale.

    Its inputs are whole blocks. No scale is NaN or negative.
    """

    codes: Tensor  # [outputs, inputs / 2], uint8: two E2M1 codes, low nibble first
    scales: Tensor  # [outputs, inputs / block], uint8: the bits of E8M0 (MXFP4) or E4M3 (NVFP4)
    global_scales: Tensor | None = None  # [outputs], float32. NVFP4 has them, and MXFP4 does not

    @property
    def format(self) -> Fp4Format:
        return "mxfp4" if self.global_scales is None else "nvfp4"

    @property
    def block(self) -> int:
        return FP4_BLOCKS[self.format]

    @property
    def outputs(self) -> int:
        return self.codes.shape[-2]

    @property
    def inputs(self) -> int:
        return 2 * self.codes.shape[-1]

    def float_scales(self) -> Tensor:
        """Each block's whole scale, in float32."""
        if self.global_scales is None:
            return self.scales.view(torch.float8_e8m0fnu).float()
        return self.scales.view(torch.float8_e4m3fn).float() * self.global_scales[..., None]

    def dequantized(self) -> Tensor:
        """[outputs, inputs], in float32. It also takes a stack of experts."""
        values = e2m1_table(self.codes.device)[split_nibbles(self.codes).int()]
        blocks: Tensor = values.unflatten(-1, (-1, self.block))
        return (blocks * self.float_scales()[..., None]).flatten(-2)


def e2m1_table(device: torch.device) -> Tensor:
    """The value of each of the 16 codes."""
    return torch.tensor(E2M1_VALUES, dtype=torch.float32, device=device)


def round_to_fp4(weight: Tensor, fp4_format: Fp4Format) -> Fp4Weight:
    """Round [outputs, inputs], or a stack of such, to nearest. The inputs are whole blocks."""
    blocks = weight.float().unflatten(-1, (-1, FP4_BLOCKS[fp4_format]))
    largest = blocks.abs().amax(-1)
    if fp4_format == "mxfp4":
        # The scale puts a block's largest weight in [3.5, 7): adding 1/4 to its mantissa carries
        # into the exponent from 1.75 up.
        exponents = (largest.view(torch.int32) + (1 << 21) >> 23) - 2
        scaled = Fp4Weight(weight, exponents.clamp_(min=1).to(torch.uint8))
    else:
        global_scales = largest.amax(-1).clamp_(min=1e-30) / (6 * 448)
        scales = (largest / (6 * global_scales[..., None])).clamp_(2.0**-9, 448)
        scaled = Fp4Weight(weight, scales.to(torch.float8_e4m3fn).view(torch.uint8), global_scales)
    values = (blocks / scaled.float_scales()[..., None]).flatten(-2)
    sizes = values.abs()
    # The steps are 1/2 up to 2, 1 up to 4, and then 2. Ties go to the even code.
    codes = torch.minimum(2 * sizes, sizes + 2).minimum(sizes / 2 + 4).round_().clamp_(max=7)
    return replace(scaled, codes=join_nibbles(codes.add_(values < 0, alpha=8).to(torch.uint8)))


def split_nibbles(packed: Tensor) -> Tensor:
    """Unpack each byte into two, low nibble first."""
    pairs = packed.to(torch.int16)
    return ((pairs | pairs << 4) & 0x0F0F).view(torch.uint8)


def join_nibbles(codes: Tensor) -> Tensor:
    pairs = codes.contiguous().view(torch.int16)
    return (pairs | pairs >> 4).to(torch.uint8)


def repack_quantized(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, table: Tensor | None, groups: Tensor
) -> QuantizedWeight:
    """Build a `QuantizedWeight` from one byte per code and each input's group (GPTQ's g_idx).

    Act-order scatters a group's inputs, and tensor parallelism cuts groups. So the columns are
    sorted by group, and each group is split into equal runs, of which the last may be padded.
    """
    inputs, device = codes.shape[1], codes.device
    sorted_groups, by_group = groups.cpu().sort(stable=True)
    group_ids, counts = sorted_groups.unique_consecutive(return_counts=True)
    is_sorted = bool(groups.cpu().equal(sorted_groups))
    scale_weight = (4 if zeros is None else 8) * (2 if codes.dtype == torch.uint8 else 1)
    size, keeps_order = _run_size(counts.tolist(), scale_weight, is_sorted)

    run_counts = -(-counts // size)
    width, order = int(run_counts.sum()) * size, None
    as_bytes = codes.view(torch.uint8)
    if not keeps_order:
        padding = run_counts * size - counts
        shifts = (padding.cumsum(0) - padding).repeat_interleave(counts)
        order = torch.full((width,), NO_INPUT, dtype=torch.int32)
        order[torch.arange(inputs) + shifts] = by_group.int()
        order = order.to(device)
        as_bytes = as_bytes.index_select(1, order.clamp(min=0))
    elif width > inputs:
        as_bytes = functional.pad(as_bytes, (0, width - inputs))
    run_groups = group_ids.repeat_interleave(run_counts).to(device)
    return QuantizedWeight(
        join_nibbles(as_bytes)
        if codes.dtype == torch.uint8
        else as_bytes.contiguous().view(codes.dtype),
        scales.index_select(1, run_groups),
        None if zeros is None else zeros.index_select(1, run_groups),
        table,
        order,
        inputs,
    )


def _run_size(counts: list[int], scale_weight: int, is_sorted: bool) -> tuple[int, bool]:
    """The best run size, and whether it keeps the inputs in order, which outweighs memory."""

    def cost(size: int) -> tuple[bool, int]:
        moves = not is_sorted or any(count % size for count in counts[:-1])
        return moves, sum(-(-count // size) for count in counts) * (size + scale_weight)

    best = min(range(GROUP_STEP, max(counts) + GROUP_STEP, GROUP_STEP), key=cost)
    return best, not cost(best)[0]
