"""Decode for the few rows that are latency-bound, with RoPE and the cache write fused in."""

import torch
from torch import Tensor

from outrider_kernels.attention.base import AttentionSpec, FusedRopeAttention, SequenceBatch
from outrider_kernels.attention.flashdecoding.decode_tilings import (
    fused_rope_tiling,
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
        tiling, splits = fused_rope_tiling(spec)
        self._grid = (spec.kv_heads, graph_rows, splits)
        self._constants = constants(spec, tiling) | self._options
        del self._constants["INVARIANT"]
        self._merge = merge_launch(spec, graph_rows, splits) if splits > 1 else None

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
        positions = (sequences.rows, sequences.computed_tokens)
        query_norm, key_norm, eps, norms_values = norm or (None, None, 0.0, False)
        rope_and_attend[self._grid](
            *(qkv, qkv.stride(0), cache[0], cache[1], table, table.stride(0), *positions),
            *(*results, cos_sin, query_norm, key_norm, eps, gates, sinks),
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
