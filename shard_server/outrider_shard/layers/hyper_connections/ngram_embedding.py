"""A per-layer embedding (PLE) of the n-grams that end at each token."""

import torch
from torch import Tensor

from outrider_kernels.ngram_embedding import GateWeights, NGramSpec, ngram_ops_for
from outrider_shard.layers.cache_spec import LayerCache
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.hyper_connections.ngram_table import HashedNGramTable
from outrider_shard.layers.linear import ColumnParallelLinear
from outrider_shard.layers.module import BuildContext, Module, Parameter
from outrider_shard.layers.norm import Normed
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import Split


class NGramEmbedding(Module):
    """Each stream gates a projection of the embedding, which a dilated convolution then extends.

    Its state is in the same cache group as the state `beside`, and is saved and resumed with it.
    """

    def __init__(
        self,
        build: BuildContext,
        hidden_size: int,
        spec: NGramSpec,
        table: HashedNGramTable,
        *,
        embedding_size: int,
        eps: float,
        beside: LayerCache,
    ) -> None:
        self.table = table
        keys, values = Split.whole(spec.channels), Split.whole(hidden_size)
        outputs = [("key_proj", keys), ("value_proj", values)]
        self.kv_proj = ColumnParallelLinear(build, "kv_proj", embedding_size, outputs)
        names = ("norm_key.weight", "norm_query.weight", "norm_conv.weight")
        self.norms = [Parameter(build.name(name), spec.channels) for name in names]
        self.conv1d = Parameter(build.name("conv1d.weight"), spec.channels, 1, spec.conv_taps)
        self.cache = beside._replace(shape=spec.cache_shape, dtype=torch.float32)
        self._ops = ngram_ops_for(
            spec, build.dtype, build.device, build.fast_paths, invariant=build.invariant
        )
        self._ranks, self._hidden_size, self._eps = build.ranks, hidden_size, eps

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        for norm in self.norms:
            norm.fill(norm.read(weights).float().view(-1, self._hidden_size) + 1)
        self.conv1d.fill(self.conv1d.read(weights)[:, 0].T.float().contiguous())
        key, query, conv = (norm.data for norm in self.norms)
        self._kernel_args = GateWeights(key, query, conv, self.conv1d.data, self._eps)

    def __call__(self, streams: Tensor, ctx: ForwardContext) -> Tensor:
        """Adds to [tokens, streams, hidden_size] in place."""
        ids, located = ctx.batch.tokens.ids, (ctx.side_cache, ctx.batch.paged(self.cache.spec))
        embedded = self._ranks.all_reduce(self._ops.look_up(ids, self.table.kernel_args, *located))
        projected = self.kv_proj(Normed(embedded), ctx.lora_slots)
        projected = projected.view(len(ids), -1, self._hidden_size)
        self._ops.add(streams, projected, self._kernel_args, ids, *located)
        return streams
