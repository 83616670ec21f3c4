"""Cross-layer KV sharing: attention to the keys and values that an earlier layer has cached."""

from typing import Any

from torch import Tensor

from outrider_kernels.ops.in_place import copy_into
from outrider_shard.layers.attention import SelfAttention
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.norm import Norm, Normed
from outrider_shard.weights.readers import Weights


class SharedKVAttention(SelfAttention):
    """It projects only queries, and has no cache. The model gives it that of its `source`.

    No token depends on its results for another, so it is given only the wanted tokens.
    """

    def __init__(
        self, build: BuildContext, hidden_size: int, source: SelfAttention, **options: Any
    ) -> None:
        """`options` are those of `SelfAttention`. Both layers norm their heads."""
        super().__init__(build, hidden_size, qkv_names=["q_proj"], **options)
        own, read = self.cache_spec, source.cache_spec
        if (own.kv_heads, own.head_dim) != (read.kv_heads, read.head_dim):
            raise ValueError("a layer shares the keys and values of one with other heads")
        self._source = source

    def calibrate_fp8_cache(self, weights: Weights, input_norm: Norm | None) -> None:
        """Its queries make up for the scale of the source's keys."""
        if (scales := self._source.kv_scales) is not None:
            assert self._head_norm and scales.key_scales is not None
            gains = self._head_norm.query_weight
            scaled = self._head_norm._replace(query_weight=(gains * scales.key_scales).to(gains))
            if not copy_into(self.kv_scales, scales := scales._replace(head_norm=scaled)):
                self.kv_scales = scales

    def __call__(self, x: Normed, ctx: ForwardContext, *, residual: Tensor | None) -> Tensor:
        _, queries = self._project(x, ctx.lora_slots)
        batch, norm = ctx.batch, self.kv_scales.head_norm if self.kv_scales else self._head_norm
        if (wanted := batch.output_indices) is not None:  # the kernels are planned for every token
            every = queries.new_zeros(len(batch.tokens.ids), *queries.shape[1:])
            queries = every.index_copy_(0, wanted, queries)
        attended = self.attend(queries, ctx.by_position[self._cos_sin], norm, batch, ctx.cache)
        attended = attended if wanted is None else attended[wanted]
        return self.o_proj(attended.flatten(1), residual, ctx.lora_slots)
