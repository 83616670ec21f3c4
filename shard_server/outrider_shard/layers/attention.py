"""Self-attention: its projections, and each rank's heads."""

import logging
from typing import NamedTuple

import torch
from torch import Tensor

from outrider_kernels.attention import AttentionSpec
from outrider_kernels.ops import QKNorm
from outrider_shard.distributed.parallel_state import ParallelState, split_range
from outrider_shard.errors import TooManyShardsError
from outrider_shard.layers.cache_ranges import measure_ranges
from outrider_shard.layers.cache_scales import (
    MOST_SCORE_ERROR,
    CacheScales,
    load_cache_scales,
    score_error,
)
from outrider_shard.layers.cache_spec import PAGE_TOKENS, AttentionCacheSpec, pages_for
from outrider_shard.layers.linear import load_column_parallel, load_row_parallel
from outrider_shard.layers.loading import Loader
from outrider_shard.layers.model_input import ModelInput
from outrider_shard.layers.norm import Normed, load_norm, read_gains
from outrider_shard.layers.paged_attention import PagedAttention
from outrider_shard.layers.rotary import head_order
from outrider_shard.layers.splits import Split

log = logging.getLogger(__name__)


class Heads(NamedTuple):
    query: range
    kv: range


def share_heads(query_heads: int, kv_heads: int, ranks: ParallelState) -> Heads:
    """A rank's heads. Query heads stay with their KV head, so the shares may be uneven."""
    group = query_heads // kv_heads
    if ranks.tp_size > query_heads:
        reason = f"{query_heads} attention heads cannot be split {ranks.tp_size} ways"
        raise TooManyShardsError(reason, query_heads)
    if ranks.tp_size <= kv_heads:
        kv = ranks.tp_range(kv_heads)
        return Heads(range(kv.start * group, kv.stop * group), kv)
    # Several ranks each keep a copy of one KV head, and split its query heads.
    holders = [split_range(ranks.tp_size, head, kv_heads) for head in range(kv_heads)]
    head = next(head for head in range(kv_heads) if ranks.tp_rank in holders[head])
    query = split_range(group, holders[head].index(ranks.tp_rank), len(holders[head]))
    first = head * group
    return Heads(range(first + query.start, first + query.stop), range(head, head + 1))


class SelfAttention(PagedAttention):
    def __init__(self, loader: Loader, cache_spec: AttentionCacheSpec) -> None:
        spec, names, dim = loader.spec, loader.spec.names, loader.spec.head_dim
        heads = share_heads(spec.query_heads, spec.kv_heads, loader.ranks)
        attention_spec = AttentionSpec(
            query_heads=len(heads.query),
            kv_heads=len(heads.kv),
            head_dim=dim,
            page_tokens=PAGE_TOKENS,
            max_row_pages=pages_for(spec.max_positions),
            scale=cache_spec.scale,
            dtype=loader.weights.dtype,
            device=loader.weights.device,
            window=cache_spec.window,
            softcap=cache_spec.softcap,
            fp8_cache=loader.fp8_cache,
        )
        super().__init__(attention_spec, loader.ops, cache_spec)

        order, stored_dim = head_order(spec), dim * (1 + spec.attention_gate)
        outputs = [
            Split.of_heads(spec.query_heads, heads.query, stored_dim, order),
            Split.of_heads(spec.kv_heads, heads.kv, dim, order),
            Split.of_heads(spec.kv_heads, heads.kv, dim),
        ]
        self._qkv = load_column_parallel(loader, names.qkv, outputs, bias=spec.qkv_bias)
        self._gates = None
        if spec.attention_gate:
            gates = Split.of_heads(spec.query_heads, heads.query, stored_dim, range(dim, 2 * dim))
            self._gates = load_column_parallel(loader, names.qkv[:1], [gates], bias=spec.qkv_bias)
        self.output = load_row_parallel(
            loader,
            names.attention_output,
            Split.of_heads(spec.query_heads, heads.query, dim),
            bias=spec.attention_output_bias,
            norm=names.attention_output_norm,
        )
        self._head_norm = None
        if names.head_norms is not None:
            of_query, of_key = (read_gains(loader, name, dim)[order] for name in names.head_norms)
            self._head_norm = QKNorm(of_query, of_key, spec.norm_eps)
        self._scales: CacheScales | None = None
        if loader.fp8_cache:
            self._fit_cache(loader, heads.kv, loader.fp8_cache)

    def _fit_cache(self, loader: Loader, kv_heads: range, fp8: torch.dtype) -> None:
        """Scales the keys and values for FP8, or keeps them in the model's type if it must."""
        attention_spec, norm = (
            self.attention_spec,
            load_norm(loader, loader.spec.names.attention_norm),
        )
        ranges = measure_ranges(
            lambda x: self._qkv(norm(x), None),
            loader.spec.hidden_size,
            attention_spec,
            self._head_norm,
        )
        self._scales = load_cache_scales(loader, kv_heads, ranges, self._head_norm)
        if not (error := score_error(ranges, attention_spec.scale, fp8)) <= MOST_SCORE_ERROR:
            log.info(
                "%s keeps its KV cache in %s: FP8 would move its attention scores by about %.2g",
                *(loader.prefix.rstrip("."), attention_spec.dtype, error),
            )
            self._scales, self.cache = None, self.cache._replace(dtype=attention_spec.dtype)

    def __call__(
        self,
        normed: Normed,
        cos_sin: Tensor | None,
        slots: Tensor | None,
        batch: ModelInput,
        cache: Tensor,
    ) -> Tensor:
        """The attended values, for `output`."""
        qkv = self._qkv(normed, slots).view(len(normed.x), -1, self.attention_spec.head_dim)
        if (scales := self._scales) is None:
            attended = self.attend(qkv, cos_sin, self._head_norm, batch, cache)
        else:
            scaled = self.attend(scales.apply(qkv), cos_sin, scales.head_norm, batch, cache)
            attended = scales.undo(scaled)
        if self._gates is None:
            return attended.flatten(1)
        return self._ops.act_and_mul(self._gates(normed, slots), attended.flatten(1), "sigmoid")
