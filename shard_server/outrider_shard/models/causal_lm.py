"""The base of every native architecture, with all that they share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, Protocol

from torch import Tensor

from outrider_runtime.errors import StartupError
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.attention import SelfAttention
from outrider_shard.layers.cache_spec import CacheSpec, LayerCache
from outrider_shard.layers.embedding import LMHead, VocabParallelEmbedding
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.latent_attention import LatentAttention
from outrider_shard.layers.linear import LinearBase
from outrider_shard.layers.linear_attention import DeltaRuleLayer
from outrider_shard.layers.model_input import ModelInput
from outrider_shard.layers.module import BuildContext, Module, Parameter, check_positive
from outrider_shard.layers.moe import FusedMoE
from outrider_shard.layers.norm import Norm, RMSNorm
from outrider_shard.layers.rope_settings import rope_switches
from outrider_shard.layers.stage_input import StageInput
from outrider_shard.lora.store import AdapterStore
from outrider_shard.models.model import ModelOutput, ModelTraits, Network
from outrider_shard.weights.readers import Weights


class CachingLayer(Protocol):
    """Attention of any kind, a state-space mixer, or whatever else keeps something of a row."""

    @property
    def cache_spec(self) -> CacheSpec: ...

    @property
    def cache(self) -> LayerCache: ...


class DecoderLayer(Module, ABC):
    """One block of a model. Unless it overrides `caching_layers`, it has a `self_attn`."""

    input_layernorm: Norm | None = None  # what `self_attn` comes after, if anything
    self_attn: SelfAttention | LatentAttention | DeltaRuleLayer

    @property
    def caching_layers(self) -> Sequence[CachingLayer]:
        """Any number. The first one's cache is `ctx.cache`, and all are in `ctx.caches`."""
        return [self.self_attn]

    @abstractmethod
    def __call__(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:
        """[tokens, hidden_size], which it may change in place. With a cache, it prunes them."""

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        for layer in self.caching_layers:
            if isinstance(layer, SelfAttention):
                layer.calibrate_fp8_cache(weights, self.input_layernorm)


class CausalLM(Network, Module):
    """One pipeline stage of a decoder-only model: embedding, layers, final norm and head.

    An architecture gives `make_layer`. Constructing reads no checkpoint, and raises
    `UnsupportedError` for a config that another tier may serve. `load_weights` comes next, and may
    be called again later, while no pass runs; KV that is cached by then is stale.
    """

    has_several_streams = False  # between its layers, in place of one residual stream
    per_layer_settings: frozenset[str] = frozenset()  # that it reads from `per_layer_config`
    # A draft head reads the residual stream after so many layers: 0 is the embedding, and the
    # highest is the input of the final norm. In ascending order; set before any pass.
    aux_layers: Sequence[int] = ()

    def __init__(
        self,
        config: Any,
        build: BuildContext,
        *,
        norm: Norm | None,
        stage_width: int | None = None,
        embedding_scale: float = 1.0,
        embedding_norm: RMSNorm | None = None,
        logit_scale: float = 1.0,
        logit_softcap: float | None = None,
        positions: Parameter | None = None,
        embedding_name: str = "model.embed_tokens",
        layers_name: str = "model.layers",
    ) -> None:
        """`config` is transformers' for the text model. `positions` are learned embeddings.

        `stage_width` is that of what a stage hands on, if that is more than the hidden state.
        """
        ranks, count, tied = build.ranks, config.num_hidden_layers, config.tie_word_embeddings
        check_positive(layers=count, max_positions=build.max_positions)
        self.hidden_size: int = config.hidden_size
        self.stage_width: int = stage_width or config.hidden_size
        self.layer_names = [f"{layers_name}.{index}" for index in range(count)]
        sizes = config.vocab_size, config.hidden_size
        embedding = VocabParallelEmbedding(
            build.at(embedding_name),
            *sizes,
            scale=embedding_scale,
            norm=embedding_norm,
            positions=positions,
        )
        embedding.weight.tied_name = build.name("lm_head.weight") if tied else None
        # Every stage constructs the whole model, so that all refuse and report the same.
        layers = [
            self.make_layer(config, index, build.at(name))
            for index, name in enumerate(self.layer_names)
        ]
        head = LMHead(
            build.at("lm_head"),
            embedding.weight,
            tied=tied,
            scale=logit_scale,
            softcap=logit_softcap,
        )
        if len(found := rope_switches(config)) > 1:
            raise UnsupportedError("config.json has two RoPE scalings that follow the length")
        if ranks.pp_size > count:
            raise StartupError(
                f"{count} layers cannot be split into {ranks.pp_size} stages; "
                "lower --pipeline-parallel-size"
            )
        specs = [one.cache_spec for layer in layers for one in layer.caching_layers]
        has_experts = any(isinstance(one, FusedMoE) for layer in layers for one in layer.modules())
        traits = ModelTraits(sizes[0], build.max_positions, specs, next(iter(found), None))
        self.traits = traits._replace(has_experts=has_experts, hidden_size=config.hidden_size)
        # Of the whole model's matrices, on all ranks.
        shapes = [one.shape for layer in layers for _, one in layer.named_parameters()]
        self.layer_weight_count = sum(math.prod(shape) for shape in shapes if len(shape) > 1)
        self.weight_count = self.layer_weight_count + math.prod(sizes) * (1 if tied else 2)

        self.embed_tokens = embedding if ranks.pp_rank == 0 else None
        self.layer_indices = self.stage_layers(ranks, count)
        self.layers = [layers[index] for index in self.layer_indices]
        ends = accumulate((len(layer.caching_layers) for layer in self.layers), initial=0)
        self._cache_slices = [slice(*pair) for pair in pairwise(ends)]
        # Layers after it need only the wanted tokens.
        self._pruning_layer = next((one for one in self.layers[::-1] if one.caching_layers), None)
        self.other_stage_prefixes = [  # of the modules that other stages have
            f"{name}." for i, name in enumerate(self.layer_names) if i not in self.layer_indices
        ]
        self.norm = norm if ranks.is_last_pp_rank else None
        self.lm_head = head if ranks.is_last_pp_rank else None
        if ranks.pp_rank:
            self.stage_input = StageInput(self.stage_width, build.dtype, build.device)
        self._input = self.stage_input or embedding
        attentions = (m for m in self.modules() if isinstance(m, SelfAttention | LatentAttention))
        functions = (one for attention in attentions for one in attention.position_functions)
        self._position_functions = list(dict.fromkeys(functions))

    @abstractmethod
    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        """The block at this index of the whole model."""

    def stage_layers(self, ranks: ParallelState, count: int) -> range:
        """Those of this pipeline stage."""
        return ranks.pp_layers(count)

    def check_vision(self, raw_vision_config: dict[str, Any]) -> None:
        """Raises `UnsupportedError` if, as it was built, it cannot take this tower's features."""

    def enable_lora(self, adapters: AdapterStore) -> None:
        """Before `load_weights`, which packs a matrix otherwise if adapters add to its result."""
        self.adapters = adapters
        for module in self.modules():
            if isinstance(module, LinearBase):
                module.lora = adapters.lora_layers.open(module.slices)

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        # The weights decide on FP8.
        self.caches = [one.cache for layer in self.layers for one in layer.caching_layers]

    def __call__(self, batch: ModelInput, caches: Sequence[Tensor]) -> ModelOutput:
        tokens, outputs = batch.tokens, batch.output_indices
        if self.aux_layers and outputs is not None and self._prunes_before(self.aux_layers[-1]):
            hidden, aux_hidden = self(batch._replace(output_indices=None), caches)
            return ModelOutput(hidden[outputs], aux_hidden)
        lora_slots = output_lora_slots = None
        if self.adapters is not None:
            group, by_token = self.adapters.lora_layers.group, tokens.adapter_slots
            lora_slots = group(by_token)
            output_lora_slots = None if outputs is None else group(by_token[outputs])
        hidden = self._input(tokens)
        ctx = ForwardContext(
            batch,
            {one: one(tokens) for one in self._position_functions},
            lora_slots,
            output_lora_slots,
        )
        return ModelOutput(self.run_layers(hidden, ctx, caches), ctx.aux_hidden)

    def _prunes_before(self, depth: int) -> bool:
        return self._pruning_layer is None or self._pruning_layer in self.layers[:depth]

    def run_layers(self, hidden: Tensor, ctx: ForwardContext, caches: Sequence[Tensor]) -> Tensor:
        """It also adds to `ctx.aux_hidden` at each of `aux_layers`."""
        last, outputs = self._pruning_layer, ctx.batch.output_indices
        if last is None:
            ctx.output_indices = outputs
            hidden = ctx.prune(hidden)
        for depth, (layer, own) in enumerate(zip(self.layers, self._cache_slices, strict=True)):
            if depth in self.aux_layers:
                ctx.aux_hidden.append(hidden.clone())
            ctx.caches, ctx.output_indices = caches[own], outputs if layer is last else None
            if ctx.caches:
                ctx.cache = ctx.caches[0]
            hidden = layer(hidden, ctx)
        if len(self.layers) in self.aux_layers:
            ctx.aux_hidden.append(hidden)
        return hidden

    def last_hidden_state(self, hidden: Tensor) -> Tensor:
        """After the final norm, if that is apart from the layers."""
        if isinstance(self.norm, RMSNorm):
            return self.norm.apply(hidden)
        return self.norm(hidden).x if self.norm else hidden

    def head(self, hidden: Tensor) -> Tensor:
        assert self.norm and self.lm_head, "only the last stage has them"
        return self.lm_head(self.norm(hidden))
