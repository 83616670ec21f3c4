"""Weight prepacking and the KV cache's layout, as the C++ kernels read them."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from outrider_kernels.cpu.library import type_code
from outrider_kernels.quantized import Fp4Weight, QuantizedWeight, e2m1_table

# As in kernels/csrc/microkernel.h.
PANEL = 16
_BLOCK = 2 * PANEL

_LATENT = 3  # as `Cache::Stored`
_FP8_TYPES = {torch.float8_e4m3fn: 1, torch.float8_e5m2: 2}

# The last fields of the kernels' `Gemm`, if its epilogue is not gated: activation and input scales.
NO_GATING = (0, 0.0, 0.0, None)

Zeros = Callable[[tuple[int, ...], torch.dtype], Tensor]


class Epilogue(IntEnum):
    """What a GEMM does with its result: store, gate, add, store in float32, or activate."""

    PLAIN, GATED, ADD, FLOAT32, ACTIVATED = range(5)


class _Kind(IntEnum):
    INT4, TABLE4, INT8, FP8, MXFP4, NVFP4 = range(6)


class Packed(NamedTuple):
    """A prepacked weight: zero-padded blocks of 32 outputs, or of 16 gates and their 16 ups."""

    blocks: (
        Tensor  # [blocks, steps, 32, the inputs of a step]; if quantized, the kernels' `QWeight`
    )
    outputs: int  # after gating
    inputs: int
    gated: bool
    keep_alive: tuple[Tensor | None, ...] = ()  # what the `QWeight` points to

    @property
    def kernel(self) -> str:
        return "quantized_gemm" if self.keep_alive else "gemm"

    @property
    def plain_blocks(self) -> Tensor | None:
        return None if self.keep_alive else self.blocks


def padded(count: int, size: int) -> int:
    return count + -count % size


def describe_cache(cache: Tensor, heads: Tensor) -> tuple[Tensor | int, ...]:
    """The fields of the kernels' `Cache`, for a kernel that also reads or writes `heads`."""
    if cache.shape[1:] == (PANEL, heads.shape[-1]):  # latent attention's, with one KV head
        return type_code(heads, cache), _LATENT, cache, len(cache), 1, cache.shape[2]
    (_, pages, kv_heads, width, page_tokens), head_dim = cache.shape, heads.shape[-1]
    stored = _FP8_TYPES.get(cache.dtype, 0)
    if (width, page_tokens) != (padded(head_dim, PANEL), PANEL):
        raise ValueError(f"the CPU kernels cannot use a cache of shape {list(cache.shape)}")
    return type_code(heads, None if stored else cache), stored, cache, pages, kv_heads, head_dim


def pack_plain(weight: Tensor, zeros: Zeros, *, gated: bool = False) -> Packed:
    outputs, inputs = len(weight) // (1 + gated), weight.shape[1]
    depth, width = 2 if weight.dtype == torch.bfloat16 else 1, padded(inputs, _BLOCK)
    blocks = zeros((_block_count(outputs, gated), width // depth, _BLOCK, depth), weight.dtype)
    word = torch.int32 if depth == 2 else weight.dtype  # whole steps copy faster
    rows = functional.pad(weight, (0, width - inputs)) if width > inputs else weight.contiguous()
    _fill(blocks.view(word).transpose(1, 3), rows.view(word), gated)
    return Packed(blocks, outputs, inputs, gated)


def pack_quantized(weight: QuantizedWeight, zeros: Zeros, *, gated: bool = False) -> Packed:
    """kernels/csrc/quantized_gemm.h has the layout."""
    head = [weight.scales]
    if weight.zeros is not None:
        head.append(-weight.zeros * weight.scales)
    table = None
    if weight.bits == 4:
        kind = _Kind.INT4 if weight.table is None else _Kind.TABLE4
        codes = _even_nibbles_first(weight.codes.view(torch.int32) ^ -0x77777778)  # flips each 8
        table = (torch.arange(-8.0, 8.0) if weight.table is None else weight.table).roll(8)
    else:
        kind = _Kind.INT8 if weight.codes.dtype == torch.int8 else _Kind.FP8
        codes = weight.codes.view(torch.uint8)
    data = _pack_groups(torch.stack(head, 2), codes, zeros, gated)
    fields = [kind, data.data_ptr(), weight.width, weight.group, len(head) - 1]
    return _described(weight, gated, fields, data, (table, weight.order, None))


def pack_fp4(weight: Fp4Weight, zeros: Zeros, *, gated: bool = False) -> Packed:
    """The layout of `pack_quantized`, with scales of 8 bits."""
    words = weight.codes.clone(memory_format=torch.contiguous_format).view(torch.int32)
    data = _pack_groups(weight.scales[..., None], _even_nibbles_first(words), zeros, gated)
    global_scales = None
    if weight.global_scales is not None:
        global_scales = torch.zeros(len(data), 1, _BLOCK, 1, dtype=torch.float32)
        _fill(global_scales, weight.global_scales[:, None], gated)
    fields = [_Kind[weight.format.upper()], data.data_ptr(), weight.inputs, weight.block, 0]
    return _described(weight, gated, fields, data, (e2m1_table(data.device), None, global_scales))


def _pack_groups(heads: Tensor, codes: Tensor, zeros: Zeros, gated: bool) -> Tensor:
    """`heads` is [outputs, groups, a group's scale and any offset]."""
    outputs, groups, _ = heads.shape
    sizes = [rows[0].nbytes // groups * _BLOCK for rows in (heads, codes)]
    data = zeros((_block_count(outputs // (1 + gated), gated), groups, sum(sizes)), torch.uint8)
    for part, rows in zip(data.split(sizes, 2), (heads, codes), strict=True):
        _fill(part.view(rows.dtype).unflatten(2, (-1, _BLOCK)).transpose(2, 3), rows, gated)
    return data


def _described(
    weight: QuantizedWeight | Fp4Weight,
    gated: bool,
    fields: list[int],
    data: Tensor,
    extras: tuple[Tensor | None, ...],
) -> Packed:
    """The kernels' `QWeight` is `fields`, and then the addresses of `extras`."""
    addresses = [0 if one is None else one.data_ptr() for one in extras]
    outputs, struct = weight.outputs // (1 + gated), torch.tensor([*fields, *addresses])
    return Packed(struct, outputs, weight.inputs, gated, (data, *extras))


def _block_count(outputs: int, gated: bool) -> int:
    return -(-outputs // (PANEL if gated else _BLOCK))


def _fill(target: Tensor, rows: Tensor, gated: bool) -> None:
    """`target` is [blocks, groups, 32, a group's steps]."""
    for half, target_half in zip(
        rows.flatten(1).chunk(1 + gated), target.chunk(1 + gated, 2), strict=True
    ):
        blocks, groups, columns, steps = target_half.shape
        if missing := blocks * columns - len(half):
            half = functional.pad(half, (0, 0, 0, missing))
        target_half.copy_(half.view(blocks, columns, groups, steps).transpose(1, 2))


def _even_nibbles_first(words: Tensor) -> Tensor:
    """In place, by two swaps."""
    for shift, mask in ((4, 0x00F000F0), (8, 0x0000FF00)):
        moved = (words >> shift).bitwise_xor_(words).bitwise_and_(mask)
        words.bitwise_xor_(moved).bitwise_xor_(moved.bitwise_left_shift_(shift))
    return words
