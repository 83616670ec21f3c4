"""BERT, and what its relatives share: learned positions, and a LayerNorm after each block."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.encoder.attention import EncoderAttention
from outrider_shard.layers.encoder.context import EncoderContext
from outrider_shard.layers.encoder.embedding import LearnedEmbeddings
from outrider_shard.layers.encoder.head import ClassificationHead, HeadLinear
from outrider_shard.layers.mlp import MLP, Activation
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.norm import LayerNorm, Normed
from outrider_shard.models.config_checks import require
from outrider_shard.models.encoder import EncoderInput
from outrider_shard.models.native_encoder import EncoderLayer, NativeEncoder

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


class PostNormLayer(EncoderLayer):
    """Attention and then an MLP. A LayerNorm follows each, with the residual add fused into it."""

    def __init__(
        self, self_attn: EncoderAttention, attention_norm: LayerNorm, mlp: MLP, mlp_norm: LayerNorm
    ) -> None:
        self.self_attn, self.attention_norm = self_attn, attention_norm
        self.mlp, self.mlp_norm = mlp, mlp_norm

    def __call__(self, hidden: Tensor, ctx: EncoderContext) -> Tensor:  # [tokens, hidden_size]
        x = self.attention_norm(self.self_attn(Normed(hidden), ctx, residual=None), hidden)
        return self.mlp_norm(self.mlp(x, ctx, residual=None), x.x).x


class PostNormEncoder(NativeEncoder):
    """Its longest sequence is what its table of positions holds."""

    fits_float16 = True

    def __init__(
        self, config: Any, embeddings: LearnedEmbeddings, layers: Sequence[EncoderLayer]
    ) -> None:
        size = embeddings.positions.shape[1]
        super().__init__(config, layers, hidden_size=size, max_positions=embeddings.max_positions)
        self.embeddings = embeddings
        self.token_types = embeddings.types.shape[0] if embeddings.types else 0

    def embed(self, batch: EncoderInput) -> Tensor:
        return self.embeddings(batch.ids, batch.positions, batch.token_types)


class BertModel(PostNormEncoder):
    """Also MiniLM, E5, BGE and GTE, which are BERTs."""

    def __init__(
        self, config: Any, build: BuildContext, name: str = "bert", padding_id: int | None = None
    ) -> None:
        require(config, "is_decoder", False)
        require(config, "add_cross_attention", False)
        if (kind := getattr(config, "position_embedding_type", None)) not in (None, "absolute"):
            raise UnsupportedError(f"config.json sets position_embedding_type to {kind!r}")
        build = build.at(name)
        embeddings = make_embeddings(
            config, build, token_types=config.type_vocab_size, padding_id=padding_id
        )
        indices = range(config.num_hidden_layers)
        layers = [_make_layer(config, build.at(f"encoder.layer.{index}")) for index in indices]
        super().__init__(config, embeddings, layers)

    def make_head(self, config: Any, build: BuildContext) -> ClassificationHead:
        return tanh_head(config, build.at("bert.pooler.dense"), build.at("classifier"))


def make_embeddings(config: Any, build: BuildContext, **options: Any) -> LearnedEmbeddings:
    sizes = config.vocab_size, config.hidden_size, config.layer_norm_eps
    positions = config.max_position_embeddings
    return LearnedEmbeddings(build.at("embeddings"), *sizes, positions=positions, **options)


def make_attention(
    build: BuildContext, size: int, heads: int, names: Sequence[str], **options: Any
) -> EncoderAttention:
    """`names` are those of the projections of queries, keys, values and the output."""
    return EncoderAttention(
        build,
        size,
        num_heads=heads,
        qkv_bias=True,
        output_bias=True,
        qkv_names=names[:3],
        output_name=names[3],
        **options,
    )


def make_layer(
    config: Any, build: BuildContext, self_attn: EncoderAttention, attention_norm_name: str
) -> PostNormLayer:
    size, eps = config.hidden_size, config.layer_norm_eps
    mlp = MLP(
        build,
        size,
        config.intermediate_size,
        activation_of(config, "hidden_act"),
        bias=True,
        up_names=("intermediate.dense",),
        down_name="output.dense",
    )
    attention_norm = LayerNorm(build.at(attention_norm_name), size, eps)
    mlp_norm = LayerNorm(build.at("output.LayerNorm"), size, eps)
    return PostNormLayer(self_attn, attention_norm, mlp, mlp_norm)


def activation_of(config: Any, setting: str) -> Activation:
    require(config, setting, *_ACTIVATIONS)
    return _ACTIVATIONS[getattr(config, setting)]


def tanh_head(config: Any, dense: BuildContext, classifier: BuildContext) -> ClassificationHead:
    size = config.hidden_size
    scores = HeadLinear(classifier, size, config.num_labels)
    return ClassificationHead(HeadLinear(dense, size, size), torch.tanh, scores)


def _make_layer(config: Any, build: BuildContext) -> PostNormLayer:
    names = ("self.query", "self.key", "self.value", "output.dense")
    sizes = config.hidden_size, config.num_attention_heads
    self_attn = make_attention(build.at("attention"), *sizes, names)
    return make_layer(config, build, self_attn, "attention.output.LayerNorm")
