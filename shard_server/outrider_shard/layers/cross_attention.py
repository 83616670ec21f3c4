"""A decoder's attention to its encoder's output."""

from collections.abc import Sequence

from torch import Tensor

from outrider_kernels.attention import AttentionSpec
from outrider_shard.layers.attention import share_heads
from outrider_shard.layers.cache_spec import (
    PAGE_TOKENS,
    CrossCacheSpec,
    LayerCache,
    pages_for,
)
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.linear import ColumnParallelLinear, RowParallelLinear
from outrider_shard.layers.module import BuildContext, Module, check_positive
from outrider_shard.layers.norm import Normed
from outrider_shard.weights.splits import Split


class CrossAttention(Module):
    """Its keys and values are written once for each input. It is its block's last caching layer."""

    def __init__(
        self,
        build: BuildContext,
        hidden_size: int,
        *,
        num_heads: int,
        head_dim: int,
        max_tokens: int,
        scale: float | None = None,
        bias: bool = False,
        unbiased: Sequence[str] = (),
        qkv_names: Sequence[str] = ("q_proj", "k_proj", "v_proj"),
        output_name: str = "o_proj",
    ) -> None:
        """`max_tokens` is the encoder's longest output. `scale` is by default head_dim ** -0.5."""
        check_positive(attention_heads=num_heads, head_dim=head_dim)
        local, scale = share_heads(num_heads, num_heads, build.ranks).kv, scale or head_dim**-0.5
        kernel_spec = AttentionSpec(
            query_heads=len(local),
            kv_heads=len(local),
            head_dim=head_dim,
            page_tokens=PAGE_TOKENS,
            max_row_pages=pages_for(max_tokens),
            scale=scale,
            dtype=build.dtype,
            device=build.device,
        )
        self.cache_spec = CrossCacheSpec(num_heads, head_dim, scale, max_tokens)
        self.cache = LayerCache(
            self.cache_spec,
            kernel_spec,
            lambda pages: build.ops.cache_shape(pages, PAGE_TOKENS, len(local), head_dim),
            build.dtype,
            build.device,
        )
        heads = Split.of_heads(num_heads, local, head_dim)
        queries, *keys_and_values = ((name, heads) for name in qkv_names)
        self.q_proj = ColumnParallelLinear(build, "q_proj", hidden_size, [queries], bias=bias)
        self.kv_proj = ColumnParallelLinear(
            build, "kv_proj", hidden_size, keys_and_values, bias=bias, unbiased=unbiased
        )
        self.o_proj = RowParallelLinear(build, output_name, heads, hidden_size, bias=bias)
        self._ops, self._head_dim = build.ops, head_dim

    def write_kv(self, encoded: Normed, slots: Tensor, cache: Tensor) -> None:
        """Caches the keys and values of the encoder's tokens, each in its slot."""
        kv = self.kv_proj(encoded).unflatten(1, (-1, self._head_dim))
        self._ops.rope_and_cache(kv, cache, slots, None, None)

    def __call__(self, x: Normed, ctx: ForwardContext, *, residual: Tensor | None) -> Tensor:
        """residual + attention(x), in place; or without a residual, a new tensor."""
        queries = self.q_proj(x).unflatten(1, (-1, self._head_dim))
        attended = queries.new_empty(queries.shape)
        for span, planned in ctx.batch.kernels(self.cache_spec):
            planned.run(queries[span], ctx.caches[-1], attended[span])
        return self.o_proj(attended.flatten(1), residual, None)
