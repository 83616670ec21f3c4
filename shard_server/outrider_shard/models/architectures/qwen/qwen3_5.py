"""Qwen3.5 and Qwen3-Next: hybrids of Gated DeltaNet layers and gated attention."""

from typing import Any

from torch import Tensor

from outrider_shard.errors import UnsupportedError
from outrider_shard.layers import mrope
from outrider_shard.layers.attention import SelfAttention
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.linear_attention import GatedDeltaNet
from outrider_shard.layers.mlp import MLP
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.moe import FusedMoE
from outrider_shard.layers.norm import RMSNorm
from outrider_shard.layers.rotary import RotaryEmbedding
from outrider_shard.models.architectures import llama
from outrider_shard.models.architectures.qwen import qwen2
from outrider_shard.models.causal_lm import CausalLM, DecoderLayer
from outrider_shard.models.config_checks import head_dim_of, layer_type_of, require


class Qwen3_5DecoderLayer(DecoderLayer):
    """Linear or full attention, and then the MLP or the experts."""

    input_layernorm: RMSNorm

    def __init__(
        self,
        config: Any,
        index: int,
        build: BuildContext,
        mlp: MLP | FusedMoE,
        *,
        interleaved: bool = False,
    ) -> None:
        self.input_layernorm = _norm(config, build.at("input_layernorm"))
        if layer_type_of(config, index, "linear_attention") == "linear_attention":
            self.self_attn = gated_delta_net(config, build, interleaved=interleaved)
        else:
            self.self_attn = gated_attention(config, build)
        self.post_attention_layernorm = _norm(config, build.at("post_attention_layernorm"))
        self.mlp = mlp

    def __call__(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:  # [tokens, hidden_size]
        hidden = self.self_attn(self.input_layernorm(hidden), ctx, residual=hidden)
        return self.mlp(self.post_attention_layernorm(hidden), ctx, residual=hidden)


class Qwen3_5ForCausalLM(CausalLM):
    """Dense Qwen3.5: gated delta net layers, and at least one of full attention."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        require(config, "hidden_act", "silu", "swish")
        require(config, "linear_conv_kernel_dim", 4)
        if "full_attention" not in config.layer_types:
            raise UnsupportedError("config.json has no layer of type full_attention")
        super().__init__(config, build, norm=_norm(config, build.at("model.norm")))
        self._config = config

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        return Qwen3_5DecoderLayer(config, index, build, llama.make_mlp(config, build))

    def check_vision(self, raw_vision_config: dict[str, Any]) -> None:
        mrope.check_scaling(self._config)


class Qwen3_5MoeForCausalLM(Qwen3_5ForCausalLM):
    """Every layer has routed experts and a shared one."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        experts = qwen2.make_experts(config, build, renormalize=True)
        return Qwen3_5DecoderLayer(config, index, build, experts)


class Qwen3NextForCausalLM(Qwen3_5ForCausalLM):
    """Some layers may be dense, and the linear attention's projections are stored interleaved."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        mlp = qwen2.make_feed_forward(config, index, build)
        return Qwen3_5DecoderLayer(config, index, build, mlp, interleaved=True)


def gated_delta_net(config: Any, build: BuildContext, **options: Any) -> GatedDeltaNet:
    return GatedDeltaNet(
        build.at("linear_attn"),
        config.hidden_size,
        num_key_heads=config.linear_num_key_heads,
        num_value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        eps=config.rms_norm_eps,
        **options,
    )


def gated_attention(config: Any, build: BuildContext) -> SelfAttention:
    head_dim = head_dim_of(config)
    return llama.make_attention(
        config,
        build,
        rope=make_rope(config, build),
        bias=config.attention_bias,
        q_norm=_norm(config, build.at("self_attn.q_norm"), head_dim),
        k_norm=_norm(config, build.at("self_attn.k_norm"), head_dim),
        output_gate="q_proj",
    )


def make_rope(config: Any, build: BuildContext) -> RotaryEmbedding:
    factor = config.rope_parameters.get("partial_rotary_factor", 1.0)
    return mrope.interleaved_mrope(build, config, head_dim_of(config), (11, 11, 10), factor)


def _norm(config: Any, build: BuildContext, size: int | None = None) -> RMSNorm:
    return RMSNorm(build, size or config.hidden_size, config.rms_norm_eps, offset=1.0)
