"""DistilBERT: a BERT without token types, under other names."""

from typing import Any

import torch

from outrider_shard.layers.encoder.embedding import LearnedEmbeddings
from outrider_shard.layers.encoder.head import ClassificationHead, HeadLinear
from outrider_shard.layers.mlp import MLP
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.norm import LayerNorm
from outrider_shard.models.architectures.encoders import bert

_EPS = 1e-12


class DistilBertModel(bert.PostNormEncoder):
    """Sinusoidal positions are stored as learned ones are."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        build = build.at("distilbert")
        sizes, positions = (config.vocab_size, config.dim), config.max_position_embeddings
        embeddings = LearnedEmbeddings(build.at("embeddings"), *sizes, _EPS, positions=positions)
        indices = range(config.n_layers)
        layers = [_make_layer(config, build.at(f"transformer.layer.{index}")) for index in indices]
        super().__init__(config, embeddings, layers)

    def make_head(self, config: Any, build: BuildContext) -> ClassificationHead:
        dense = HeadLinear(build.at("pre_classifier"), config.dim, config.dim)
        classifier = HeadLinear(build.at("classifier"), config.dim, config.num_labels)
        return ClassificationHead(dense, torch.relu, classifier)


def _make_layer(config: Any, build: BuildContext) -> bert.PostNormLayer:
    size, names = config.dim, ("q_lin", "k_lin", "v_lin", "out_lin")
    mlp = MLP(
        build.at("ffn"),
        size,
        config.hidden_dim,
        bert.activation_of(config, "activation"),
        bias=True,
        up_names=("lin1",),
        down_name="lin2",
    )
    return bert.PostNormLayer(
        bert.make_attention(build.at("attention"), size, config.n_heads, names),
        LayerNorm(build.at("sa_layer_norm"), size, _EPS),
        mlp,
        LayerNorm(build.at("output_layer_norm"), size, _EPS),
    )
