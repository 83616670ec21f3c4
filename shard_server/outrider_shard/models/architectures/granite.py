"""Granite 3, and the models of Granite 4 that have neither Mamba layers nor experts."""

from typing import Any

from outrider_shard.layers.attention import SelfAttention
from outrider_shard.layers.mlp import MLP
from outrider_shard.layers.module import BuildContext
from outrider_shard.models.architectures import llama
from outrider_shard.models.causal_lm import DecoderLayer
from outrider_shard.models.config_checks import layer_type_of, require


class GraniteForCausalLM(llama.LlamaForCausalLM):
    """Llama with multipliers for the embeddings, attention scores, residual branches and logits."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        super().__init__(
            config,
            build,
            embedding_scale=config.embedding_multiplier,
            logit_scale=1 / config.logits_scaling,
        )

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        mlp = llama.make_mlp(
            config, build, bias=config.mlp_bias, output_scale=config.residual_multiplier
        )
        return llama.LlamaDecoderLayer(config, build, _attention(config, build), mlp)


class GraniteMoeHybridForCausalLM(GraniteForCausalLM):
    """Granite 4, whose dense models have only the shared MLP."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        require(config, "num_local_experts", 0)
        require(config, "position_embedding_type", "rope")
        layer_type_of(config, index)  # refuses Mamba
        mlp = MLP(
            build.at("shared_mlp"),
            config.hidden_size,
            config.shared_intermediate_size,
            llama.gated_activation(config),
            output_scale=config.residual_multiplier,
            up_names=("input_linear",) * 2,
            down_name="output_linear",
        )
        return llama.LlamaDecoderLayer(config, build, _attention(config, build), mlp)


def _attention(config: Any, build: BuildContext) -> SelfAttention:
    return llama.make_attention(
        config,
        build,
        scale=config.attention_multiplier,
        bias=config.attention_bias,
        output_scale=config.residual_multiplier,
    )
