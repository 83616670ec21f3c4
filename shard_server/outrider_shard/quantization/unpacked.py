"""A quantized matrix on its way in, when it is still easy to cut and to join."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from outrider_kernels.gemm.reference import Weight
from outrider_kernels.quantized import (
    Fp4Weight,
    QuantizedWeight,
    e2m1_table,
    repack_quantized,
    split_nibbles,
)


class UnpackedMatrix(NamedTuple):
    """As `QuantizedWeight`, but with a byte for each code, and with groups of any inputs.

    For a batch of experts, `codes`, `scales` and `zeros` have an extra leading dimension.
    """

    codes: Tensor  # [outputs, inputs]
    scales: Tensor  # [outputs, groups], float32
    groups: Tensor  # [inputs], on the host: each one's column in `scales`
    zeros: Tensor | None = None
    table: Tensor | None = None
    quantize_activations: bool = False


LoadedMatrix = Tensor | UnpackedMatrix | Fp4Weight  # 4-bit floats are cut and joined as they are


def group_indices(size: int, count: int) -> Tensor:
    """The `groups` of `count` inputs, `size` at a time."""
    return torch.arange(count) // size


def slice_matrix(
    matrix: LoadedMatrix, rows: slice | list[int], columns: slice = slice(None)
) -> LoadedMatrix:
    if isinstance(matrix, Tensor):
        return matrix[..., rows, columns]
    if isinstance(matrix, Fp4Weight):
        return _sliced_fp4(matrix, rows, columns)
    return matrix._replace(
        codes=matrix.codes[..., rows, columns],
        scales=matrix.scales[..., rows, :],
        groups=matrix.groups[columns],
        zeros=None if matrix.zeros is None else matrix.zeros[..., rows, :],
    )


def fuse_matrices(matrices: Sequence[LoadedMatrix]) -> Weight | None:
    """One on top of the other, for `Ops.pack`. None if they cannot share a layout."""
    plain = [one for one in matrices if isinstance(one, Tensor)]
    quantized = [one for one in matrices if isinstance(one, UnpackedMatrix)]
    if not all(can_fuse(one, matrices[0]) for one in matrices):
        return None
    if plain:
        return _stacked(plain).contiguous()
    if not quantized:
        return _fused_fp4([one for one in matrices if isinstance(one, Fp4Weight)])
    zeros = None
    if any(one.zeros is not None and one.zeros.any() for one in quantized):
        zeros = _stacked([one.scales * 0 if one.zeros is None else one.zeros for one in quantized])
    codes = _stacked([one.codes for one in quantized])
    scales = _stacked([one.scales for one in quantized])
    arranged = _repacked(
        UnpackedMatrix(codes, scales, quantized[0].groups, zeros, quantized[0].table)
    )
    return replace(
        arranged, quantize_activations=all(one.quantize_activations for one in quantized)
    )


def to_kernel_layout(*matrices: LoadedMatrix) -> Weight:
    """As `fuse_matrices`, for those that are known to share a layout."""
    joined = fuse_matrices(matrices)
    assert joined is not None
    return joined


def _repacked(matrix: UnpackedMatrix) -> QuantizedWeight:
    """A batch of experts is repacked as one tall matrix."""
    codes, scales = matrix.codes.flatten(0, -2), matrix.scales.flatten(0, -2)
    zeros = None if matrix.zeros is None else matrix.zeros.flatten(0, -2)
    tall = repack_quantized(codes, scales, zeros, matrix.table, matrix.groups)
    if matrix.codes.ndim == 2:
        return tall
    count = len(matrix.codes)
    return tall.with_tensors(
        {
            name: one.repeat(count, 1) if one.ndim == 1 else one.unflatten(0, (count, -1))
            for name, one in tall.tensors.items()
        }
    )


def can_fuse(one: LoadedMatrix, other: LoadedMatrix) -> bool:
    """Whether the two can share a layout."""
    if isinstance(one, Tensor) or isinstance(other, Tensor):
        return isinstance(one, Tensor) and isinstance(other, Tensor)
    if isinstance(one, Fp4Weight):
        return isinstance(other, Fp4Weight) and one.format == other.format
    if isinstance(other, Fp4Weight):
        return False
    tables = [None if variant.table is None else variant.table.tolist() for variant in (one, other)]
    return (
        (one.codes.dtype, one.scales.shape[-1]) == (other.codes.dtype, other.scales.shape[-1])
        and one.groups.equal(other.groups)
        and tables[0] == tables[1]
    )


def _sliced_fp4(matrix: Fp4Weight, rows: slice | list[int], columns: slice) -> LoadedMatrix:
    """A cut within a block, as between heads of an odd size, takes the general layout."""
    (start, stop, _), block = columns.indices(matrix.inputs), matrix.block
    if start % block or stop % block or start == stop:
        codes, groups = (
            split_nibbles(matrix.codes.contiguous()),
            group_indices(block, matrix.inputs),
        )
        table = e2m1_table(codes.device)
        unpacked = UnpackedMatrix(codes, matrix.float_scales(), groups, table=table)
        return slice_matrix(unpacked, rows, columns)
    return Fp4Weight(
        matrix.codes[..., rows, start // 2 : stop // 2],
        matrix.scales[..., rows, start // block : stop // block],
        None if matrix.global_scales is None else matrix.global_scales[..., rows],
    )


def _fused_fp4(matrices: list[Fp4Weight]) -> Fp4Weight:
    """Always a copy, so that it holds neither a file's pages nor another rank's part."""
    first = matrices[0]
    rows = first.codes.ndim - 2
    parts = {name: [one.tensors[name] for one in matrices] for name in first.tensors}
    return first.with_tensors({name: torch.cat(each, rows) for name, each in parts.items()})


def _stacked(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, -2)
