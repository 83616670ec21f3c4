"""Llama 4's text model: chunked attention with RoPE, full attention without, and top-1 experts."""

from typing import Any

import torch

from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.attention import SelfAttention
from outrider_shard.layers.forward_context import PositionFunction
from outrider_shard.layers.mlp import MLP
from outrider_shard.layers.module import BuildContext, check_positive
from outrider_shard.layers.moe import FusedMoE, MoELayout, TopKRouting
from outrider_shard.layers.norm import RMSNorm
from outrider_shard.layers.rotary import get_rope
from outrider_shard.models.architectures import llama
from outrider_shard.models.causal_lm import DecoderLayer
from outrider_shard.models.config_checks import head_dim_of, layer_type_of, require


class Llama4ForCausalLM(llama.LlamaForCausalLM):
    """Scout has experts in every layer, and Maverick in every other one."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        require(config, "hidden_act", "silu", "swish")
        self._temperature = _temperature(config, build)
        super().__init__(config, build)

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        attention = self._attention(config, index, build)
        feed_forward = _feed_forward(config, index, build.at("feed_forward"))
        return llama.LlamaDecoderLayer(config, build, attention, feed_forward)

    def _attention(self, config: Any, index: int, build: BuildContext) -> SelfAttention:
        options: dict[str, Any] = {"rope": None, "query_scale": self._temperature}
        if config.no_rope_layers[index]:  # despite its name, 0 means none
            options = {"rope": get_rope(build, config, head_dim_of(config), interleaved=True)}
            if config.use_qk_norm:
                options |= {name: _qk_norm(config, build) for name in ("q_norm", "k_norm")}
        if layer_type_of(config, index, "chunked_attention") == "chunked_attention":
            if config.attention_chunk_size is None:
                raise ValueError("it has chunked layers and no attention_chunk_size")
            options |= {"sliding_window": config.attention_chunk_size, "chunked": True}
        return llama.make_attention(config, build, bias=config.attention_bias, **options)


def _qk_norm(config: Any, build: BuildContext) -> RMSNorm:
    """transformers norms after RoPE. Before is the same, as long as RoPE only rotates."""
    if (kind := config.rope_parameters["rope_type"]) in ("yarn", "longrope"):
        raise UnsupportedError(f"config.json sets use_qk_norm with the RoPE type {kind!r}")
    return RMSNorm(build, head_dim_of(config), config.rms_norm_eps, weight_name=None)


def _temperature(config: Any, build: BuildContext) -> PositionFunction | None:
    """For queries without RoPE: 1 + attn_scale * log(1 + floor((position + 1) / floor_scale))."""
    step, strength = config.floor_scale, config.attn_scale
    if not config.attn_temperature_tuning or build.max_positions < step:
        return None
    check_positive(floor_scale=step)
    floors = torch.arange(build.max_positions // step + 2, device=build.device)
    scales = (1 + strength * floors.float().log1p())[:, None, None]
    return lambda tokens: scales[(tokens.positions + 1) // step]


def _feed_forward(config: Any, index: int, build: BuildContext) -> MLP | FusedMoE:
    if index not in config.moe_layers:
        return MLP(build, config.hidden_size, config.intermediate_size_mlp, "swiglu")
    routing = TopKRouting(
        config.num_experts_per_tok,
        renormalize=False,
        scoring="sigmoid",
        gates_shared=False,
        weighs_inputs=True,
    )
    return FusedMoE(
        build,
        config.hidden_size,
        config.intermediate_size,
        num_experts=config.num_local_experts,
        routing=routing,
        shared_intermediate_size=config.intermediate_size,
        layout=MoELayout(router="router", transposed=True),
    )
