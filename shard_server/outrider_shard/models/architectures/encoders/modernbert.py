"""ModernBERT: norms before each block, RoPE, a gated MLP, and a window in most layers."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from outrider_shard.layers.embedding import VocabParallelEmbedding
from outrider_shard.layers.encoder.attention import EncoderAttention
from outrider_shard.layers.encoder.context import EncoderContext
from outrider_shard.layers.encoder.head import ClassificationHead, HeadLinear
from outrider_shard.layers.mlp import MLP, Activation
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.norm import LayerNorm, Normed
from outrider_shard.layers.rotary import get_rope
from outrider_shard.models.config_checks import layer_type_of, require
from outrider_shard.models.encoder import EncoderInput
from outrider_shard.models.native_encoder import EncoderLayer, NativeEncoder

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "geglu_exact",
    "gelu_new": "geglu",
    "gelu_pytorch_tanh": "geglu",
    "silu": "swiglu",
}
_HEAD_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "silu": functional.silu,
}


class ModernBertLayer(EncoderLayer):
    """The first has no norm before its attention, since the embeddings end in one."""

    def __init__(self, config: Any, index: int, build: BuildContext) -> None:
        size, heads = config.hidden_size, config.num_attention_heads
        layer_type = layer_type_of(config, index, "sliding_attention")
        self.attention_norm = _norm(config, build.at("attn_norm")) if index else None
        self.self_attn = EncoderAttention(
            build.at("attn"),
            size,
            num_heads=heads,
            window=None if layer_type == "full_attention" else config.local_attention // 2,
            rope=get_rope(build, config, size // heads, layer_type=layer_type),
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qkv_names=("Wqkv",) * 3,
            output_name="Wo",
        )
        self.mlp_norm = _norm(config, build.at("mlp_norm"))
        self.mlp = MLP(
            build.at("mlp"),
            size,
            config.intermediate_size,
            _ACTIVATIONS[config.hidden_activation],
            bias=config.mlp_bias,
            up_names=("Wi", "Wi"),
            down_name="Wo",
        )

    def __call__(self, hidden: Tensor, ctx: EncoderContext) -> Tensor:  # [tokens, hidden_size]
        x = self.attention_norm(hidden) if self.attention_norm else Normed(hidden)
        hidden = self.self_attn(x, ctx, residual=hidden)
        return self.mlp(self.mlp_norm(hidden), ctx, residual=hidden)


class ModernBertModel(NativeEncoder):
    """Also Ettin and mmBERT."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        require(config, "hidden_activation", *_ACTIVATIONS)
        build, size = build.at("model"), config.hidden_size
        indices = range(config.num_hidden_layers)
        layers = [ModernBertLayer(config, index, build.at(f"layers.{index}")) for index in indices]
        super().__init__(config, layers, hidden_size=size, max_positions=build.max_positions)
        self.embed_tokens = VocabParallelEmbedding(
            build.at("embeddings.tok_embeddings"), config.vocab_size, size
        )
        self.embedding_norm = _norm(config, build.at("embeddings.norm"))
        self.norm = _norm(config, build.at("final_norm"))
        self.head_pooling = config.classifier_pooling

    def embed(self, batch: EncoderInput) -> Tensor:
        return self.embedding_norm(self.embed_tokens.lookup(batch.ids)).x

    def final_norm(self, hidden: Tensor) -> Tensor:
        return self.norm(hidden).x

    def make_head(self, config: Any, build: BuildContext) -> ClassificationHead:
        require(config, "classifier_activation", *_HEAD_ACTIVATIONS)
        size = config.hidden_size
        return ClassificationHead(
            HeadLinear(build.at("head.dense"), size, size, bias=config.classifier_bias),
            _HEAD_ACTIVATIONS[config.classifier_activation],
            HeadLinear(build.at("classifier"), size, config.num_labels),
            _norm(config, build.at("head.norm")),
        )


def _norm(config: Any, build: BuildContext) -> LayerNorm:
    return LayerNorm(build, config.hidden_size, config.norm_eps, bias=config.norm_bias)
