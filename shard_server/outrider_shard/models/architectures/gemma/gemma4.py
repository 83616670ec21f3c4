"""The text model of Gemma 4, in all sizes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from outrider_runtime.errors import StartupError
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.layers.attention import SelfAttention
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.mlp import MLP
from outrider_shard.layers.module import BuildContext, Module, Parameter
from outrider_shard.layers.moe import Activation, FusedMoE, MoELayout, TopKRouting
from outrider_shard.layers.norm import Normed, RMSNorm
from outrider_shard.layers.rotary import get_rope
from outrider_shard.models.architectures.gemma.per_layer_embeddings import (
    PerLayerEmbedding,
    PerLayerInput,
)
from outrider_shard.models.architectures.gemma.shared_kv import SharedKVAttention
from outrider_shard.models.causal_lm import DecoderLayer
from outrider_shard.models.config_checks import layer_type_of, require, sliding_window_of
from outrider_shard.models.sandwich_lm import SandwichLayer, SandwichLM
from outrider_shard.weights.readers import Weights


class Gemma4Experts(Module):
    """The experts beside a layer's MLP, and the norms that come with them."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        size, eps = config.hidden_size, config.rms_norm_eps
        self.input_norm = _norm(config, build.at("pre_feedforward_layernorm_2"))
        router = build.at("router")
        self.router_norm = RMSNorm(router, size, eps, scale=size**-0.5, weight_name="scale")
        self.moe = FusedMoE(
            build,
            size,
            config.moe_intermediate_size,
            num_experts=config.num_experts,
            routing=TopKRouting(config.top_k_experts, renormalize=True),
            activation=Activation("gelu_tanh"),
            layout=MoELayout(router="router.proj", expert_scales="router.per_expert_scale"),
        )
        self.mlp_output_norm = _norm(config, build.at("post_feedforward_layernorm_1"))
        self.output_norm = _norm(config, build.at("post_feedforward_layernorm_2"))


class Gemma4DecoderLayer(SandwichLayer):
    """Attention, the MLP and any experts, any per-layer input, and then a scalar on the sum."""

    def __init__(
        self,
        config: Any,
        build: BuildContext,
        self_attn: SelfAttention,
        mlp: MLP,
        experts: Gemma4Experts | None,
        per_layer_input: PerLayerInput | None,
    ) -> None:
        super().__init__(config, build, self_attn, mlp)
        self.experts, self.per_layer_input = experts, per_layer_input
        self.layer_scalar = Parameter(build.name("layer_scalar"), 1)

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        self.layer_scalar.fill(self.layer_scalar.read(weights))

    def __call__(  # type: ignore[override]
        self, hidden: Tensor, x: Normed, ctx: ForwardContext, next_norms: Sequence[RMSNorm]
    ) -> tuple[Tensor, list[Normed]]:
        attended = Normed(self.self_attn(x, ctx, residual=None))
        hidden = ctx.prune(hidden)
        if experts := self.experts:
            norms = [self.pre_mlp_norm, experts.input_norm, experts.router_norm]
            x, routed, scored = self.post_attention_norm.add_to(hidden, attended, then=norms)
            branches = [
                experts.mlp_output_norm(self.mlp(x, ctx, residual=None)),
                experts.output_norm(experts.moe(routed, ctx, residual=None, router_input=scored)),
            ]
        else:
            (x,) = self.post_attention_norm.add_to(hidden, attended, then=[self.pre_mlp_norm])
            branches = [Normed(self.mlp(x, ctx, residual=None))]
        last_norm = self.post_mlp_norm
        if block := self.per_layer_input:
            last_norm.add_to(hidden, *branches)
            last_norm, branches = block.post_norm, [Normed(block(hidden, ctx))]
        scale = self.layer_scalar.data
        return hidden, last_norm.add_to(hidden, *branches, scale=scale, then=next_norms)


class Gemma4ForCausalLM(SandwichLM):
    """Its last `num_kv_shared_layers` attend to the cache of the last other layer of their type."""

    per_layer_settings = frozenset({"head_dim", "num_key_value_heads"})
    _full_layers_are_causal = True  # an image's tokens see each other only in sliding layers

    def __init__(self, config: Any, build: BuildContext) -> None:
        require(config, "use_bidirectional_attention", None, "vision")
        require(config, "hidden_activation", "gelu_pytorch_tanh", "gelu_new")
        count = config.num_hidden_layers
        self._kv_sources = _kv_sources(config)
        self._attentions: list[SelfAttention] = []
        # The unified model's config has neither per-layer embeddings nor experts.
        self._input_width = getattr(config, "hidden_size_per_layer_input", 0)
        self._has_experts = getattr(config, "enable_moe_block", False)
        self._residual_width, self._is_last_stage = config.hidden_size, build.ranks.is_last_pp_rank
        super().__init__(
            config,
            build,
            norm=_norm(config, build.at("model.norm")),
            stage_width=config.hidden_size + count * self._input_width,
            embedding_scale=config.hidden_size**0.5,
            logit_softcap=config.final_logit_softcapping,
        )
        self.per_layer_embedding = None
        if self._input_width:
            embedding = PerLayerEmbedding(config, build.at("model"))
            self.weight_count += math.prod(embedding.embedding.weight.shape)
            if self.embed_tokens:
                self.per_layer_embedding = embedding
            else:
                self.other_stage_prefixes.append(embedding.projection.slices[0].name)
        start = self.layer_indices.start
        self._cache_indices = [self._kv_sources[index] - start for index in self.layer_indices]
        self._pruning_layer = self._layers[max(self._cache_indices)]

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        shares_kv = self._kv_sources[index] != index
        source = self._attentions[self._kv_sources[index]] if shares_kv else None
        is_full = sliding_window_of(config, index) is None
        is_causal = is_full and self._full_layers_are_causal
        attention = make_attention(config, index, build, source, always_causal=is_causal)
        self._attentions.append(attention)
        width = config.intermediate_size * (2 if config.use_double_wide_mlp and shares_kv else 1)
        return Gemma4DecoderLayer(
            config,
            build,
            attention,
            MLP(build.at("mlp"), config.hidden_size, width, "geglu"),
            Gemma4Experts(config, build) if self._has_experts else None,
            PerLayerInput(config, index, build) if self._input_width else None,
        )

    def stage_layers(self, ranks: ParallelState, count: int) -> range:
        """The last stage has every layer from the first whose cache is shared."""
        shared = (source for index, source in enumerate(self._kv_sources) if source != index)
        first, earlier_stages = min(shared, default=count), ranks.pp_size - 1
        if replace(ranks, pp_rank=earlier_stages).pp_layers(count).start <= first:
            return ranks.pp_layers(count)
        if first < earlier_stages:
            raise StartupError(
                f"layers {first} to {count - 1} share keys and values, so they must be in one "
                f"stage; lower --pipeline-parallel-size to {first + 1}"
            )
        if ranks.is_last_pp_rank:
            return range(first, count)
        return replace(ranks, pp_size=earlier_stages).pp_layers(first)

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        self.caches = self.caches[: max(self._cache_indices) + 1]

    def run_layers(self, hidden: Tensor, ctx: ForwardContext, caches: Sequence[Tensor]) -> Tensor:
        """A stage hands on the per-layer inputs after the hidden state."""
        if self.per_layer_embedding:
            ctx.per_layer_inputs = self.per_layer_embedding(hidden, ctx)
        elif self._input_width:
            ctx.per_layer_inputs = hidden[:, self._residual_width :]
            hidden = hidden[:, : self._residual_width].contiguous()
        hidden = super().run_layers(hidden, ctx, [caches[index] for index in self._cache_indices])
        if self._input_width and not self._is_last_stage:
            return torch.cat([hidden, ctx.per_layer_inputs], 1)
        return hidden


class Gemma4UnifiedForCausalLM(Gemma4ForCausalLM):
    """The dense text model of the size that has no vision or audio tower."""

    _full_layers_are_causal = False  # as in the forward pass of transformers


def _kv_sources(config: Any) -> list[int]:
    """For each layer, the one whose cache it attends to."""
    types, shared = config.layer_types[: config.num_hidden_layers], config.num_kv_shared_layers
    own = range(len(types) - shared)
    last_of_type = {types[index]: index for index in own} if shared >= 0 else {}
    if last_of_type.keys() != set(types):
        raise ValueError(f"its {shared} layers with shared KV have no layer of their type to share")
    return [*own, *(last_of_type[name] for name in types[len(own) :])]


def make_attention(
    config: Any,
    index: int,
    build: BuildContext,
    source: SelfAttention | None,
    *,
    always_causal: bool = False,
) -> SelfAttention:
    """Layers without a window have wider heads, and may take their values from their keys."""
    layer, window = config.per_layer_config[index], sliding_window_of(config, index)
    layer_type, build = layer_type_of(config, index, "sliding_attention"), build.at("self_attn")
    options = {
        "num_heads": config.num_attention_heads,
        "num_kv_heads": layer.num_key_value_heads,
        "head_dim": layer.head_dim,
        "rope": get_rope(build, layer, layer.head_dim, layer_type=layer_type),
        "scale": 1.0,
        "sliding_window": window,
        "always_causal": always_causal,
        "qkv_bias": config.attention_bias,
        "output_bias": config.attention_bias,
        "q_norm": _norm(config, build.at("q_norm"), layer.head_dim),
    }
    if source:
        return SharedKVAttention(build, config.hidden_size, source, **options)
    values_are_keys = config.attention_k_eq_v and not window
    return SelfAttention(
        build,
        config.hidden_size,
        k_norm=_norm(config, build.at("k_norm"), layer.head_dim),
        norms_values=True,
        qkv_names=("q_proj", "k_proj") if values_are_keys else ("q_proj", "k_proj", "v_proj"),
        **options,
    )


def _norm(config: Any, build: BuildContext, size: int | None = None) -> RMSNorm:
    return RMSNorm(build, size or config.hidden_size, config.rms_norm_eps)
