"""Attention through the paged KV cache."""

from torch import Tensor

from outrider_kernels.attention import AttentionSpec, FusedRopeAttention
from outrider_kernels.ops import Ops, QKNorm
from outrider_shard.layers.cache_spec import PAGE_TOKENS, AttentionCacheSpec, LayerCache
from outrider_shard.layers.model_input import ModelInput


class PagedAttention:
    """From queries, keys and values to attended values, through a layer's pages."""

    def __init__(
        self, attention_spec: AttentionSpec, ops: Ops, cache_spec: AttentionCacheSpec | None = None
    ) -> None:
        """`attention_spec` has this rank's heads. If they are not all, `cache_spec` is needed."""
        self.attention_spec = local = attention_spec
        heads = (local.query_heads, local.kv_heads, local.head_dim)
        self.cache_spec = cache_spec or AttentionCacheSpec(
            *heads, local.scale, local.window, local.softcap, local.chunked, local.has_sinks
        )
        self.cache = LayerCache(
            self.cache_spec,
            local,
            lambda pages: ops.cache_shape(pages, PAGE_TOKENS, local.kv_heads, local.head_dim),
            local.fp8_cache or local.dtype,
            local.device,
        )
        self._ops, self._rope_and_cache = ops, ops.rope_and_cache
        # If the spec has them, set once loaded: [this rank's query heads], in float32.
        self.sink_logits: Tensor | None = None

    def attend(
        self,
        qkv: Tensor,
        cos_sin: Tensor | None,
        norm: QKNorm | None,
        batch: ModelInput,
        cache: Tensor,
        gates: Tensor | None = None,
    ) -> Tensor:
        """[tokens, query_heads, head_dim], times the sigmoid of `gates` if there are any."""
        match batch.kernels(self.cache_spec):
            case [(_, FusedRopeAttention() as attention)]:
                spec = self.attention_spec
                attended = qkv.new_empty(len(qkv), spec.query_heads, spec.head_dim)
                attention.rope_and_run(qkv, cos_sin, norm, cache, attended, gates, self.sink_logits)
                return attended
        slots = batch.slot_mapping(self.cache_spec)
        query_heads = self.attention_spec.query_heads
        queries = self._rope_and_cache(qkv, cache, slots, cos_sin, norm, query_heads)
        return self._gated(self.attend_cached(queries, batch, cache), gates)

    def attend_cached(self, queries: Tensor, batch: ModelInput, cache: Tensor) -> Tensor:
        """For rotated queries, and a cache that another layer of the same spec has written."""
        attended = queries.new_empty(queries.shape)
        for span, planned in batch.kernels(self.cache_spec):
            planned.run(queries[span], cache, attended[span], self.sink_logits)
        return attended

    def _gated(self, attended: Tensor, gates: Tensor | None) -> Tensor:
        if gates is None:
            return attended
        return self._ops.act_and_mul(gates, attended.flatten(1), "sigmoid").view_as(attended)
