"""Paged attention in plain PyTorch: the reference, and the fallback."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from outrider_kernels.attention.base import (
    AttentionImpl,
    AttentionSpec,
    BiasedAttention,
    SequenceBatch,
)
from outrider_kernels.attention.relative_bias import relative_bias
from outrider_kernels.fast_paths import ATTENTION_FAST_PATHS, FastPaths


class PagedBackend:
    """Gathers each sequence's pages, and calls `scaled_dot_product_attention`."""

    name: ClassVar[str] = "paged"
    supports_graphs: ClassVar[bool] = False

    def __init__(self, spec: AttentionSpec, fast_paths: FastPaths = frozenset()) -> None:
        self._spec = spec
        self.fast_paths = fast_paths - ATTENTION_FAST_PATHS

    def prefill(self, graph_tokens: int | None = None) -> AttentionImpl:
        return ReferenceAttention(self._spec)

    def decode(self, graph_rows: int | None = None, queries: int = 1) -> AttentionImpl:
        return ReferenceAttention(self._spec)


class _Sequence(NamedTuple):
    queries: slice
    pages: Tensor
    keys: slice  # among the slots of those pages
    visible: Tensor | None  # [queries, keys]; None for a single query, which sees all


class ReferenceAttention(BiasedAttention):
    """One sequence at a time."""

    def __init__(self, spec: AttentionSpec) -> None:
        self._spec = spec
        self._sequences: list[_Sequence] = []

    def plan(self, sequences: SequenceBatch) -> None:
        self._sequences = []
        start, page_tokens = 0, self._spec.page_tokens
        for row, query_count, kv_count in zip(
            sequences.rows.tolist(),
            sequences.query_counts.tolist(),
            sequences.kv_counts.tolist(),
            strict=True,
        ):
            first = self._spec.first_visible(kv_count - query_count)
            pages = sequences.page_table[row, first // page_tokens : -(-kv_count // page_tokens)]
            queries, visible = slice(start, start + query_count), None
            if query_count > 1:
                at = torch.arange(first, kv_count, device=pages.device)
                positions = torch.arange(kv_count - query_count, kv_count, device=pages.device)
                last = positions if sequences.last_seen is None else sequences.last_seen[queries]
                visible = (at <= last[:, None]) & (
                    at >= self._spec.first_visible(positions)[:, None]
                )
            keys = slice(first % page_tokens, first % page_tokens + kv_count - first)
            self._sequences.append(_Sequence(queries, pages, keys, visible))
            start += query_count

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        for span, pages, slots, visible in self._sequences:
            keys, values = _gather(cache, pages, slots, out.dtype)
            if visible is None:
                # As queries of their KV head, a group's heads share one read of the keys.
                grouped = queries[span].unflatten(1, (keys.shape[1], -1))
                out[span] = self._attend(grouped, keys, values, None, sinks).flatten(1, 2)
            else:
                by_head = queries[None, span].transpose(1, 2)
                out[span] = self._attend(by_head, keys, values, visible, sinks)[0].transpose(0, 1)

    def run_biased(self, queries: Tensor, cache: Tensor, out: Tensor, bias: Tensor) -> None:
        for span, pages, slots, visible in self._sequences:
            keys, values = _gather(cache, pages, slots, out.dtype)
            at = torch.arange(keys.shape[2], device=keys.device)
            mask = relative_bias(bias, at - at[span.start - span.stop :, None]).to(out.dtype)
            if visible is not None:
                mask.masked_fill_(~visible, -torch.inf)
            by_head = queries[None, span].transpose(1, 2)
            out[span] = self._attend(by_head, keys, values, mask, None)[0].transpose(0, 1)

    def _attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        visible: Tensor | None,
        sinks: Tensor | None,
    ) -> Tensor:
        scale, cap = self._spec.scale, self._spec.softcap
        if cap is None and sinks is None:
            return scaled_dot_product_attention(
                queries, keys, values, visible, scale=scale, enable_gqa=visible is not None
            )
        group = queries.shape[1] // keys.shape[1]
        wide = torch.promote_types(queries.dtype, torch.float32)
        keys, values = (half.to(wide).repeat_interleave(group, 1) for half in (keys, values))
        scores = queries.to(wide) @ keys.mT * scale
        if cap is not None:
            scores = cap * torch.tanh(scores / cap)
        if visible is not None:
            scores.masked_fill_(~visible, -torch.inf)
        if sinks is None:
            return scores.softmax(-1) @ values
        column = sinks.view(scores.shape[1], -1, 1).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, column], -1).softmax(-1)[..., :-1] @ values


def _gather(cache: Tensor, pages: Tensor, slots: slice, dtype: torch.dtype) -> list[Tensor]:
    """A sequence's keys and its values, each [1, kv_heads, keys, head_dim]."""
    halves = cache.index_select(1, pages)
    return [half.flatten(0, 1)[None, slots].transpose(1, 2).to(dtype) for half in halves]
