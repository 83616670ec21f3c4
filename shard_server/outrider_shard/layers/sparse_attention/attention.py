"""Self-attention to the blocks of keys that an indexer chooses for each query."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from outrider_kernels.ops import QKNorm, reference
from outrider_kernels.sparse_attention import IndexerSpec, sparse_attention_for
from outrider_shard.layers.attention import SelfAttention
from outrider_shard.layers.cache_spec import PAGE_TOKENS, LayerCache
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.model_input import ModelInput
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.norm import Normed
from outrider_shard.layers.rotary import RotaryEmbedding
from outrider_shard.layers.sparse_attention.indexer import AtBlockStart, Indexer


class SparseAttention(SelfAttention):
    """The indexer's keys are in `index_cache`, on the same page ids as the keys and values."""

    def __init__(
        self,
        build: BuildContext,
        hidden_size: int,
        indexer: IndexerSpec,
        *,
        eps: float,
        rope: RotaryEmbedding,
        **options: Any,
    ) -> None:
        """`options` are those of `SelfAttention`, without a window or a soft cap."""
        super().__init__(build, hidden_size, rope=rope, **options)
        self.indexer = Indexer(build.at("indexer"), hidden_size, indexer, eps)
        spec = self.attention_spec
        shape = partial(indexer.cache_shape, page_tokens=PAGE_TOKENS)
        self.index_cache = LayerCache(self.cache_spec, spec, shape, build.dtype, build.device)
        self._angles = (rope.cos_sin, AtBlockStart(rope.cos_sin, indexer.block_tokens))
        self.position_functions.append(self._angles[1])
        self._sparse = sparse_attention_for(
            replace(spec, invariant=build.invariant), indexer, build.fast_paths
        )
        on_gpu = build.device.type == "cuda"
        # Up to here a query sees every key, and the dense kernels are faster, but round otherwise.
        is_dense_usable = on_gpu and not build.invariant
        self._max_dense_keys = indexer.top_blocks * indexer.block_tokens * is_dense_usable
        if not on_gpu:  # the CPU kernels' pages cannot be gathered from by token
            self._rope_and_cache = reference.rope_and_cache
            sizes = (PAGE_TOKENS, spec.kv_heads, spec.head_dim)
            self.cache = self.cache._replace(shape=lambda n: reference.cache_shape(n, *sizes))
        self._indexed: list[tuple[Tensor, Tensor]] = []  # from `__call__` to `attend`

    def __call__(self, x: Normed, ctx: ForwardContext, *, residual: Tensor | None) -> Tensor:
        self._indexed = [(self._index(x, ctx), ctx.side_cache)]
        return super().__call__(x, ctx, residual=residual)

    def write_kv(self, x: Normed, ctx: ForwardContext) -> None:
        self._index(x, ctx)
        super().write_kv(x, ctx)

    def _index(self, x: Normed, ctx: ForwardContext) -> Tensor:
        """Caches the indexer's keys, and gives its queries."""
        indexer, tokens = self.indexer, ctx.batch.paged(self.cache_spec)
        projected = indexer.qk_proj(x, ctx.lora_slots).unflatten(1, (-1, indexer.spec.head_dim))
        cos_sin, block_cos_sin = (ctx.by_position[one] for one in self._angles)
        return self._sparse.index(
            projected, indexer.kernel_args, cos_sin, block_cos_sin, ctx.side_cache, tokens
        )

    def attend(
        self,
        qkv: Tensor,
        cos_sin: Tensor | None,
        norm: QKNorm | None,
        batch: ModelInput,
        cache: Tensor,
        gates: Tensor | None = None,
    ) -> Tensor:
        indexed, tokens = self._indexed.pop(), batch.paged(self.cache_spec)
        max_kv_count = batch.max_kv_count or tokens.page_table.shape[1] * PAGE_TOKENS
        if max_kv_count <= self._max_dense_keys:
            return super().attend(qkv, cos_sin, norm, batch, cache, gates)
        slots = batch.slot_mapping(self.cache_spec)
        queries = self._rope_and_cache(qkv, cache, slots, cos_sin, norm)
        attended = self._sparse.attend(queries, cache, *indexed, tokens, max_kv_count)
        return self._gated(attended, gates)
