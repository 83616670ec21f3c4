"""Attention in plain PyTorch: the definition, and what runs where we have no kernels."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from outrider_kernels.attention.base import Attention, Geometry, Sequences
from outrider_kernels.fast_paths import OF_ATTENTION, FastPaths


class PagedBackend:
    name: ClassVar[str] = "paged"
    supports_graphs: ClassVar[bool] = False

    def __init__(self, geometry: Geometry, fast_paths: FastPaths = frozenset()) -> None:
        self._geometry = geometry
        self.fast_paths = fast_paths - OF_ATTENTION

    def prefill(self, graph_tokens: int | None = None) -> Attention:
        return _PagedAttention(self._geometry)

    def decode(self, graph_rows: int | None = None, queries: int = 1) -> Attention:
        return _PagedAttention(self._geometry)


class _Sequence(NamedTuple):
    queries: slice
    pages: Tensor
    kv_count: int
    visible: Tensor | None  # [queries, kv_count]; None for a lone query, which sees all


class _PagedAttention:
    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        self._sequences: list[_Sequence] = []

    def plan(self, sequences: Sequences) -> None:
        self._sequences = []
        start = 0
        for row, query_count, kv_count in zip(
            sequences.rows.tolist(),
            sequences.query_counts.tolist(),
            sequences.kv_counts.tolist(),
            strict=True,
        ):
            pages = sequences.page_table[row, : -(-kv_count // self._geometry.page_tokens)]
            visible = None
            if query_count > 1:
                visible = pages.new_ones((query_count, kv_count), dtype=torch.bool)
                visible.tril_(kv_count - query_count)
            queries = slice(start, start + query_count)
            self._sequences.append(_Sequence(queries, pages, kv_count, visible))
            start += query_count

    def run(self, queries: Tensor, cache: Tensor, out: Tensor) -> None:
        scale = self._geometry.scale
        for span, pages, kv_count, visible in self._sequences:
            keys, values = (  # [1, kv_heads, kv_count, head_dim]
                half.index_select(0, pages).flatten(0, 1)[None, :kv_count].transpose(1, 2)
                for half in cache
            )
            if visible is None:
                # As queries of their KV head, a group's heads share one read of the keys.
                grouped = queries[span].unflatten(1, (keys.shape[1], -1))
                attended = scaled_dot_product_attention(grouped, keys, values, scale=scale)
                out[span] = attended.flatten(1, 2)
            else:
                by_head = queries[None, span].transpose(1, 2)
                attended = scaled_dot_product_attention(
                    by_head, keys, values, visible, scale=scale, enable_gqa=True
                )
                out[span] = attended[0].transpose(0, 1)
