"""A quantized matrix on its way in, when it is still easy to cut and to join."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from outrider_kernels.quantized import QuantizedWeight, repack_quantized


class UnpackedMatrix(NamedTuple):
    """As `QuantizedWeight`, but with a byte for each code, and with groups of any inputs."""

    codes: Tensor  # [outputs, inputs]
    scales: Tensor  # [outputs, groups], float32
    groups: Tensor  # [inputs], on the host: each one's column in `scales`
    zeros: Tensor | None = None
    table: Tensor | None = None
    quantize_activations: bool = False


Readable = Tensor | UnpackedMatrix


def runs_of(size: int, count: int) -> Tensor:
    """The `groups` of `count` inputs, `size` at a time."""
    return torch.arange(count) // size


def cut(matrix: Readable, rows: slice | list[int], columns: slice = slice(None)) -> Readable:
    if isinstance(matrix, Tensor):
        return matrix[rows, columns]
    return matrix._replace(
        codes=matrix.codes[rows, columns],
        scales=matrix.scales[rows],
        groups=matrix.groups[columns],
        zeros=None if matrix.zeros is None else matrix.zeros[rows],
    )


def join(matrices: Sequence[Readable]) -> Tensor | QuantizedWeight | None:
    """One on top of the other, for `Ops.pack`. None if they cannot share a layout."""
    plain = [one for one in matrices if isinstance(one, Tensor)]
    coded = [one for one in matrices if isinstance(one, UnpackedMatrix)]
    if not coded:
        return _stacked(plain).contiguous()
    if plain or not all(_is_like(one, coded[0]) for one in coded):
        return None
    zeros = None
    if any(one.zeros is not None and one.zeros.any() for one in coded):
        zeros = _stacked([one.scales * 0 if one.zeros is None else one.zeros for one in coded])
    codes, scales = _stacked([one.codes for one in coded]), _stacked([one.scales for one in coded])
    arranged = repack_quantized(codes, scales, zeros, coded[0].table, coded[0].groups)
    return replace(arranged, quantize_activations=all(one.quantize_activations for one in coded))


def alone(matrix: Readable) -> Tensor | QuantizedWeight:
    joined = join([matrix])
    assert joined is not None
    return joined


def _is_like(one: UnpackedMatrix, other: UnpackedMatrix) -> bool:
    tables = [None if own.table is None else own.table.tolist() for own in (one, other)]
    return (
        (one.codes.dtype, one.scales.shape[1]) == (other.codes.dtype, other.scales.shape[1])
        and one.groups.equal(other.groups)
        and tables[0] == tables[1]
    )


def _stacked(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
