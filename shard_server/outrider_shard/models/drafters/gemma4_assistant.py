"""Gemma 4's assistant: a small Gemma 4 whose layers attend to the target's keys and values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from outrider_runtime.errors import StartupError
from outrider_shard.layers.attention import SelfAttention
from outrider_shard.layers.embedding import DraftLMHead, LMHead, VocabParallelEmbedding
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.linear import replicated_linear
from outrider_shard.layers.mlp import MLP
from outrider_shard.layers.model_input import ModelInput
from outrider_shard.layers.module import BuildContext, Module, Parameter, check_positive
from outrider_shard.layers.norm import Normed, RMSNorm
from outrider_shard.models.architectures.gemma import gemma4
from outrider_shard.models.architectures.gemma.shared_kv import SharedKVAttention
from outrider_shard.models.causal_lm import CausalLM
from outrider_shard.models.config_checks import require
from outrider_shard.models.configs import read_config
from outrider_shard.models.drafters.base import Attends, DraftHead, Proposal
from outrider_shard.models.drafters.kinds import HeadKind
from outrider_shard.models.drafters.mtp import changed
from outrider_shard.models.model import ModelOutput
from outrider_shard.models.source import ModelSource
from outrider_shard.weights.readers import RandomWeights, Weights


class Gemma4Assistant(DraftHead):
    """Every draft is made at the position of the row's last token, and caches nothing."""

    kind = HeadKind.GEMMA4_ASSISTANT
    attends = Attends.IN_PLACE

    def __init__(
        self, target: CausalLM, build: BuildContext, source: ModelSource, target_config: Any
    ) -> None:
        super().__init__(target)
        outer = read_config(source.folder)
        config = outer.get_text_config()
        _check_fits(outer, target, target_config)
        require(config, "hidden_activation", "gelu_pytorch_tanh", "gelu_new")
        size, self.feature_size = config.hidden_size, outer.backbone_hidden_size
        # The target keeps the window of the last token, whose own key it has yet to compute.
        window = max(min(config.sliding_window, target_config.sliding_window) - 1, 1)
        config = changed(config, sliding_window=window)
        self._sources = _kv_sources(config, target, target_config)
        self.pre_projection = replicated_linear(
            build, "pre_projection", 2 * self.feature_size, size
        )
        self.layers = [
            _layer(config, index, build.at(f"model.layers.{index}"), target.layers[at].self_attn)
            for index, at in enumerate(self._sources)
        ]
        self.norm = RMSNorm(build.at("model.norm"), size, config.rms_norm_eps)
        self.post_projection = replicated_linear(build, "post_projection", size, self.feature_size)
        lm_head = ClusteredLMHead if outer.use_ordered_embeddings else WholeLMHead
        self.lm_head = lm_head(outer, build)
        self._next_norms = [*(layer.input_layernorm for layer in self.layers[1:]), self.norm]

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        pairs = zip(self._sources, self.layers, strict=True)
        self.target_caches = {at: layer.self_attn.cache for at, layer in pairs}
        self._cache_indices = [list(self.target_caches).index(at) for at in self._sources]

    def features(self, output: ModelOutput) -> Tensor:
        assert isinstance(self._target.norm, RMSNorm)
        return self._target.norm.apply(output.hidden)

    def context(self, batch: ModelInput, caches: Sequence[Tensor]) -> ForwardContext:
        """A step's position is that of the last key, and RoPE's is the next."""
        tokens = replace(batch.tokens, positions=batch.tokens.positions + 1)
        ctx = super().context(batch._replace(tokens=tokens), caches)
        ctx.batch = batch
        return ctx

    def propose(self, proposal: Proposal) -> Tensor:
        features, drafts = proposal.features, [proposal.last_tokens]
        for index in range(proposal.count):
            final = self._step(features, proposal.step(drafts[-1], index))
            logits, token_ids = self.lm_head(final)
            drafts.append(proposal.sample(logits, index, token_ids))
            if index + 1 < proposal.count:
                features = self.post_projection(final)
        return torch.stack(drafts[1:], 1)

    def _step(self, features: Tensor, ctx: ForwardContext) -> Normed:
        joined = torch.cat([self._target_embedding(ctx.batch.tokens), features], 1)
        hidden = self.pre_projection(Normed(joined))
        x = self.layers[0].input_layernorm(hidden)
        for layer, at, norm in zip(self.layers, self._cache_indices, self._next_norms, strict=True):
            ctx.cache = ctx.caches[at]
            hidden, (x,) = layer(hidden, x, ctx, [norm])
        return x


class WholeLMHead(Module):
    """Scores every token. Unlike the target's logits, these are not soft-capped."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        sizes = config.text_config.vocab_size, config.text_config.hidden_size
        self.embedding = VocabParallelEmbedding(build.at("model.embed_tokens"), *sizes)
        tied = config.tie_word_embeddings
        self.exact = LMHead(build.at("lm_head"), self.embedding.weight, tied=tied)
        self.for_drafts = DraftLMHead(build, self.exact)

    def __call__(self, x: Normed) -> tuple[Tensor, Tensor | None]:
        return self.for_drafts(x), None


class ClusteredLMHead(Module):
    """Scores only the tokens of the best few clusters. Every rank has all of it."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        vocab_size, size = config.text_config.vocab_size, config.text_config.hidden_size
        self._clusters, self._chosen = config.num_centroids, config.centroid_intermediate_top_k
        check_positive(num_centroids=self._clusters, centroid_intermediate_top_k=self._chosen)
        if vocab_size % self._clusters or self._chosen > self._clusters:
            raise ValueError(f"its {self._clusters} centroids do not fit its other sizes")
        name = "model.embed_tokens" if config.tie_word_embeddings else "lm_head"
        self.weight = Parameter(f"{name}.weight", vocab_size, size)
        self.token_ids = Parameter("masked_embedding.token_ordering", vocab_size)
        self.centroids = replicated_linear(
            build, "masked_embedding.centroids", size, self._clusters
        )

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        ids = every = torch.arange(*self.token_ids.shape, device=weights.device)
        if not isinstance(weights, RandomWeights):
            ids = weights.read_as_stored(self.token_ids.name).to(every, copy=True)
        if ids.shape != every.shape or ids.min() < 0 or ids.max() >= len(every):
            raise StartupError(f"{self.token_ids.name} is not a list of {len(every)} token ids")
        self.token_ids.fill(ids.view(self._clusters, -1))
        self.weight.fill(self.weight.read(weights)[self.token_ids.data])

    def __call__(self, x: Normed) -> tuple[Tensor, Tensor | None]:
        """The logits and their token ids, both [rows, candidates]. `x` is already normed."""
        best = self.centroids(x).topk(self._chosen).indices
        logits = torch.bmm(self.weight.data[best].flatten(1, 2), x.x[:, :, None])
        return logits[:, :, 0].float(), self.token_ids.data[best].flatten(1)


def _check_fits(config: Any, target: CausalLM, target_config: Any) -> None:
    if not isinstance(target, gemma4.Gemma4ForCausalLM):
        raise StartupError(f"it drafts for Gemma 4, and the model is {target_config.model_type}")
    sizes = {
        "hidden size": (config.backbone_hidden_size, target_config.hidden_size),
        "vocabulary size": (config.text_config.vocab_size, target_config.vocab_size),
    }
    for name, (wanted, found) in sizes.items():
        if wanted != found:
            raise StartupError(f"it was made for a {name} of {wanted}, and the model's is {found}")


def _kv_sources(config: Any, target: CausalLM, target_config: Any) -> list[int]:
    """For each layer, the target's last one of the same type that has a cache."""
    last_of_type = {
        target_config.layer_types[index]: index
        for index, layer in enumerate(target.layers)
        if not isinstance(layer.self_attn, SharedKVAttention)
    }
    for index, name in enumerate(types := config.layer_types[: config.num_hidden_layers]):
        if name not in last_of_type:
            raise StartupError(f"it reads a layer of type {name}, and the model has none")
        own, read = (
            config.per_layer_config[index],
            target_config.per_layer_config[last_of_type[name]],
        )
        wanted, found = (f"{one.num_key_value_heads} x {one.head_dim}" for one in (own, read))
        if wanted != found:
            raise StartupError(
                f"it was made for key-value heads of {wanted} in {name}, and the model has {found}"
            )
    return [last_of_type[name] for name in types]


def _layer(
    config: Any, index: int, build: BuildContext, source: object
) -> gemma4.Gemma4DecoderLayer:
    assert isinstance(source, SelfAttention)
    attention = gemma4.make_attention(config, index, build, source)
    mlp = MLP(build.at("mlp"), config.hidden_size, config.intermediate_size, "geglu")
    return gemma4.Gemma4DecoderLayer(config, build, attention, mlp, None, None)
