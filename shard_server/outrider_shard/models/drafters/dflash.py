"""DFlash: a few Qwen3 layers draft a whole block in one pass over the last token and masks.

In every layer, the keys and values before the block come from the target's hidden states.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.attention import SelfAttention
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.linear import replicated_linear
from outrider_shard.layers.module import BuildContext, check_positive
from outrider_shard.layers.norm import Normed, RMSNorm
from outrider_shard.models.architectures.llama import LlamaDecoderLayer, make_attention, make_mlp
from outrider_shard.models.causal_lm import CausalLM
from outrider_shard.models.config_checks import head_dim_of, sliding_window_of
from outrider_shard.models.drafters.base import Attends, DraftHead, Proposal
from outrider_shard.models.drafters.draft_vocabulary import DraftVocabulary
from outrider_shard.models.drafters.head_config import (
    RawConfig,
    check_all_read,
    check_depths,
    check_sizes,
    is_speculators,
    layer_config,
    made_for_another,
    without_nulls,
)
from outrider_shard.models.drafters.kinds import HeadKind
from outrider_shard.models.model import ModelOutput
from outrider_shard.models.source import ModelSource
from outrider_shard.weights.readers import RandomWeights, Weights


class DFlashHead(DraftHead):
    """In the layouts of z-lab, which SpecForge writes too, and of speculators.

    A block has as many masks as drafts are verified, so its KV fits in the row's own pages.
    """

    kind = HeadKind.DFLASH
    attends = Attends.BLOCK

    def __init__(
        self, target: CausalLM, build: BuildContext, source: ModelSource, target_config: Any
    ) -> None:
        super().__init__(target)
        raw, checkpoint = source.raw_config, source.checkpoint(build.dtype)
        stored = checkpoint or RandomWeights(build.device, build.dtype)
        build = replace(build, fp8_cache=None)  # the range of the target's states is unknown
        config, raw = layer_config(raw), without_nulls(raw, raw.get("dflash_config"))
        for name in ("projector_type", "shift_label", "causal"):
            if raw.get(name):
                raise UnsupportedError(f"config.json sets {name} to {raw[name]!r}")
        width, eps, target_layers = config.hidden_size, config.rms_norm_eps, len(target.layer_names)
        target_width = raw.get("target_hidden_size") or width
        check_positive(layers=config.num_hidden_layers)
        check_sizes(target, config.vocab_size, target_width)
        if (trained_on := raw.get("num_target_layers") or target_layers) != target_layers:
            raise made_for_another(f"{trained_on} layers", target_layers)
        self._depths = _depths(raw, target_layers, config.num_hidden_layers)
        check_depths(target, self._depths)
        self.aux_layers = sorted(set(self._depths))
        if type(block_size := raw.get("block_size")) is not int or block_size < 2:
            raise ValueError(f"it gives {block_size} for block_size")
        self.max_drafts = block_size - 1
        self._mask = raw.get("mask_token_id", None if checkpoint else 0)  # random weights need none
        if type(self._mask) is not int or not 0 <= self._mask < config.vocab_size:
            raise ValueError(f"it gives {self._mask} for mask_token_id")
        # Usually a mask gives the token in its own place. Otherwise each token gives the next.
        self._first_draft = 0 if raw.get("sample_from_anchor") else 1

        joined = len(self._depths) * target_width
        self.fc = replicated_linear(build, "fc", joined, width)
        self.hidden_norm = RMSNorm(build.at("hidden_norm"), width, eps)
        self.layers, self._attentions, self.bidirectional_specs = [], [], set()
        for index in range(config.num_hidden_layers):
            window = sliding_window_of(config, index)
            is_causal = window is not None and not raw.get("sliding_window_non_causal")
            if window and is_causal:  # with a longer one, its spec would be that of a full layer
                window = min(window, build.max_positions - 1)
            elif window:  # ours counts back from the block's end
                window += block_size
            layer = build.at(f"layers.{index}")
            attention = _attention(config, layer, window)
            self.layers.append(LlamaDecoderLayer(config, layer, attention, make_mlp(config, layer)))
            self._attentions.append(attention)
            if not is_causal:
                self.bidirectional_specs.add(attention.cache_spec)
        self.norm = RMSNorm(build.at("norm"), width, eps)
        self.vocabulary = DraftVocabulary(config, build, target, stored, scales_as_target=True)

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        check_all_read(weights)
        self.caches = [attention.cache for attention in self._attentions]

    def features(self, output: ModelOutput) -> Tensor:
        parts = [output.aux_hidden[self.aux_layers.index(depth)] for depth in self._depths]
        return self.hidden_norm.apply(self.fc(Normed(torch.cat(parts, 1))))

    def write_kv(self, features: Tensor, ctx: ForwardContext) -> None:
        for attention, cache in zip(self._attentions, ctx.caches, strict=True):
            ctx.cache = cache
            attention.write_kv(Normed(features), ctx)

    def propose(self, proposal: Proposal) -> Tensor:
        count, first = proposal.count, self._first_draft
        ids = functional.pad(proposal.last_tokens[:, None], (0, count), value=self._mask)
        ctx = proposal.block(ids)
        hidden = self.vocabulary.embed(ctx.batch.tokens)  # [rows * (1 + count), width]
        for layer, cache in zip(self.layers, ctx.caches, strict=True):
            ctx.cache = cache
            hidden = layer(hidden, ctx)
        hidden = hidden.unflatten(0, ids.shape)[:, first : first + count].flatten(0, 1)
        logits = self.vocabulary.logits(self.norm(hidden.contiguous()))
        return proposal.sample(logits.unflatten(0, (-1, count)), 0, self.vocabulary.token_ids)


def _attention(config: Any, build: BuildContext, window: int | None) -> SelfAttention:
    head_dim, eps = head_dim_of(config), config.rms_norm_eps
    return make_attention(
        config,
        build,
        sliding_window=window,
        bias=config.attention_bias,
        q_norm=RMSNorm(build.at("self_attn.q_norm"), head_dim, eps),
        k_norm=RMSNorm(build.at("self_attn.k_norm"), head_dim, eps),
    )


def _depths(raw: RawConfig, target_layers: int, own_layers: int) -> list[int]:
    """z-lab names the target's layers by their outputs, and speculators by their inputs."""
    if outputs := raw.get("target_layer_ids"):
        return [layer + 1 for layer in outputs]
    if is_speculators(raw):
        return list(raw.get("aux_hidden_state_layer_ids") or ())
    if own_layers == 1:
        return [target_layers // 2 + 1]
    # One for each layer of its own, evenly from the second to the third from last.
    spread = (index * (target_layers - 4) / (own_layers - 1) for index in range(own_layers))
    return [round(1 + distance) + 1 for distance in spread]
