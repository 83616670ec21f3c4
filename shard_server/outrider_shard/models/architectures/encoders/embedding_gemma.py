"""EmbeddingGemma: Gemma 3 with bidirectional attention."""

from typing import Any

from torch import Tensor

from outrider_shard.layers.embedding import VocabParallelEmbedding
from outrider_shard.layers.encoder.attention import EncoderAttention
from outrider_shard.layers.encoder.context import EncoderContext
from outrider_shard.layers.encoder.head import HeadLinear
from outrider_shard.layers.mlp import MLP
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.norm import Normed, RMSNorm
from outrider_shard.layers.rotary import get_rope
from outrider_shard.models.architectures.llama import gated_activation
from outrider_shard.models.config_checks import (
    head_dim_of,
    layer_type_of,
    require,
    sliding_window_of,
)
from outrider_shard.models.encoder import EncoderInput
from outrider_shard.models.native_encoder import EncoderLayer, NativeEncoder


class EmbeddingGemmaLayer(EncoderLayer):
    """A norm comes before each block, and one after it."""

    def __init__(self, config: Any, index: int, build: BuildContext) -> None:
        size, head_dim, attention = config.hidden_size, head_dim_of(config), build.at("self_attn")
        layer_type = layer_type_of(config, index, "sliding_attention")
        span = sliding_window_of(config, index)  # both sides together
        q_norm, k_norm = (_norm(config, attention.at(f"{one}_norm"), head_dim) for one in "qk")
        self.input_norm = _norm(config, build.at("input_layernorm"), size)
        self.self_attn = EncoderAttention(
            attention,
            size,
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            scale=config.query_pre_attn_scalar**-0.5,
            window=None if span is None else span // 2,
            rope=get_rope(build, config, head_dim, layer_type=layer_type),
            qk_norms=(q_norm, k_norm),
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
        )
        self.post_attention_norm = _norm(config, build.at("post_attention_layernorm"), size)
        self.pre_mlp_norm = _norm(config, build.at("pre_feedforward_layernorm"), size)
        activation = gated_activation(config, "hidden_activation")
        self.mlp = MLP(build.at("mlp"), size, config.intermediate_size, activation)
        self.post_mlp_norm = _norm(config, build.at("post_feedforward_layernorm"), size)

    def __call__(self, hidden: Tensor, ctx: EncoderContext) -> Tensor:  # [tokens, hidden_size]
        attended = self.self_attn(self.input_norm(hidden), ctx, residual=None)
        (x,) = self.post_attention_norm.add_to(hidden, Normed(attended), then=[self.pre_mlp_norm])
        self.post_mlp_norm.add_to(hidden, Normed(self.mlp(x, ctx, residual=None)))
        return hidden


class Gemma3TextModel(NativeEncoder):
    """Its classifier reads the last token, as that of the causal model does."""

    head_pooling = "lasttoken"

    def __init__(self, config: Any, build: BuildContext) -> None:
        require(config, "use_bidirectional_attention", True)
        require(config, "attn_logit_softcapping", None)
        build, size = build.at("model"), config.hidden_size
        indices = range(config.num_hidden_layers)
        layers = [EmbeddingGemmaLayer(config, i, build.at(f"layers.{i}")) for i in indices]
        super().__init__(config, layers, hidden_size=size, max_positions=build.max_positions)
        self.embed_tokens = VocabParallelEmbedding(
            build.at("embed_tokens"), config.vocab_size, size, scale=size**0.5
        )
        self.norm = _norm(config, build.at("norm"), size)

    def embed(self, batch: EncoderInput) -> Tensor:
        return self.embed_tokens.lookup(batch.ids)

    def final_norm(self, hidden: Tensor) -> Tensor:
        return self.norm.apply(hidden)

    def make_head(self, config: Any, build: BuildContext) -> HeadLinear:
        return HeadLinear(build.at("score"), config.hidden_size, config.num_labels, bias=False)


def _norm(config: Any, build: BuildContext, size: int) -> RMSNorm:
    return RMSNorm(build, size, config.rms_norm_eps, offset=1.0)
