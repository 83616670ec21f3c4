"""Multi-token prediction (MTP) heads, which a checkpoint holds beside its model.

A head is one more block of the model, with its embedding and LM head. It reads the hidden state
after the final norm, and its own, after its own final norm, takes that place for the next draft.
Of a checkpoint with several heads, the first makes every draft.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.attention import SelfAttention
from outrider_shard.layers.embedding import DraftLMHead
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.latent_attention import LatentAttention
from outrider_shard.layers.linear import replicated_linear
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.norm import Normed, RMSNorm
from outrider_shard.models.causal_lm import CausalLM, DecoderLayer
from outrider_shard.models.drafters.base import AutoregressiveHead
from outrider_shard.models.drafters.kinds import HeadKind
from outrider_shard.models.model import ModelOutput
from outrider_shard.weights.readers import Weights


class MTPHead(AutoregressiveHead):
    """norm(layers(eh_proj([enorm(the next token's embedding), hnorm(hidden state)])))."""

    kind = HeadKind.MTP

    def __init__(
        self,
        target: CausalLM,
        build: BuildContext,
        layers: Sequence[DecoderLayer],
        make_norm: Callable[[BuildContext], RMSNorm],
        *,
        enorm: str,
        hnorm: str,
        eh_proj: str,
        norm: str,
    ) -> None:
        """Only the first of `layers` has a cache, and it is attention's. The rest are names."""
        super().__init__(target)
        self.enorm, self.hnorm = make_norm(build.at(enorm)), make_norm(build.at(hnorm))
        self.feature_size = size = self.hnorm.size
        self.eh_proj = replicated_linear(build, eh_proj, 2 * size, size)
        self.layers = list(layers)
        self.norm = make_norm(build.at(norm))
        self.lm_head = DraftLMHead(build, self._target_lm_head)
        self.aux_layers = (len(target.layers),)

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        self.caches = [one.cache for one in self.layers[0].caching_layers]

    def features(self, output: ModelOutput) -> Tensor:
        assert isinstance(self._target.norm, RMSNorm)
        return self._target.norm.apply(output.aux_hidden[0])

    def write_kv(self, features: Tensor, ctx: ForwardContext) -> None:
        norm, attention = self.layers[0].input_layernorm, self.layers[0].caching_layers[0]
        assert norm and isinstance(attention, SelfAttention | LatentAttention)
        attention.write_kv(norm(self._inputs(features, ctx)), ctx)

    def step(self, features: Tensor, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        hidden = self._inputs(features, ctx)
        for layer in self.layers:
            hidden = layer(hidden, ctx)
        features = self.norm.apply(hidden)
        return features, self.lm_head(Normed(features))

    def _inputs(self, features: Tensor, ctx: ForwardContext) -> Tensor:  # [tokens, hidden_size]
        embedded = self.enorm.apply(self._target_embedding(ctx.batch.tokens))
        return self.eh_proj(Normed(torch.cat([embedded, self.hnorm.apply(features)], 1)))


class Qwen3_5MTP(MTPHead):
    """Qwen3.5 and Qwen3-Next: a block with full attention, under `mtp`."""

    def __init__(self, target: CausalLM, build: BuildContext, config: Any) -> None:
        if getattr(config, "mtp_use_dedicated_embeddings", False):
            raise UnsupportedError("config.json sets mtp_use_dedicated_embeddings")
        config = changed(config, mlp_only_layers=[], decoder_sparse_step=1)
        config = changed(without_mrope(config), layer_types=["full_attention"])
        super().__init__(
            target,
            build.at("mtp"),
            [target.make_layer(config, 0, build.at("mtp.layers.0"))],
            partial(RMSNorm, size=config.hidden_size, eps=config.rms_norm_eps, offset=1.0),
            enorm="pre_fc_norm_embedding",
            hnorm="pre_fc_norm_hidden",
            eh_proj="fc",
            norm="norm",
        )


class DeepseekMTP(MTPHead):
    """DeepSeek V3 and GLM: a block with experts, stored as the layer after the model's last.

    Some checkpoints repeat the embedding and the LM head there, and those copies are not read.
    """

    def __init__(self, target: CausalLM, build: BuildContext, config: Any) -> None:
        build = build.at(f"model.layers.{config.num_hidden_layers}")
        config = changed(config, first_k_dense_replace=0, mlp_layer_types=["sparse"])
        super().__init__(
            target,
            build,
            [target.make_layer(config, 0, build)],  # as the first, it has any indexer
            partial(RMSNorm, size=config.hidden_size, eps=config.rms_norm_eps),
            enorm="enorm",
            hnorm="hnorm",
            eh_proj="eh_proj",
            norm="shared_head.norm",
        )


class NemotronHMTP(MTPHead):
    """Nemotron 3: a block of attention, and then one of experts."""

    def __init__(self, target: CausalLM, build: BuildContext, config: Any) -> None:
        first, *others = types = config.mtp_layers_block_type
        if first not in ("attention", "full_attention") or set(others) - {"moe", "mlp"}:
            raise UnsupportedError(f"config.json sets mtp_layers_block_type to {types}")
        config, build = changed(config, layer_types=types), build.at("mtp.layers")
        super().__init__(
            target,
            build,
            [target.make_layer(config, index, build.at(str(index))) for index in range(len(types))],
            partial(RMSNorm, size=config.hidden_size, eps=config.layer_norm_epsilon),
            enorm="0.enorm",
            hnorm="0.hnorm",
            eh_proj="0.eh_proj",
            norm=f"{len(others)}.final_layernorm",
        )


def without_mrope(config: Any) -> Any:
    """A head counts an image's tokens as text, so that its cached keys suit any later prompt."""
    return changed(config, rope_parameters=config.rope_parameters | {"mrope_section": ()})


def changed(config: Any, **settings: object) -> Any:
    """A copy of the model's config, from which it can make a layer that it does not have."""
    vars(other := copy.copy(config)).update(settings)
    return other
