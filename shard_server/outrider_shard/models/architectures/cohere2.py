"""Cohere 2 (Command R7B and Command A): attention and the MLP in parallel, after one LayerNorm."""

from typing import Any

from torch import Tensor

from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.norm import LayerNorm, Normed
from outrider_shard.layers.rotary import get_rope
from outrider_shard.models.architectures import llama
from outrider_shard.models.causal_lm import CausalLM, DecoderLayer
from outrider_shard.models.config_checks import head_dim_of, sliding_window_of


class Cohere2DecoderLayer(DecoderLayer):
    """x + attention(norm(x)) + mlp(norm(x)). Only layers with a sliding window have RoPE."""

    input_layernorm: LayerNorm

    def __init__(self, config: Any, index: int, build: BuildContext) -> None:
        window = sliding_window_of(config, index)
        self.input_layernorm = _norm(config, build.at("input_layernorm"))
        self.self_attn = llama.make_attention(
            config,
            build,
            rope=get_rope(build, config, head_dim_of(config), interleaved=True) if window else None,
            sliding_window=window,
            bias=config.attention_bias,
        )
        self.mlp = llama.make_mlp(config, build)

    def __call__(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:  # [tokens, hidden_size]
        normed = self.input_layernorm(hidden)
        hidden = self.self_attn(normed, ctx, residual=hidden)
        return self.mlp(Normed(ctx.prune(normed.x)), ctx, residual=hidden)


class Cohere2ForCausalLM(CausalLM):
    """It scales its logits."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        norm = _norm(config, build.at("model.norm"))
        super().__init__(config, build, norm=norm, logit_scale=config.logit_scale)

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        return Cohere2DecoderLayer(config, index, build)


def _norm(config: Any, build: BuildContext) -> LayerNorm:
    return LayerNorm(build, config.hidden_size, config.layer_norm_eps, bias=False)
