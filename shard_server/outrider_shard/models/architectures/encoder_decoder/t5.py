"""T5 and mT5: RMSNorm, unscaled attention scores, and a bias by distance in place of positions."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.biased_attention import BiasedSelfAttention
from outrider_shard.layers.cross_attention import CrossAttention
from outrider_shard.layers.encoder.attention import EncoderAttention
from outrider_shard.layers.encoder.context import EncoderContext
from outrider_shard.layers.encoder.relative_bias import RelativePositionBias
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.mlp import MLP, Activation
from outrider_shard.layers.module import BuildContext, Module
from outrider_shard.layers.norm import RMSNorm
from outrider_shard.models.causal_lm import CachingLayer, DecoderLayer
from outrider_shard.models.encoder_decoder import EncoderBatch, EncoderDecoderLM

# By whether it has a gate, and its function.
_ACTIVATIONS: dict[tuple[bool, str], Activation] = {
    (False, "relu"): "relu",
    (True, "gelu_new"): "geglu",
    (True, "gelu"): "geglu_exact",
    (True, "silu"): "swiglu",
}


def _norm(config: Any, build: BuildContext) -> RMSNorm:
    return RMSNorm(build, config.d_model, config.layer_norm_epsilon)


def _attention_settings(config: Any) -> dict[str, Any]:
    sizes = {"num_heads": config.num_heads, "head_dim": config.d_kv}
    return sizes | {"scale": 1.0, "qkv_names": ("q", "k", "v"), "output_name": "o"}


def _relative_bias(
    config: Any, stack: BuildContext, *, bidirectional: bool
) -> RelativePositionBias:
    """A stack's first layer has it for all."""
    return RelativePositionBias(
        stack.at("block.0.layer.0.SelfAttention.relative_attention_bias"),
        config.num_heads,
        num_buckets=config.relative_attention_num_buckets,
        max_distance=config.relative_attention_max_distance,
        bidirectional=bidirectional,
    )


def _mlp(config: Any, build: BuildContext) -> MLP:
    if (activation := _ACTIVATIONS.get((config.is_gated_act, config.dense_act_fn))) is None:
        raise UnsupportedError(f"config.json sets the activation to {config.feed_forward_proj!r}")
    return MLP(
        build.at("DenseReluDense"),
        config.d_model,
        config.d_ff,
        activation,
        up_names=("wi_0", "wi_1") if config.is_gated_act else ("wi",),
        down_name="wo",
    )


class T5EncoderLayer(Module):
    """Attention and the MLP, each after a norm."""

    def __init__(self, config: Any, build: BuildContext, bias: RelativePositionBias) -> None:
        self.attention_norm = _norm(config, build.at("layer.0.layer_norm"))
        self.attention = EncoderAttention(
            build.at("layer.0.SelfAttention"),
            config.d_model,
            relative_bias=bias,
            **_attention_settings(config),
        )
        self.mlp_norm = _norm(config, build.at("layer.1.layer_norm"))
        self.mlp = _mlp(config, build.at("layer.1"))

    def __call__(self, hidden: Tensor, ctx: EncoderContext) -> Tensor:  # [tokens, d_model]
        hidden = self.attention(self.attention_norm(hidden), ctx, residual=hidden)
        return self.mlp(self.mlp_norm(hidden), ctx, residual=hidden)


class T5Encoder(Module):
    """From token embeddings to the states that the decoder attends to."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        self.bias = _relative_bias(config, build, bidirectional=True)
        self.layers = [
            T5EncoderLayer(config, build.at(f"block.{index}"), self.bias)
            for index in range(config.num_layers)
        ]
        self.norm = _norm(config, build.at("final_layer_norm"))

    def __call__(self, hidden: Tensor, ctx: EncoderContext) -> Tensor:
        for layer in self.layers:
            hidden = layer(hidden, ctx)
        return self.norm.apply(hidden)


class T5DecoderLayer(DecoderLayer):
    """Self-attention, cross-attention and the MLP, each after a norm."""

    input_layernorm: RMSNorm

    def __init__(self, config: Any, build: BuildContext, bias: RelativePositionBias) -> None:
        size, settings = config.d_model, _attention_settings(config)
        self.input_layernorm = _norm(config, build.at("layer.0.layer_norm"))
        self.self_attn = BiasedSelfAttention(
            build.at("layer.0.SelfAttention"),
            size,
            bias=lambda: bias.table,
            num_kv_heads=config.num_heads,
            rope=None,
            **settings,
        )
        self.cross_attn_norm = _norm(config, build.at("layer.1.layer_norm"))
        self.cross_attn = CrossAttention(
            build.at("layer.1.EncDecAttention"), size, max_tokens=build.max_positions, **settings
        )
        self.mlp_norm = _norm(config, build.at("layer.2.layer_norm"))
        self.mlp = _mlp(config, build.at("layer.2"))

    @property
    def caching_layers(self) -> Sequence[CachingLayer]:
        return [self.self_attn, self.cross_attn]

    def __call__(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:  # [tokens, d_model]
        hidden = self.self_attn(self.input_layernorm(hidden), ctx, residual=hidden)
        hidden = self.cross_attn(self.cross_attn_norm(hidden), ctx, residual=hidden)
        return self.mlp(self.mlp_norm(hidden), ctx, residual=hidden)


class T5ForConditionalGeneration(EncoderDecoderLM):
    """The first T5 ties its head and scales the logits. A later one stores a head, which wins."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        self.encoder = T5Encoder(config, build.at("encoder"))
        self.decoder_bias = _relative_bias(config, build.at("decoder"), bidirectional=False)
        config.num_hidden_layers = config.num_decoder_layers
        super().__init__(
            config,
            build,
            norm=_norm(config, build.at("decoder.final_layer_norm")),
            logit_scale=self.logit_scale(config),
            embedding_name="shared",
            layers_name="decoder.block",
        )

    @staticmethod
    def logit_scale(config: Any) -> float:
        return float(config.d_model**-0.5) if config.scale_decoder_outputs else 1.0

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        return T5DecoderLayer(config, build, self.decoder_bias)

    def encode(self, inputs: EncoderBatch) -> Tensor:
        assert self.embed_tokens and inputs.token_ids is not None
        hidden = self.embed_tokens.lookup(inputs.token_ids)
        return self.encoder(hidden, EncoderContext(inputs.starts))


class MT5ForConditionalGeneration(T5ForConditionalGeneration):
    """It never scales its logits."""

    @staticmethod
    def logit_scale(config: Any) -> float:
        return 1.0
