"""Decode for the few rows that are latency-bound, with RoPE and the cache write fused in."""

import torch
import triton
from torch import Tensor

from outrider_kernels.attention.base import AttentionSpec, FusedRopeAttention, SequenceBatch
from outrider_kernels.attention.flashdecoding.decode_tilings import (
    fused_rope_tiling,
    merge_constants,
    merge_launch,
)
from outrider_kernels.attention.flashdecoding.fused_rope_kernels import (
    merge_by_position,
    rope_and_attend,
)
from outrider_kernels.attention.flashdecoding.tiles import constants
from outrider_kernels.dependent_launch import launch_options
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.norm_rope.reference import QKNorm

MAX_FUSED_ROPE_ROWS = 2  # with more, the larger kernel costs more than the launch that it saves


class FusedRopeDecode(FusedRopeAttention):
    """For `graph_rows` sequences of one query. The device finds their KV splits."""

    def __init__(self, spec: AttentionSpec, fast_paths: FastPaths, graph_rows: int) -> None:
        self._spec = spec
        self._options = launch_options(FastPath.DEPENDENT_LAUNCH in fast_paths)
        tiling, max_splits, self._unsplit_tiles, merges_apart = fused_rope_tiling(spec)
        max_keys = spec.window or spec.max_row_pages * spec.page_tokens
        splits = min(max_splits, triton.cdiv(max_keys, tiling.block_n))
        self._grid = (spec.kv_heads, graph_rows, splits)
        self._constants = constants(spec, tiling) | merge_constants(spec, tiling) | self._options
        del self._constants["INVARIANT"]
        self._merge = self._arrivals = None
        if splits > 1 and merges_apart:
            self._merge = merge_launch(spec, graph_rows, splits)
        elif splits > 1:
            self._arrivals = torch.zeros(self._grid[:2], dtype=torch.int32, device=spec.device)

    def plan(self, sequences: SequenceBatch) -> None:
        self._sequences = sequences

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        self.rope_and_run(queries, None, None, cache, out, None, sinks)

    def rope_and_run(
        self,
        qkv: Tensor,
        cos_sin: Tensor | None,
        norm: QKNorm | None,
        cache: Tensor,
        out: Tensor,
        gates: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        assert gates is None or gates.stride(0) == qkv.stride(0) or len(qkv) == 1
        spec, sequences, (_, rows, splits) = self._spec, self._sequences, self._grid
        lse = qkv.new_empty(rows * splits, spec.query_heads, dtype=torch.float32)
        results = (out, lse.new_empty(*lse.shape, spec.head_dim), lse)
        table = sequences.page_table
        positions = (sequences.rows, sequences.computed_tokens, self._unsplit_tiles)
        query_norm, key_norm, eps, norms_values = norm or (None, None, 0.0, False)
        rope_and_attend[self._grid](
            *(qkv, qkv.stride(0), cache[0], cache[1], table, table.stride(0), *positions),
            *(*results, self._arrivals, cos_sin, query_norm, key_norm, eps, gates, sinks),
            NORMS_VALUES=norms_values,
            NEW_HEADS=(qkv.shape[1] - spec.query_heads) // spec.kv_heads,
            **self._constants,
        )
        if self._merge:
            grid, merging = self._merge
            splitting = (self._constants[name] for name in ("WINDOW", "CHUNKED", "BLOCK_N"))
            merge_by_position[grid](
                *results, *positions, splits, *splitting, **merging, **self._options
            )
