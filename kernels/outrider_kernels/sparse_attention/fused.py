"""Sparse attention in Triton. The kernels go by each token's row and position, and need no plan."""

import math

import torch
import triton
from torch import Tensor

from outrider_kernels.attention import AttentionSpec
from outrider_kernels.attention.flashdecoding import tiles
from outrider_kernels.dependent_launch import launch_options
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.paged_tokens import PagedTokens
from outrider_kernels.sparse_attention.gathered import attend_to_blocks, merge_splits
from outrider_kernels.sparse_attention.indexer import compress_keys, score_blocks, select_blocks
from outrider_kernels.sparse_attention.reference import IndexerSpec, IndexerWeights

MAX_SCORES = 32 << 20  # held at a time; more tokens take turns
MAX_SPLITS = 32
KEY_TILE_BYTES = 16 << 10
SELECT_TILE = 4096
_SCORE_PROGRAMS = 4096  # most exit at once in a prefill, where one serves a tile of tokens


class FusedSparseAttention:
    """Scores every block, selects the best by a search over the scores' bits, and gathers them."""

    def __init__(self, spec: AttentionSpec, indexer: IndexerSpec, fast_paths: FastPaths) -> None:
        self._spec, self._indexer = spec, indexer
        self._launch = launch_options(FastPath.DEPENDENT_LAUNCH in fast_paths)
        self._paging = {"PAGE_TOKENS": spec.page_tokens, "BLOCK_TOKENS": indexer.block_tokens}
        self._index_sizes = {
            "HEADS": indexer.heads,
            "HEAD_DIM": indexer.head_dim,
            "BLOCK_HEADS": triton.next_power_of_2(indexer.heads),
            "BLOCK_DIM": _block(indexer.head_dim),
        }
        self._programs = 4 * tiles.multiprocessors(spec.device)
        # A T4 has 64 KiB of shared memory, and multiplies in float32.
        is_old = tiles.capability(spec.device)[0] < 8
        self._stages, self._score_rows = (1, 16) if is_old else (3, 64)

    def index(
        self,
        projected: Tensor,
        weights: IndexerWeights,
        cos_sin: Tensor,
        block_cos_sin: Tensor,
        index_cache: Tensor,
        tokens: PagedTokens,
    ) -> Tensor:
        queries = projected.new_empty(len(projected), self._indexer.heads, self._indexer.head_dim)
        compress_keys[(len(projected),)](
            *(projected, *weights, cos_sin, block_cos_sin, queries, index_cache),
            *(*_located(tokens), index_cache.stride(0), cos_sin.shape[1]),
            ROTARY_DIM=self._indexer.rotary_dim,
            num_warps=2,
            **self._index_sizes | self._paging | self._launch,
        )
        return queries

    def attend(
        self,
        queries: Tensor,
        cache: Tensor,
        index_queries: Tensor,
        index_cache: Tensor,
        tokens: PagedTokens,
        max_kv_count: int,
    ) -> Tensor:
        spec, count = self._spec, len(queries)
        slots = self._select(index_queries, index_cache, tokens, max_kv_count)
        group, out = spec.query_heads // spec.kv_heads, queries.new_empty(queries.shape)
        splits = min(max(self._programs // (count * spec.kv_heads), 1), MAX_SPLITS)
        partials = log_sums = None
        if spec.invariant or splits == 1:
            splits = 1
        else:
            log_sums = out.new_empty(count, spec.query_heads, splits, dtype=torch.float32)
            partials = log_sums.new_empty(*log_sums.shape, spec.head_dim)
        sizes = {"HEAD_DIM": spec.head_dim, "BLOCK_DIM": _block(spec.head_dim), **self._launch}
        attend_to_blocks[(count * spec.kv_heads, splits)](
            *(queries, cache[0], cache[1], slots, tokens.positions, out, partials, log_sums),
            *(queries.stride(0), cache.stride(1), slots.stride(0)),
            SCALE_LOG2=spec.scale * math.log2(math.e),
            KV_HEADS=spec.kv_heads,
            GROUP=group,
            TOP_BLOCKS=self._indexer.top_blocks,
            BLOCK_M=_block(group),
            BLOCK_N=self._tile_keys(spec.head_dim),
            num_stages=self._stages,
            **sizes | self._paging,
        )
        if partials is not None:
            merge_splits[(count * spec.query_heads,)](
                partials, log_sums, out, splits, MAX_SPLITS, **sizes
            )
        return out

    def _select(
        self, queries: Tensor, index_cache: Tensor, tokens: PagedTokens, max_kv_count: int
    ) -> Tensor:
        """For each token, the first KV slot of each block that it attends to, in order."""
        indexer, tile_keys = self._indexer, self._tile_keys(self._indexer.head_dim)
        key_tiles = triton.cdiv(max_kv_count, indexer.block_tokens * tile_keys)
        turn = max(MAX_SCORES // (key_tiles * tile_keys * 16), 1) * 16  # keeps pointers aligned
        shape = (min(turn, len(queries)), key_tiles * tile_keys)
        scores = queries.new_empty(shape, dtype=torch.float32)
        slots = scores.new_empty(len(queries), indexer.top_blocks + 1, dtype=torch.int32)
        options = {"TOP_BLOCKS": indexer.top_blocks, **self._paging, **self._launch}
        for start in range(0, len(queries), turn):
            span, count = slice(start, start + turn), min(turn, len(queries) - start)
            some = tokens.part(span)
            score_blocks[(count, min(max(_SCORE_PROGRAMS // count, 1), key_tiles, 128))](
                *(queries[span], index_cache, scores, scores.stride(0), count),
                *(*_located(some), index_cache.stride(0)),
                TILE_TOKENS=max(self._score_rows // self._index_sizes["BLOCK_HEADS"], 1),
                BLOCK_N=tile_keys,
                num_stages=self._stages,
                **self._index_sizes | options,
            )
            select_blocks[(count,)](
                *(scores, scores.stride(0), slots[span], *_located(some)),
                BLOCK=SELECT_TILE,
                BLOCK_TOP=triton.next_power_of_2(indexer.top_blocks + 1),
                num_warps=8,
                **options,
            )
        return slots

    def _tile_keys(self, head_dim: int) -> int:
        key_bytes = _block(head_dim) * self._spec.dtype.itemsize
        return min(max(KEY_TILE_BYTES // key_bytes, 16), 64)


def _located(tokens: PagedTokens) -> tuple[Tensor | int, ...]:
    return tokens.page_table, tokens.page_table.stride(0), tokens.rows, tokens.positions


def _block(size: int) -> int:
    return int(max(triton.next_power_of_2(size), 16))
