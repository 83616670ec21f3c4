"""Qwen4's MTP head, which reads all the residual streams and hands them on to its next draft."""

from typing import Any, cast

from torch import Tensor

from outrider_kernels.hyper_connections import Streams
from outrider_shard.layers.embedding import DraftLMHead
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.hyper_connections import HyperConnection
from outrider_shard.layers.linear import replicated_linear
from outrider_shard.layers.module import BuildContext, Parameter
from outrider_shard.layers.norm import Normed, RMSNorm
from outrider_shard.layers.sparse_attention import SparseAttention
from outrider_shard.models.causal_lm import CausalLM
from outrider_shard.models.drafters.base import AutoregressiveHead
from outrider_shard.models.drafters.kinds import HeadKind
from outrider_shard.models.drafters.mtp import changed, without_mrope
from outrider_shard.models.hyper_connected_lm import HyperConnectedLayer
from outrider_shard.models.model import ModelOutput
from outrider_shard.weights.readers import Weights


class Qwen4MTP(AutoregressiveHead):
    """Each stream is normed and projected alone, and the next token's projection joins each."""

    kind = HeadKind.MTP

    def __init__(self, target: CausalLM, build: BuildContext, config: Any) -> None:
        super().__init__(target)
        size, eps, build = config.hidden_size, config.rms_norm_eps, build.at("mtp")
        self.feature_size, self._shape = config.hc_count * size, (config.hc_count, size)
        self.aux_layers = (len(target.layers),)
        self.enorm = RMSNorm(build.at("pre_fc_norm_embedding"), size, eps, offset=1.0)
        self.hnorm = RMSNorm(build, size, eps, weight_name=None)
        self.stream_gains = Parameter(build.name("pre_fc_norm_hidden.weight"), self.feature_size)
        self.e_proj = replicated_linear(build, "fc_embedding", size, size)
        self.h_proj = replicated_linear(build, "fc_hidden", size, size)
        config = changed(without_mrope(config), layer_types=["indexed_attention"])
        self.layer = cast(HyperConnectedLayer, target.make_layer(config, 0, build.at("layers.0")))
        self.mixer = HyperConnection(
            build.at("hyper_connection_mixer"),
            size,
            streams=config.hc_count,
            rank=config.hc_lowrank,
            eps=eps,
            has_output=False,
        )
        self.lm_head = DraftLMHead(build, self._target_lm_head)
        self._attention = cast(SparseAttention, self.layer.self_attn)

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        self.stream_gains.fill(self.stream_gains.read(weights).view(self._shape) + 1)
        self.caches = [self._attention.cache, self._attention.index_cache]

    def features(self, output: ModelOutput) -> Tensor:
        return output.aux_hidden[0]

    def write_kv(self, features: Tensor, ctx: ForwardContext) -> None:
        ctx.side_cache = ctx.caches[1]
        x, _ = self.layer.attn_connection(self._inputs(features, ctx))
        self._attention.write_kv(x, ctx)

    def step(self, features: Tensor, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        ctx.side_cache = ctx.caches[1]
        values = self.mixer.ops.inject(self.layer(self._inputs(features, ctx), ctx))
        return values.flatten(1), self.lm_head(self.mixer(Streams(values))[0])

    def _inputs(self, features: Tensor, ctx: ForwardContext) -> Streams:
        embedded = self.e_proj(self.enorm(self._target_embedding(ctx.batch.tokens)))
        normed = self.hnorm.apply(features.view(-1, self._shape[1]))
        scaled = normed.view(-1, *self._shape) * self.stream_gains.data
        projected = self.h_proj(Normed(scaled.flatten(0, 1))).view_as(scaled)
        return Streams(projected.add_(embedded[:, None]))
