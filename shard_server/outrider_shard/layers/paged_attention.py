"""Attention through the paged KV cache."""

from torch import Tensor

from outrider_kernels.attention import AttentionSpec, FusedRopeAttention
from outrider_kernels.ops import Ops, QKNorm
from outrider_shard.layers.cache_spec import FULL, PAGE_TOKENS, SIDE, Cache
from outrider_shard.layers.model_input import ModelInput


class PagedAttention:
    """From queries, keys and values to attended values, through a layer's pages."""

    def __init__(self, attention_spec: AttentionSpec, ops: Ops) -> None:
        def shape(pages: int) -> tuple[int, ...]:
            return ops.cache_shape(
                pages, PAGE_TOKENS, attention_spec.kv_heads, attention_spec.head_dim
            )

        self.attention_spec = attention_spec
        group = SIDE if attention_spec.window else FULL
        self.cache = Cache(
            group, shape, attention_spec.fp8_cache or attention_spec.dtype, attention_spec.device
        )
        self._ops = ops

    def attend(
        self,
        qkv: Tensor,
        cos_sin: Tensor | None,
        norm: QKNorm | None,
        batch: ModelInput,
        cache: Tensor,
    ) -> Tensor:
        attended = qkv.new_empty(
            len(qkv), self.attention_spec.query_heads, self.attention_spec.head_dim
        )
        match batch.mixers(self.cache.group):
            case [(_, FusedRopeAttention() as attention)]:
                attention.rope_and_run(qkv, cos_sin, norm, cache, attended)
            case attentions:
                slots = batch.tokens.slots(self.cache.group)
                queries = self._ops.rope_and_cache(qkv, cache, slots, cos_sin, norm)
                for span, planned in attentions:
                    planned.run(queries[span], cache, attended[span])
        return attended
