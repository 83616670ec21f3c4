"""EAGLE-3: one decoder layer over the next token's embedding and several of the target's states."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.linear import replicated_linear
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.norm import Normed, RMSNorm
from outrider_shard.models.architectures.llama import make_attention, make_mlp
from outrider_shard.models.causal_lm import CausalLM
from outrider_shard.models.config_checks import head_dim_of, require, sliding_window_of
from outrider_shard.models.drafters.base import AutoregressiveHead
from outrider_shard.models.drafters.draft_vocabulary import DraftVocabulary
from outrider_shard.models.drafters.head_config import (
    RawConfig,
    check_all_read,
    check_depths,
    check_sizes,
    layer_config,
    without_nulls,
)
from outrider_shard.models.drafters.kinds import HeadKind
from outrider_shard.models.model import ModelOutput
from outrider_shard.models.source import ModelSource
from outrider_shard.weights.readers import RandomWeights, Weights

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


class Eagle3Head(AutoregressiveHead):
    """In the layouts of the EAGLE authors, SpecForge and speculators."""

    kind = HeadKind.EAGLE3

    def __init__(
        self, target: CausalLM, build: BuildContext, source: ModelSource, target_config: Any
    ) -> None:
        super().__init__(target)
        raw, checkpoint = source.raw_config, source.checkpoint(build.dtype)
        stored = checkpoint or RandomWeights(build.device, build.dtype)
        build = replace(build, fp8_cache=None)  # the range of the target's states is unknown
        config, raw = layer_config(raw), without_nulls(raw.get("eagle_config"), raw)
        # A second layer's KV would need the first one's attention after every pass of the target.
        require(config, "num_hidden_layers", 1)
        for name, usual in (("use_aux_hidden_state", True), ("parallel_drafting", False)):
            if raw.get(name, usual) != usual:
                raise UnsupportedError(f"config.json sets {name} to {raw[name]!r}")
        width, eps = config.hidden_size, config.rms_norm_eps
        target_width = raw.get("target_hidden_size") or width
        check_sizes(target, config.vocab_size, target_width)
        self._depths = _depths(raw, len(target.layer_names))
        check_depths(target, self._depths)
        self.aux_layers, self.feature_size = sorted(set(self._depths)), width

        count, joined = len(self._depths), len(self._depths) * target_width
        self.fc_norm = [
            RMSNorm(build.at(f"fc_norm.{index}"), target_width, eps)
            for index in range(count if raw.get("fc_norm") else 0)
        ]
        has_input_norm = raw.get("norm_before_fc")
        self.input_norm = RMSNorm(build.at("input_norm"), joined, eps) if has_input_norm else None
        self.fc = replicated_linear(build, "fc", joined, width)

        layer = build.at("layers.0" if "layers.0.hidden_norm.weight" in stored else "midlayer")
        self.input_layernorm = RMSNorm(layer.at("input_layernorm"), width, eps)
        self.hidden_norm = RMSNorm(layer.at("hidden_norm"), width, eps)
        self.self_attn = make_attention(
            config,
            layer,
            input_size=2 * width,
            bias=config.attention_bias,
            sliding_window=sliding_window_of(config, 0),
            **_head_norms(config, layer.at("self_attn"), stored),
        )
        self.post_attention_layernorm = RMSNorm(layer.at("post_attention_layernorm"), width, eps)
        self.mlp = make_mlp(config, layer, bias=config.mlp_bias)
        self.norm = RMSNorm(build.at("norm"), width, eps)
        self.vocabulary = DraftVocabulary(config, build, target, stored, scales_as_target=False)
        self._norm_before_residual = bool(raw.get("norm_before_residual"))
        self._norm_output = bool(raw.get("norm_output"))

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        check_all_read(weights)
        self.caches = [self.self_attn.cache]

    def features(self, output: ModelOutput) -> Tensor:
        parts = [output.aux_hidden[self.aux_layers.index(depth)] for depth in self._depths]
        if self.fc_norm:
            parts = [norm.apply(x) for x, norm in zip(parts, self.fc_norm, strict=True)]
        joined = torch.cat(parts, 1)
        return self.fc(self.input_norm(joined) if self.input_norm else Normed(joined))

    def write_kv(self, features: Tensor, ctx: ForwardContext) -> None:
        normed = self.hidden_norm.apply(features)
        self.self_attn.write_kv(self._with_embedding(normed, ctx), ctx)

    def step(self, features: Tensor, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        normed = self.hidden_norm.apply(features)
        hidden = normed if self._norm_before_residual else features
        hidden = self.self_attn(self._with_embedding(normed, ctx), ctx, residual=hidden)
        hidden = self.mlp(self.post_attention_layernorm(hidden), ctx, residual=hidden)
        logits = self.vocabulary.logits(self.norm(hidden))
        return self.norm.apply(hidden) if self._norm_output else hidden, logits

    def token_ids(self) -> Tensor | None:
        return self.vocabulary.token_ids

    def _with_embedding(self, normed: Tensor, ctx: ForwardContext) -> Normed:  # [tokens, 2 * width]
        embedded = self.input_layernorm.apply(self.vocabulary.embed(ctx.batch.tokens))
        return Normed(torch.cat([embedded, normed], 1))


def _depths(raw: RawConfig, target_layers: int) -> list[int]:
    """SpecForge's `eagle_config` names layers by their outputs, and speculators by their inputs."""
    if outputs := (raw.get("eagle_config") or {}).get(_LAYER_IDS):
        return [layer + 1 for layer in outputs]
    return list(raw.get(_LAYER_IDS) or (2, target_layers // 2, target_layers - 3))


def _head_norms(config: Any, build: BuildContext, stored: Weights) -> dict[str, RMSNorm]:
    """By the weights: SpecForge's layer has none, whatever its config's model_type."""
    names = ("q_norm", "k_norm") if build.name("q_norm.weight") in stored else ()
    return {n: RMSNorm(build.at(n), head_dim_of(config), config.rms_norm_eps) for n in names}
