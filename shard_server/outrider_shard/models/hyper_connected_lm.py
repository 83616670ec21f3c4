"""The base of architectures with several residual streams, joined by hyper-connections."""

from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor

from outrider_kernels.hyper_connections import Streams
from outrider_shard.layers.attention import SelfAttention
from outrider_shard.layers.cache_spec import LayerCache
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.hyper_connections import HyperConnection, NGramEmbedding
from outrider_shard.layers.linear_attention import GatedDeltaNet
from outrider_shard.layers.mlp import MLP
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.moe import FusedMoE
from outrider_shard.layers.norm import Normed
from outrider_shard.layers.sparse_attention import SparseAttention
from outrider_shard.models.causal_lm import CausalLM, DecoderLayer
from outrider_shard.weights.readers import Weights


class HyperConnectedLayer(DecoderLayer):
    """Perhaps an n-gram embedding, and then attention and a feed-forward block."""

    def __init__(
        self,
        ple: NGramEmbedding | None,
        attn_connection: HyperConnection,
        self_attn: SelfAttention | GatedDeltaNet,
        mlp_connection: HyperConnection,
        mlp: MLP | FusedMoE,
    ) -> None:
        self.ple = ple
        self.attn_connection, self.self_attn = attn_connection, self_attn
        self.mlp_connection, self.mlp = mlp_connection, mlp

    @property
    def side_cache(self) -> LayerCache | None:
        """What it keeps beside its attention's cache."""
        if isinstance(self.self_attn, SparseAttention):
            return self.self_attn.index_cache
        return self.ple.cache if self.ple else None

    def __call__(self, streams: Streams, ctx: ForwardContext) -> Streams:  # type: ignore[override]
        if self.ple:
            streams = Streams(self.ple(self.attn_connection.ops.inject(streams), ctx))
        x, (values, output, gates) = self.attn_connection(streams)
        assert output is not None and gates is not None
        output = self.self_attn(x, ctx, residual=output)
        x, streams = self.mlp_connection(Streams(ctx.prune(values), output, ctx.prune(gates)))
        assert streams.output is not None
        return streams._replace(output=self.mlp(x, ctx, residual=streams.output))


class HyperConnectedLM(CausalLM):
    """The embedding starts every stream, and `mixer` joins them in place of a final norm."""

    has_several_streams = True

    def __init__(
        self, config: Any, build: BuildContext, *, streams: int, mixer: HyperConnection
    ) -> None:
        super().__init__(config, build, norm=None, stage_width=streams * config.hidden_size)
        self.mixer = mixer if build.ranks.is_last_pp_rank else None
        # PyTorch's sparse attention and n-gram embedding read the rows' lengths on the host.
        self.traits = self.traits._replace(can_be_captured=build.device.type == "cuda")
        self._layers = cast(list[HyperConnectedLayer], self.layers)
        self._has_side_cache = [layer.side_cache is not None for layer in self._layers]
        self._shape, self._inject = (streams, config.hidden_size), mixer.ops.inject

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        self.caches = [*self.caches, *filter(None, (one.side_cache for one in self._layers))]

    def run_layers(self, hidden: Tensor, ctx: ForwardContext, caches: Sequence[Tensor]) -> Tensor:
        """A stage, and a draft head, get all the streams, as [tokens, streams * hidden_size]."""
        if self.embed_tokens:
            hidden = hidden.repeat(1, self._shape[0])
        streams, last = Streams(hidden.unflatten(1, self._shape)), self._layers[-1]
        side_caches = iter(caches[len(self._layers) :])
        layers = zip(self._layers, caches, self._has_side_cache, strict=False)
        for depth, (layer, cache, has_side) in enumerate(layers):
            self._keep_for_head(depth, streams, ctx)
            ctx.cache = cache
            ctx.output_indices = ctx.batch.output_indices if layer is last else None
            if has_side:
                ctx.side_cache = next(side_caches)
            streams = layer(streams, ctx)
        self._keep_for_head(len(self._layers), streams, ctx)
        return self.mixer(streams)[0].x if self.mixer else self._inject(streams).flatten(1)

    def _keep_for_head(self, depth: int, streams: Streams, ctx: ForwardContext) -> None:
        """On a copy, so that the model's own rounding does not depend on a head."""
        if depth in self.aux_layers:
            copy = streams._replace(values=streams.values.clone())
            ctx.aux_hidden.append(self._inject(copy).flatten(1))

    def head(self, hidden: Tensor) -> Tensor:
        assert self.lm_head, "only the last stage has it"
        return self.lm_head(Normed(hidden))
