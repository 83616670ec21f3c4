"""Compressed attention in Triton. It needs no plan, so one path decodes, verifies and prefills."""

import math

import torch
import triton
from torch import Tensor

from outrider_kernels.attention import AttentionSpec
from outrider_kernels.attention.flashdecoding import tiles
from outrider_kernels.dependent_launch import launch_options
from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.latent_attention.flashdecoding.shapes import LatentShape, absorbed_tiling
from outrider_kernels.sparse_attention.compressed.kernels import (
    attend_to_window_and_entries,
    compress_groups,
    rotate_heads,
)
from outrider_kernels.sparse_attention.compressed.reference import (
    CompressedAttentionSpec,
    CompressorWeights,
    PagedCache,
)
from outrider_kernels.sparse_attention.fused import MAX_SPLITS
from outrider_kernels.sparse_attention.gathered import merge_splits
from outrider_kernels.sparse_attention.selection import BlockSelector, located, padded

_TILE_VALUES = 4096


class FusedCompressedAttention:
    """It attends as absorbed latent attention does, to latents without a separate RoPE key."""

    def __init__(self, spec: CompressedAttentionSpec, fast_paths: FastPaths) -> None:
        sizes = (spec.heads, 1, spec.head_dim, spec.page_tokens, 0)
        multi_query = AttentionSpec(*sizes, spec.head_dim**-0.5, spec.dtype, spec.device)
        self._spec, self._scale = spec, multi_query.scale
        self._shape = LatentShape(spec.heads, 0, 0, spec.head_dim, 0)
        self._tiling = absorbed_tiling(multi_query, spec.heads)
        self._programs = tiles.multiprocessors(spec.device)  # each has its SM to itself
        self._selector = spec.indexer and BlockSelector(spec.indexer, multi_query, fast_paths)
        self._top = spec.indexer.top_blocks if spec.indexer else 0
        self._most_splits = min(triton.cdiv(self._top, self._tiling.block_n), MAX_SPLITS)
        if spec.invariant or not spec.group_tokens:
            self._most_splits = 1
        elif not spec.indexer:
            self._most_splits = MAX_SPLITS

    def rotate(
        self, x: Tensor, cos_sin: Tensor, norm: Tensor | None = None, *, inverse: bool = False
    ) -> None:
        tokens, heads, dim = x.shape
        block = _tile_rows(heads, dim)
        rotate_heads[tokens, triton.cdiv(heads, block)](
            *(x, norm, cos_sin, x.stride(0), heads, -1 if inverse else 1, block),
            **self._rotation(dim, cos_sin),
        )

    def compress(
        self, pending: PagedCache, weights: CompressorWeights, cos_sin: Tensor, entries: PagedCache
    ) -> None:
        spec, dim, table = self._spec, len(weights.norm), entries.tokens.page_table
        halves = weights.position_bias.shape[1] // dim
        compress_groups[(len(cos_sin),)](
            *(pending.cache, *weights, cos_sin, entries.cache, table, table.stride(0)),
            *(*located(pending.tokens), spec.group_tokens, halves, spec.page_tokens),
            *(spec.page_entries, _tile_rows(halves * spec.group_tokens, dim)),
            **self._rotation(dim, cos_sin),
        )

    def select(
        self, queries: Tensor, head_weights: Tensor, keys: PagedCache, max_kv_count: int
    ) -> Tensor:
        assert self._selector is not None
        first_tokens = self._selector(queries, head_weights, *keys, max_kv_count)
        return first_tokens.floor_divide_(self._spec.group_tokens)

    def attend(
        self,
        queries: Tensor,
        sinks: Tensor,
        window: PagedCache,
        entries: PagedCache | None,
        selected: Tensor | None,
    ) -> Tensor:
        spec, shape, tiling = self._spec, self._shape, self._tiling
        rows = len(queries) * spec.heads
        programs = len(queries) * triton.cdiv(spec.heads, tiling.block_m)
        splits = max(min(self._programs // programs, self._most_splits), 1)
        out = torch.empty_like(queries)
        log_sums = queries.new_empty(rows * splits if splits > 1 else 1, dtype=torch.float32)
        partials = log_sums.new_empty(len(log_sums), spec.head_dim)
        listed: tuple[Tensor | int | None, ...] = (None, None, 0)
        if entries:
            lists = entries.tokens.page_table if selected is None else selected
            listed = (entries.cache, lists, lists.stride(0))
        attend_to_window_and_entries[programs, splits](
            *(queries, sinks, out, partials, log_sums, *listed, window.cache),
            *(*located(window.tokens), shape, self._scale * math.log2(math.e), spec.window),
            *(spec.group_tokens, self._top, spec.page_tokens, tiling.block_m, tiling.block_n),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        if splits > 1:
            merge_splits[(rows,)](
                *(partials, log_sums, out, splits, MAX_SPLITS, shape.RANK, shape.BLOCK_RANK),
                num_warps=8,
                **launch_options(pdl=False),
            )
        return out

    def _rotation(self, dim: int, cos_sin: Tensor) -> dict[str, float]:
        return {
            "DIM": dim,
            "BLOCK_DIM": padded(dim),
            "ANGLES": cos_sin.shape[1],
            "ROTARY_DIM": self._spec.rotary_dim,
            "EPS": self._spec.eps,
        }


def _tile_rows(rows: int, dim: int) -> int:
    return int(min(triton.next_power_of_2(rows), max(_TILE_VALUES // padded(dim), 1)))
