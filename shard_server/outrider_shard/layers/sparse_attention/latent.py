"""DeepSeek Sparse Attention (DSA): latent attention to the tokens that an indexer selects."""

from typing import Any

from torch import Tensor

from outrider_kernels.sparse_attention import IndexerSpec
from outrider_kernels.sparse_attention.latent import (
    IndexerInputs,
    KeyNorm,
    sparse_latent_attention_for,
)
from outrider_shard.layers.cache_spec import PAGE_TOKENS
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.latent_attention import LatentAttention, LatentProjections
from outrider_shard.layers.linear import ColumnParallelLinear
from outrider_shard.layers.module import BuildContext, Module, Parameter, check_positive
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import Split

_KEY_NORM_EPS = 1e-6


class SparseLatentAttention(LatentAttention):
    """Without an `indexer` of its own, it reuses the selection of the last layer with one."""

    def __init__(
        self,
        build: BuildContext,
        hidden_size: int,
        *,
        indexer: IndexerSpec,
        has_indexer: bool,
        index_interleaved: bool,
        **options: Any,
    ) -> None:
        """`options` are those of `LatentAttention`, with RoPE and queries of a low rank."""
        super().__init__(build, hidden_size, sparse=True, **options)
        check_positive(index_n_heads=indexer.heads, index_topk=indexer.top_blocks)
        self.sparse_ops = sparse_latent_attention_for(
            self.attention_spec, indexer, build.fast_paths
        )
        self.indexer = None
        if has_indexer:
            sizes = hidden_size, options["q_lora_rank"]
            self.indexer = TokenIndexer(
                build.at("indexer"), self, indexer, *sizes, index_interleaved
            )
        # Up to here a query sees every key, and the dense kernels are faster, but round otherwise.
        self._max_dense_keys = 0 if build.invariant else indexer.top_blocks

    def cache_tokens(self, projections: LatentProjections, ctx: ForwardContext) -> None:
        if self.indexer:
            self.indexer(projections, ctx, selects=False)
        super().cache_tokens(projections, ctx)

    def attend(self, projections: LatentProjections, ctx: ForwardContext) -> Tensor:
        spec, inputs, tokens = self.attention_spec, projections.inputs, ctx.batch.tokens
        longest = ctx.batch.max_kv_count
        is_dense = longest is not None and longest <= self._max_dense_keys
        if self.indexer:
            self.indexer(projections, ctx, selects=not is_dense)
        if is_dense:
            return super().attend(projections, ctx)
        super().cache_tokens(projections, ctx)
        out = inputs.queries.new_empty(len(inputs.queries), spec.heads, spec.value_dim)
        self.sparse_ops.attend(
            inputs.queries, self.kernel_args, ctx.cache, ctx.selected_slots, tokens.positions, out
        )
        return out


class TokenIndexer(Module):
    """Scores every earlier token. Each rank has all of it, so that all select the same.

    Its keys are the layer's second cache, on the same page ids as the latents.
    """

    def __init__(
        self,
        build: BuildContext,
        attention: SparseLatentAttention,
        spec: IndexerSpec,
        hidden_size: int,
        q_lora_rank: int,
        interleaved: bool,
    ) -> None:
        """The kernels rotate half against half, so `interleaved` channels are loaded so."""
        heads, dim, rotated = spec.heads, spec.head_dim, range(spec.rotary_dim)
        if dim < len(rotated):
            raise ValueError("its index_head_dim is less than its qk_rope_head_dim")
        first = [*rotated[::2], *rotated[1::2]] if interleaved else rotated
        self._order = [*first, *range(len(rotated), dim)]
        outputs = [("wq_b", Split.of_heads(heads, range(heads), dim, self._order))]
        self.wq_b = ColumnParallelLinear(build, "wq_b", q_lora_rank, outputs)
        keys = Split.of_heads(1, range(1), dim, self._order)
        outputs = [("wk", keys), ("weights_proj", Split.whole(heads))]
        self.wk_weights_proj = ColumnParallelLinear(build, "wk_weights_proj", hidden_size, outputs)
        self.k_norm = [Parameter(build.name(f"k_norm.{name}"), dim) for name in ("weight", "bias")]
        self.cache_spec = attention.cache_spec
        self.cache = attention.cache._replace(shape=lambda pages: (pages, PAGE_TOKENS, dim))
        self._spec, self._ops = spec, attention.sparse_ops

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        for parameter in self.k_norm:
            parameter.fill(parameter.read(weights)[self._order])
        weight, bias = (parameter.data for parameter in self.k_norm)
        self._key_norm = KeyNorm(weight, bias, _KEY_NORM_EPS)

    def __call__(self, projections: LatentProjections, ctx: ForwardContext, selects: bool) -> None:
        """Caches the tokens' keys, and if it `selects`, sets `ctx.selected_slots`.

        The scores lack their constant scales, which change no order.
        """
        (hidden, query_latents, inputs), spec, cache = projections, self._spec, ctx.caches[1]
        assert inputs.cos_sin is not None
        widths, queries = [spec.head_dim, spec.heads], None
        keys, head_weights = self.wk_weights_proj.split(hidden, ctx.lora_slots, widths)
        if selects:
            assert query_latents
            queries = self.wq_b(query_latents, ctx.lora_slots).unflatten(1, (spec.heads, -1))
        projected = IndexerInputs(queries, keys, inputs.cos_sin, inputs.slots)
        self._ops.rope_and_cache(projected, self._key_norm, cache)
        if queries is not None:
            tokens = ctx.batch.paged(self.cache_spec)
            longest = ctx.batch.max_kv_count or tokens.page_table.shape[1] * PAGE_TOKENS
            ctx.selected_slots = self._ops.select(queries, head_weights, cache, tokens, longest)
