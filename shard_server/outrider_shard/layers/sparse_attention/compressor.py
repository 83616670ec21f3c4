"""The compressors of compressed attention, and the indexer that selects among their entries."""

from collections.abc import Sequence

from torch import Tensor

from outrider_kernels.sparse_attention.compressed import (
    CompressedAttentionOps,
    CompressedAttentionSpec,
    CompressorWeights,
    PagedCache,
)
from outrider_shard.layers.cache_spec import PAGE_TOKENS, CompressedCacheSpec, LayerCache
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.linear import ColumnParallelLinear
from outrider_shard.layers.module import BuildContext, Module, Parameter
from outrider_shard.layers.norm import Normed, RMSNorm
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import Split


class VectorCache:
    """One of a layer's caches, whose pages have so many `vectors` of a `width`."""

    def __init__(
        self, build: BuildContext, spec: CompressedCacheSpec, vectors: int, width: int
    ) -> None:
        self.cache_spec = spec
        self.cache = LayerCache(
            spec, None, lambda pages: (pages, vectors, width), build.dtype, build.device
        )

    def paged(self, cache: Tensor, ctx: ForwardContext) -> PagedCache:
        return PagedCache(cache, ctx.batch.paged(self.cache_spec))

    def write(self, x: Tensor, cache: Tensor, ctx: ForwardContext) -> PagedCache:
        """For a cache with a vector for each token."""
        cache.flatten(0, 1).index_copy_(0, ctx.batch.slot_mapping(self.cache_spec), x)
        return self.paged(cache, ctx)


class Compressor(Module):
    """Pools each group of tokens into one entry. With an indexer, also the group before it.

    Each token's projections wait in a sliding window that is as long as an entry reaches back. So
    there is no state to roll back after a rejected draft, or to save for the prefix cache.
    """

    def __init__(
        self,
        build: BuildContext,
        hidden_size: int,
        entry_dim: int,
        spec: CompressedAttentionSpec,
        cache_spec: CompressedCacheSpec,
        ops: CompressedAttentionOps,
    ) -> None:
        """`cache_spec` is that of the entries."""
        groups = 2 if spec.indexer else 1
        width = groups * entry_dim
        outputs = [(name, Split.whole(width)) for name in ("kv_proj", "gate_proj")]
        self.kv_gate_proj = ColumnParallelLinear(build, "kv_gate_proj", hidden_size, outputs)
        self.position_bias = Parameter(build.name("position_bias"), spec.group_tokens, width)
        self.kv_norm = RMSNorm(build.at("kv_norm"), entry_dim, spec.eps)
        window = cache_spec._replace(window=groups * spec.group_tokens)
        self._pending = VectorCache(build, window, PAGE_TOKENS, 2 * width)
        self._entries = VectorCache(build, cache_spec, spec.page_entries, entry_dim)
        self.caches = self._pending, self._entries
        self._ops = ops

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        self.position_bias.fill(self.position_bias.read_exact(weights))
        norm = self.kv_norm.kernel_args.weight
        self._kernel_args = CompressorWeights(self.position_bias.data, norm)

    def __call__(
        self, x: Normed, group_cos_sin: Tensor, caches: Sequence[Tensor], ctx: ForwardContext
    ) -> PagedCache:
        """The entries, with those that the tokens complete. `caches` go with `self.caches`."""
        pending = self._pending.write(self.kv_gate_proj(x, ctx.lora_slots), caches[0], ctx)
        entries = self._entries.paged(caches[1], ctx)
        self._ops.compress(pending, self._kernel_args, group_cos_sin, entries)
        return entries


class EntryIndexer(Module):
    """Scores smaller entries of its own. Each rank has all of it, so that all select the same."""

    def __init__(
        self,
        build: BuildContext,
        hidden_size: int,
        q_lora_rank: int,
        spec: CompressedAttentionSpec,
        cache_spec: CompressedCacheSpec,
        ops: CompressedAttentionOps,
    ) -> None:
        assert spec.indexer is not None
        heads, dim = spec.indexer.heads, spec.indexer.head_dim
        self.compressor = Compressor(build, hidden_size, dim, spec, cache_spec, ops)
        outputs = [("q_b_proj", Split.whole(heads * dim))]
        self.q_b_proj = ColumnParallelLinear(build, "q_b_proj", q_lora_rank, outputs)
        name = "scorer.weights_proj"
        outputs = [(name, Split.whole(heads))]
        self.weights_proj = ColumnParallelLinear(build, name, hidden_size, outputs)
        self._heads, self._ops = heads, ops

    def select(
        self,
        x: Normed,
        query_latents: Normed,
        cos_sin: Tensor,
        keys: PagedCache,
        ctx: ForwardContext,
    ) -> Tensor:
        """By its `compressor`'s `keys`. The scores lack constant scales, which change no order."""
        queries = self.q_b_proj(query_latents, ctx.lora_slots).unflatten(1, (self._heads, -1))
        self._ops.rotate(queries, cos_sin)
        longest = ctx.batch.max_kv_count or keys.tokens.page_table.shape[1] * PAGE_TOKENS
        return self._ops.select(queries, self.weights_proj(x, ctx.lora_slots), keys, longest)
