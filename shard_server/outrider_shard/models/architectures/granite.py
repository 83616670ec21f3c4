"""Granite 3 and 4: dense, with experts, and with Mamba2 layers."""

from typing import Any

from outrider_kernels.ops import TopKRouting
from outrider_shard.layers.attention import SelfAttention
from outrider_shard.layers.mlp import MLP
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.moe import FusedMoE, MoELayout
from outrider_shard.layers.norm import RMSNorm
from outrider_shard.models.architectures import llama
from outrider_shard.models.architectures.state_space import jamba
from outrider_shard.models.architectures.state_space.block import Mixer, MixerBlock
from outrider_shard.models.causal_lm import DecoderLayer
from outrider_shard.models.config_checks import layer_type_of, require

# From the layer, since the shared expert lies beside the routed ones' module.
_MOE_LAYOUT = MoELayout(
    router="block_sparse_moe.router.layer",
    stacks=("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
    shared="shared_mlp",
    shared_projections=("input_linear", "input_linear", "output_linear"),
)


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


class GraniteMoeForCausalLM(GraniteForCausalLM):
    """Granite 3's models with experts."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        moe = _moe(config, build, None)
        return llama.LlamaDecoderLayer(config, build, _attention(config, build), moe)


class GraniteMoeSharedForCausalLM(GraniteForCausalLM):
    """The same, perhaps with a shared expert."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        moe = _moe(config, build, config.shared_intermediate_size or None)
        return llama.LlamaDecoderLayer(config, build, _attention(config, build), moe)


class GraniteMoeHybridForCausalLM(GraniteForCausalLM):
    """Granite 4. A layer has attention or Mamba2, and without experts only the shared MLP."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        mixer: Mixer
        if layer_type_of(config, index, "linear_attention") == "linear_attention":
            mixer = jamba.make_mamba2(config, build, output_scale=config.residual_multiplier)
        elif config.position_embedding_type == "rope":
            mixer = _attention(config, build)
        else:
            mixer = _attention(config, build, rope=None)
        mlp: MLP | FusedMoE
        if config.num_local_experts:
            mlp = _moe(config, build, config.shared_intermediate_size)
        else:
            mlp = MLP(
                build.at("shared_mlp"),
                config.hidden_size,
                config.shared_intermediate_size,
                llama.gated_activation(config),
                output_scale=config.residual_multiplier,
                up_names=("input_linear",) * 2,
                down_name="output_linear",
            )
        first, second = (
            RMSNorm(build.at(name), config.hidden_size, config.rms_norm_eps)
            for name in ("input_layernorm", "post_attention_layernorm")
        )
        return MixerBlock(first, mixer, second, mlp)


def _attention(config: Any, build: BuildContext, **options: Any) -> SelfAttention:
    return llama.make_attention(
        config,
        build,
        scale=config.attention_multiplier,
        bias=config.attention_bias,
        output_scale=config.residual_multiplier,
        **options,
    )


def _moe(config: Any, build: BuildContext, shared_width: int | None) -> FusedMoE:
    require(config, "hidden_act", "silu", "swish")
    return FusedMoE(
        build,
        config.hidden_size,
        config.intermediate_size,
        num_experts=config.num_local_experts,
        routing=TopKRouting(config.num_experts_per_tok, renormalize=True, gates_shared=False),
        shared_intermediate_size=shared_width,
        output_scale=config.residual_multiplier,
        layout=_MOE_LAYOUT,
    )
