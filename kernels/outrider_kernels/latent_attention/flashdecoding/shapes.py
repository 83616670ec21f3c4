"""The latent kernels' compile-time sizes, and their tiles on each card."""

from dataclasses import dataclass

import triton

from outrider_kernels.attention.base import AttentionSpec
from outrider_kernels.attention.flashdecoding import tiles
from outrider_kernels.attention.flashdecoding.tiles import AttentionTiling
from outrider_kernels.latent_attention.base import LatentAttentionSpec


@dataclass(frozen=True)
class LatentShape:
    """A layer's sizes, as one argument of a kernel. A block is a size padded for `tl.dot`."""

    HEADS: int
    NOPE_DIM: int
    ROPE_DIM: int
    RANK: int
    VALUE_DIM: int

    @property
    def QUERY_DIM(self) -> int:
        return self.NOPE_DIM + self.ROPE_DIM

    @property
    def SLOT_DIM(self) -> int:
        """Of a cached token, and of an absorbed query."""
        return self.RANK + self.ROPE_DIM

    @property
    def KV_DIM(self) -> int:
        """A head's rows of the up-projection."""
        return self.NOPE_DIM + self.VALUE_DIM

    @property
    def BLOCK_NOPE(self) -> int:
        return _block(self.NOPE_DIM)

    @property
    def BLOCK_ROPE(self) -> int:
        return _block(self.ROPE_DIM)

    @property
    def BLOCK_RANK(self) -> int:
        return _block(self.RANK)


def shape_of(spec: LatentAttentionSpec) -> LatentShape:
    return LatentShape(spec.heads, spec.nope_dim, spec.rope_dim, spec.kv_lora_rank, spec.value_dim)


def as_multi_query(spec: LatentAttentionSpec) -> AttentionSpec:
    """The absorbed form as its planners and merges see it, whose head is the latent's rank."""
    sizes = (spec.heads, 1, spec.kv_lora_rank, spec.page_tokens, spec.max_row_pages)
    return AttentionSpec(*sizes, spec.scale, spec.dtype, spec.device, spec.invariant)


def has_large_tiles(spec: AttentionSpec) -> bool:
    """Whether 227 KiB of shared memory hold 16-bit latents of the usual rank, or smaller ones."""
    return tiles.capability(spec.device)[0] in (9, 10) and tiles.head_shrink(spec) <= 4


def absorbed_tiling(spec: AttentionSpec, q_rows: int) -> AttentionTiling:
    """For up to `q_rows` that see the same keys. It may take fewer."""
    major = tiles.capability(spec.device)[0]
    if has_large_tiles(spec):
        return AttentionTiling(min(_block(q_rows), 32), 64, 8, 2)
    if major >= 8 and tiles.head_shrink(spec) <= 4:
        return AttentionTiling(min(_block(q_rows), 32), 32, 8, 2)
    is_tight = major < 8 and tiles.head_shrink(spec) >= 4  # a T4 has 64 KiB of shared memory
    return AttentionTiling(8 if is_tight else 16, 16, 8, 1)


def _block(size: int) -> int:
    return max(int(triton.next_power_of_2(size)), 16)
