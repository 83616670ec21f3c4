"""BART: learned positions, and a LayerNorm after each residual add."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from outrider_shard.layers.attention import SelfAttention
from outrider_shard.layers.cross_attention import CrossAttention
from outrider_shard.layers.encoder.attention import EncoderAttention
from outrider_shard.layers.encoder.context import EncoderContext
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.mlp import MLP, Activation
from outrider_shard.layers.module import BuildContext, Module, Parameter
from outrider_shard.layers.norm import LayerNorm, Normed
from outrider_shard.models.causal_lm import CachingLayer, DecoderLayer
from outrider_shard.models.config_checks import require
from outrider_shard.models.encoder_decoder import EncoderBatch, EncoderDecoderLM
from outrider_shard.weights.readers import Weights

_ACTIVATIONS: dict[str, Activation] = {"gelu": "gelu", "gelu_new": "gelu_tanh", "relu": "relu"}
_UNUSED_POSITIONS = 2  # at the start of each table


def layer_norm(config: Any, build: BuildContext) -> LayerNorm:
    return LayerNorm(build, config.d_model, 1e-5)


def feed_forward(config: Any, build: BuildContext, width: int) -> MLP:
    require(config, "activation_function", *_ACTIVATIONS)
    activation = _ACTIVATIONS[config.activation_function]
    return MLP(
        build, config.d_model, width, activation, bias=True, up_names=("fc1",), down_name="fc2"
    )


class BartPositions(Module):
    """Adds a stack's position embeddings to the tokens', and norms the sum."""

    def __init__(self, config: Any, stack: BuildContext) -> None:
        count = config.max_position_embeddings + _UNUSED_POSITIONS
        self.weight = Parameter(stack.name("embed_positions.weight"), count, config.d_model)
        self.norm = layer_norm(config, stack.at("layernorm_embedding"))

    def load_weights(self, weights: Weights) -> None:
        self.weight.fill(self.weight.read(weights, range(_UNUSED_POSITIONS, self.weight.shape[0])))
        super().load_weights(weights)

    def __call__(self, hidden: Tensor, positions: Tensor) -> Tensor:
        return self.norm(self.weight.data[positions], hidden).x


class BartEncoderLayer(Module):
    """Attention, then the MLP. Whisper has the same parts, and norms before them."""

    def __init__(self, config: Any, build: BuildContext, unbiased: Sequence[str] = ()) -> None:
        self.attention = EncoderAttention(
            build.at("self_attn"),
            config.d_model,
            num_heads=config.encoder_attention_heads,
            qkv_bias=True,
            unbiased=unbiased,
            output_bias=True,
            output_name="out_proj",
        )
        self.attention_norm = layer_norm(config, build.at("self_attn_layer_norm"))
        self.mlp = feed_forward(config, build, config.encoder_ffn_dim)
        self.mlp_norm = layer_norm(config, build.at("final_layer_norm"))

    def __call__(self, hidden: Tensor, ctx: EncoderContext) -> Tensor:  # [tokens, d_model]
        x = self.attention_norm(self.attention(Normed(hidden), ctx, residual=None), hidden)
        return self.mlp_norm(self.mlp(x, ctx, residual=None), x.x).x


class BartDecoderLayer(DecoderLayer):
    """Self-attention, cross-attention to at most `encoder_tokens`, then the MLP."""

    self_attn: SelfAttention

    def __init__(
        self, config: Any, build: BuildContext, encoder_tokens: int, unbiased: Sequence[str] = ()
    ) -> None:
        size, heads = config.d_model, config.decoder_attention_heads
        shared = {"num_heads": heads, "head_dim": size // heads, "output_name": "out_proj"}
        self.self_attn = SelfAttention(
            build.at("self_attn"),
            size,
            num_kv_heads=heads,
            rope=None,
            qkv_bias=True,
            unbiased=unbiased,
            output_bias=True,
            **shared,
        )
        self.self_attn_norm = layer_norm(config, build.at("self_attn_layer_norm"))
        self.cross_attn = CrossAttention(
            build.at("encoder_attn"),
            size,
            max_tokens=encoder_tokens,
            bias=True,
            unbiased=unbiased,
            **shared,
        )
        self.cross_attn_norm = layer_norm(config, build.at("encoder_attn_layer_norm"))
        self.mlp = feed_forward(config, build, config.decoder_ffn_dim)
        self.mlp_norm = layer_norm(config, build.at("final_layer_norm"))

    @property
    def caching_layers(self) -> Sequence[CachingLayer]:
        return [self.self_attn, self.cross_attn]

    def __call__(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:  # [tokens, d_model]
        x = self.self_attn_norm(self.self_attn(Normed(hidden), ctx, residual=None), hidden)
        x = self.cross_attn_norm(self.cross_attn(x, ctx, residual=None), x.x)
        return self.mlp_norm(self.mlp(x, ctx, residual=None), x.x).x


class BartForConditionalGeneration(EncoderDecoderLM):
    """Both stacks and the head share one embedding, and the logits have a bias."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        require(config, "is_encoder_decoder", True)
        require(config, "tie_word_embeddings", True)
        config.num_hidden_layers = config.decoder_layers
        super().__init__(
            config,
            build,
            norm=None,
            embedding_scale=config.d_model**0.5 if config.scale_embedding else 1.0,
            embedding_name="model.shared",
            layers_name="model.decoder.layers",
        )
        self.encoder_positions = BartPositions(config, build.at("model.encoder"))
        self.encoder_layers = [
            BartEncoderLayer(config, build.at(f"model.encoder.layers.{index}"))
            for index in range(config.encoder_layers)
        ]
        self.decoder_positions = BartPositions(config, build.at("model.decoder"))
        self.logits_bias = Parameter("final_logits_bias", 1, config.vocab_size)

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        return BartDecoderLayer(config, build, config.max_position_embeddings)

    def load_weights(self, weights: Weights) -> None:
        bias = self.logits_bias  # which most checkpoints leave out
        zeros = torch.zeros(bias.shape, dtype=weights.dtype, device=weights.device)
        bias.fill(bias.read(weights) if bias.name in weights else zeros)
        super().load_weights(weights)

    def encode(self, inputs: EncoderBatch) -> Tensor:
        assert self.embed_tokens and inputs.token_ids is not None and inputs.positions is not None
        hidden = self.embed_tokens.lookup(inputs.token_ids)
        hidden, ctx = (
            self.encoder_positions(hidden, inputs.positions),
            EncoderContext(inputs.starts),
        )
        for layer in self.encoder_layers:
            hidden = layer(hidden, ctx)
        return hidden

    def run_layers(self, hidden: Tensor, ctx: ForwardContext, caches: Sequence[Tensor]) -> Tensor:
        hidden = self.decoder_positions(hidden, ctx.batch.tokens.positions)
        return super().run_layers(hidden, ctx, caches)

    def head(self, hidden: Tensor) -> Tensor:
        assert self.lm_head
        return self.lm_head(Normed(hidden)).add_(self.logits_bias.data)
