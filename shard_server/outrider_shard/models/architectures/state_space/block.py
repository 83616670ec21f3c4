"""The block that these architectures share."""

from collections.abc import Sequence

from torch import Tensor

from outrider_shard.layers.attention import SelfAttention
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.mlp import MLP
from outrider_shard.layers.moe import FusedMoE
from outrider_shard.layers.norm import RMSNorm
from outrider_shard.layers.state_space import StateSpaceMixer
from outrider_shard.models.causal_lm import CachingLayer, DecoderLayer

Mixer = SelfAttention | StateSpaceMixer | MLP | FusedMoE


class MixerBlock(DecoderLayer):
    """A mixer of any kind and perhaps a feed-forward block, each after an RMSNorm."""

    input_layernorm: RMSNorm

    def __init__(
        self,
        norm: RMSNorm,
        mixer: Mixer,
        mlp_norm: RMSNorm | None = None,
        mlp: MLP | FusedMoE | None = None,
    ) -> None:
        self.input_layernorm, self.mixer = norm, mixer
        self.mlp_norm, self.mlp = mlp_norm, mlp

    @property
    def caching_layers(self) -> Sequence[CachingLayer]:
        return [] if isinstance(self.mixer, MLP | FusedMoE) else [self.mixer]

    def __call__(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:  # [tokens, hidden_size]
        hidden = self.mixer(self.input_layernorm(hidden), ctx, residual=hidden)
        if self.mlp and self.mlp_norm:
            hidden = self.mlp(self.mlp_norm(hidden), ctx, residual=hidden)
        return hidden
