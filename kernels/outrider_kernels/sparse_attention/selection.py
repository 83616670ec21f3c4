"""Launches the kernels that score every block and select the best, in bounded memory."""

import torch
import triton
from torch import Tensor

from outrider_kernels.attention import AttentionSpec
from outrider_kernels.attention.flashdecoding import tiles
from outrider_kernels.dependent_launch import launch_options
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.paged_tokens import PagedTokens
from outrider_kernels.sparse_attention.indexer import score_blocks
from outrider_kernels.sparse_attention.reference import IndexerSpec
from outrider_kernels.sparse_attention.top_k import select_blocks

MAX_SCORES = 32 << 20  # held at a time; more tokens take turns
SELECT_TILE = 4096
_KEY_TILE_BYTES = 16 << 10
_SCORE_PROGRAMS = 4096  # most exit at once in a prefill, where one serves a tile of tokens


class BlockSelector:
    """Of `spec` it reads only the pages, the type and the device."""

    def __init__(self, indexer: IndexerSpec, spec: AttentionSpec, fast_paths: FastPaths) -> None:
        self._indexer, self._page_blocks = indexer, spec.page_tokens // indexer.block_tokens
        self._tile_keys = tile_keys(indexer.head_dim, spec.dtype)
        self._options = {
            "TOP_BLOCKS": indexer.top_blocks,
            "PAGE_TOKENS": spec.page_tokens,
            "BLOCK_TOKENS": indexer.block_tokens,
            **launch_options(FastPath.DEPENDENT_LAUNCH in fast_paths),
        }
        self.sizes = {
            "HEADS": indexer.heads,
            "HEAD_DIM": indexer.head_dim,
            "BLOCK_HEADS": triton.next_power_of_2(indexer.heads),
            "BLOCK_DIM": padded(indexer.head_dim),
        }
        # A T4 has 64 KiB of shared memory, and multiplies in float32.
        is_old = tiles.capability(spec.device)[0] < 8
        has_many_heads = indexer.heads >= 32 and spec.dtype.itemsize == 2
        self.stages, score_rows = (1, 16) if is_old else (3, 128 if has_many_heads else 64)
        self._tile_tokens = max(score_rows // self.sizes["BLOCK_HEADS"], 1)

    def __call__(
        self,
        queries: Tensor,
        head_weights: Tensor | None,
        index_cache: Tensor,
        tokens: PagedTokens,
        max_kv_count: int,
    ) -> Tensor:
        """For each token, the first KV slot of each block that it attends to, in order.

        head_weights: [tokens, heads], of any sign; the tokens may be strided.
        index_cache: [pages, any rows, head_dim]. A page ends with its blocks' keys.
        """
        indexer = self._indexer
        key_tiles = triton.cdiv(max_kv_count, indexer.block_tokens * self._tile_keys)
        width = key_tiles * self._tile_keys
        turn = max(MAX_SCORES // (width * 16), 1) * 16  # keeps pointers aligned
        scores = queries.new_empty(min(turn, len(queries)), width, dtype=torch.int32)
        # With a score for every token, searching all of them for each bit would take too long.
        candidates = torch.empty_like(scores) if indexer.block_tokens == 1 else None
        slots = scores.new_empty(len(queries), indexer.top_blocks + 1)
        for start in range(0, len(queries), turn):
            span, count = slice(start, start + turn), min(turn, len(queries) - start)
            some = located(tokens.part(span))
            weights = (
                (None, 0) if head_weights is None else (head_weights[span], head_weights.stride(0))
            )
            score_blocks[(count, min(max(_SCORE_PROGRAMS // count, 1), key_tiles, 128))](
                *(queries[span], *weights, index_cache, scores, width, count),
                *(*some, index_cache.stride(0)),
                FIRST_KEY=index_cache.shape[1] - self._page_blocks,
                TILE_TOKENS=self._tile_tokens,
                BLOCK_N=self._tile_keys,
                num_stages=self.stages,
                **self.sizes | self._options,
            )
            select_blocks[(count,)](
                *(scores, candidates, width, slots[span], *some),
                BLOCK=SELECT_TILE,
                BLOCK_TOP=triton.next_power_of_2(indexer.top_blocks + 1),
                num_warps=8,
                maxnreg=128,  # so that an SM runs two programs
                **self._options,
            )
        return slots


def located(tokens: PagedTokens) -> tuple[Tensor | int, ...]:
    """As the kernels' arguments."""
    return tokens.page_table, tokens.page_table.stride(0), tokens.rows, tokens.positions


def tile_keys(head_dim: int, dtype: torch.dtype) -> int:
    return min(max(_KEY_TILE_BYTES // (padded(head_dim) * dtype.itemsize), 16), 64)


def padded(size: int) -> int:
    """For `tl.dot`."""
    return int(max(triton.next_power_of_2(size), 16))
