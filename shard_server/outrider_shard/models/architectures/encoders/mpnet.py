"""MPNet: a RoBERTa without token types, whose layers share a bias by relative position."""

from typing import Any

from outrider_shard.layers.encoder.head import ClassificationHead
from outrider_shard.layers.encoder.relative_bias import RelativePositionBias
from outrider_shard.layers.module import BuildContext
from outrider_shard.models.architectures.encoders import bert
from outrider_shard.models.config_checks import require

# transformers has these in its code, whatever the config says.
_PADDING_ID, _BUCKETS, _MAX_DISTANCE = 1, 32, 128


class MPNetModel(bert.PostNormEncoder):
    """As all-mpnet-base-v2."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        require(config, "relative_attention_num_buckets", _BUCKETS)
        build = build.at("mpnet")
        self.relative_bias = RelativePositionBias(
            build.at("encoder.relative_attention_bias"),
            config.num_attention_heads,
            num_buckets=_BUCKETS,
            max_distance=_MAX_DISTANCE,
        )
        names = (f"encoder.layer.{index}" for index in range(config.num_hidden_layers))
        layers = [self._make_layer(config, build.at(name)) for name in names]
        embeddings = bert.make_embeddings(config, build, padding_id=_PADDING_ID)
        super().__init__(config, embeddings, layers)

    def make_head(self, config: Any, build: BuildContext) -> ClassificationHead:
        return bert.tanh_head(config, build.at("classifier.dense"), build.at("classifier.out_proj"))

    def _make_layer(self, config: Any, build: BuildContext) -> bert.PostNormLayer:
        sizes, names = (config.hidden_size, config.num_attention_heads), ("q", "k", "v", "o")
        self_attn = bert.make_attention(
            build.at("attention.attn"), *sizes, names, relative_bias=self.relative_bias
        )
        return bert.make_layer(config, build, self_attn, "attention.LayerNorm")
