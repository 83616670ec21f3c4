"""Quantizes a plain matrix as it loads: each weight goes to the nearest value there is."""

import torch
from torch import Tensor
from torch.nn import functional

from outrider_kernels.quantized import FP4_BLOCKS, Fp4Format, Fp4Weight, round_to_fp4
from outrider_shard.quantization.formats import in_flat_blocks
from outrider_shard.quantization.unpacked import (
    LoadedMatrix,
    UnpackedMatrix,
    group_indices,
    slice_matrix,
)

# Quantiles of a normal distribution, from the QLoRA paper (Dettmers et al., 2023).
_NF4 = (
    *(-1.0, -0.696192801, -0.525073051, -0.394917488, -0.284441382, -0.18477343, -0.0910500363),
    *(0.0, 0.0795802996, 0.160930201, 0.246112302, 0.337915242, 0.440709829, 0.562617004),
    *(0.722956836, 1.0),
)
_FP4_SIZES = (0, 0.0625, 2, 3, 4, 6, 8, 12)
_TABLES = {
    "bitsandbytes-nf4": _NF4,
    "bitsandbytes-fp4": sorted(sign * size / 12 for size in _FP4_SIZES for sign in (-1, 1)),
}
_BLOCK = 64
_GROUP = 128
_CHUNK_WEIGHTS = 1 << 18  # which stay in a CPU's cache. Its rows hold whole blocks


def round_to_nearest(weight: Tensor, flag: str) -> LoadedMatrix:
    """`flag` is a value of --quantize. A stored format's name is only for random weights."""
    if flag in FP4_BLOCKS:
        return slice_matrix(_round_to_fp4(weight, flag), slice(None), slice(weight.shape[-1]))
    return _round_to_codes(weight, flag)


def _round_to_fp4(weight: Tensor, fp4_format: Fp4Format) -> Fp4Weight:
    """Its inputs are padded to whole blocks."""
    tall = functional.pad(weight.flatten(0, -2), (0, -weight.shape[-1] % FP4_BLOCKS[fp4_format]))
    chunks = [round_to_fp4(chunk, fp4_format) for chunk in _chunks(tall)]
    joined = {name: torch.cat([one.tensors[name] for one in chunks]) for name in chunks[0].tensors}
    return Fp4Weight(**{name: one.unflatten(0, weight.shape[:-1]) for name, one in joined.items()})


def _chunks(weight: Tensor) -> tuple[Tensor, ...]:
    rows = -(-_CHUNK_WEIGHTS // weight.shape[1] // _BLOCK) * _BLOCK
    return torch.split(weight, len(weight) if weight.is_cuda else rows)


def _round_to_codes(weight: Tensor, flag: str) -> UnpackedMatrix:
    if weight.ndim == 3:  # a batch of experts
        tall, shape = _round_to_codes(weight.flatten(0, 1), flag), weight.shape[:2]
        return tall._replace(
            codes=tall.codes.unflatten(0, shape), scales=tall.scales.unflatten(0, shape)
        )
    chunks = [_round_chunk(chunk, flag) for chunk in _chunks(weight)]
    codes, scales = (
        torch.cat([one.codes for one in chunks]),
        torch.cat([one.scales for one in chunks]),
    )
    return chunks[0]._replace(codes=codes, scales=scales)


def round_to_fp8_blocks(weight: Tensor, block: tuple[int, int]) -> UnpackedMatrix:
    """With a scale for each `block` of rows and columns."""
    (outputs, inputs), (rows, columns) = weight.shape[-2:], block
    padded = functional.pad(weight.float(), (0, -inputs % columns, 0, -outputs % rows))
    blocks = padded.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))
    scales = blocks.abs().amax((-3, -1), keepdim=True).clamp(min=1e-30) / 448
    codes = blocks.div_(scales).to(torch.float8_e4m3fn).view(padded.shape)
    by_row = scales[..., 0].repeat_interleave(rows, -2).flatten(-3, -2)[..., :outputs, :]
    return UnpackedMatrix(codes[..., :outputs, :inputs], by_row, group_indices(columns, inputs))


def _round_chunk(weight: Tensor, flag: str) -> UnpackedMatrix:
    if flag in _TABLES:
        return _by_table(weight, torch.tensor(_TABLES[flag], device=weight.device))
    outputs, inputs = weight.shape
    if flag == "fp8":
        values, scales = _scaled(weight, inputs, 448)
        return UnpackedMatrix(values.to(torch.float8_e4m3fn), scales, group_indices(inputs, inputs))
    if flag in ("eetq", "bitsandbytes"):
        values, scales = _scaled(weight, inputs, 127)
        return UnpackedMatrix(values.round_().to(torch.int8), scales, group_indices(inputs, inputs))
    values, scales = _scaled(weight, _GROUP, 7)
    codes = values.round_().add_(8).to(torch.uint8).view(outputs, -1)
    return UnpackedMatrix(codes, scales, group_indices(_GROUP, inputs))


def _by_table(weight: Tensor, table: Tensor) -> UnpackedMatrix:
    values, scales = _scaled(weight.reshape(1, -1), _BLOCK, 1)
    # In floats, this is five times as quick as `bucketize`.
    codes, is_above = torch.zeros_like(values), torch.empty_like(values)
    for border in ((table[1:] + table[:-1]) / 2).tolist():
        codes += torch.gt(values, border, out=is_above)
    return in_flat_blocks(codes.to(torch.uint8).view(weight.shape), scales[0], _BLOCK, table)


def _scaled(weight: Tensor, group: int, largest: float) -> tuple[Tensor, Tensor]:
    """Values whose greatest size in each group is `largest`, and the scales that undo that."""
    inputs = weight.shape[1]
    values = functional.pad(weight.float(), (0, -inputs % group)).unflatten(1, (-1, group))
    scales = torch.maximum(values.amax(2), -values.amin(2)) / largest
    values /= scales.clamp(min=1e-30)[..., None]
    return values.flatten(1)[:, :inputs].contiguous(), scales
