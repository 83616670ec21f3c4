"""The one decoder. A `DecoderSpec` says how it is put together."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from outrider_proto import generate_pb2 as pb
from outrider_shard.layers.attention import SelfAttention
from outrider_shard.layers.cache_spec import AttentionCacheSpec, StateCacheSpec
from outrider_shard.layers.embedding import LMHead, VocabParallelEmbedding
from outrider_shard.layers.experts import Experts
from outrider_shard.layers.linear_attention import LinearAttention
from outrider_shard.layers.loading import Loader
from outrider_shard.layers.mlp import MLP
from outrider_shard.layers.model_input import ModelInput
from outrider_shard.layers.norm import load_norm
from outrider_shard.layers.rotary import Rotary
from outrider_shard.layers.stage_input import StageInput
from outrider_shard.lora.store import AdapterStore
from outrider_shard.models.model import ModelTraits, Network
from outrider_shard.models.spec import DecoderSpec, LayerSpec


class _Kept(NamedTuple):
    tokens: Tensor
    slots: Tensor | None


def _cache_spec(spec: DecoderSpec, layer: LayerSpec) -> AttentionCacheSpec | StateCacheSpec:
    if layer.kind == "linear":
        assert spec.linear is not None
        return StateCacheSpec(*spec.linear)
    heads = (spec.query_heads, spec.kv_heads, spec.head_dim)
    scale = spec.attention_scale or spec.head_dim**-0.5
    window = spec.window if layer.kind == "window" else None
    return AttentionCacheSpec(*heads, scale, window, spec.attention_softcap)


class Layer:
    def __init__(self, loader: Loader, spec: LayerSpec) -> None:
        self.rope = spec.rope
        self._attention_norm = load_norm(loader, loader.spec.names.attention_norm)
        cache_spec = _cache_spec(loader.spec, spec)
        self.attention = (
            LinearAttention(loader, cache_spec)
            if isinstance(cache_spec, StateCacheSpec)
            else SelfAttention(loader, cache_spec)
        )
        self._mlp_norm = load_norm(loader, loader.spec.names.mlp_norm)
        self._mlp = Experts(loader) if spec.has_experts else MLP(loader)

    def __call__(
        self,
        x: Tensor,
        cos_sin: Tensor | None,
        slots: Tensor | None,
        batch: ModelInput,
        cache: Tensor,
        kept: _Kept | None,
    ) -> Tensor:
        """Caches every token of x, [tokens, hidden], and goes on with those `kept`; None is all.

        Attention's output and the MLP each add to the residual stream that they are given.
        `slots` says which tokens have which adapter, if the model has any.
        """
        attended = self.attention(self._attention_norm(x), cos_sin, slots, batch, cache)
        if kept is not None:
            x, attended, slots = x[kept.tokens], attended[kept.tokens], kept.slots
        x = self.attention.output(attended, x, slots)
        return self._mlp(self._mlp_norm(x), x, slots)


class Decoder(Network):
    """One pipeline stage of it."""

    def __init__(
        self,
        loader: Loader,
        rotaries: Mapping[str, Rotary],
        rope_switch: pb.RopeSwitch | None,
        adapters: AdapterStore | None = None,
    ) -> None:
        self.spec = spec = loader.spec
        ranks, weights = loader.ranks, loader.weights
        embedding = None if ranks.pp_rank else VocabParallelEmbedding(loader)
        self._input = embedding or StageInput(spec.hidden_size, weights.dtype, weights.device)
        self.stage_input = self._input if isinstance(self._input, StageInput) else None
        self._rotaries = rotaries
        self.adapters = adapters
        self._layers = [
            Layer(loader.within(f"{spec.names.layers}.{i}"), spec.layers[i])
            for i in ranks.pp_layers(len(spec.layers))
        ]
        self._head = LMHead(loader, embedding) if ranks.is_last_pp_rank else None
        self.caches = [layer.attention.cache for layer in self._layers]
        cache_specs = [_cache_spec(spec, layer) for layer in spec.layers]
        self.traits = ModelTraits(spec.vocab_size, spec.max_positions, cache_specs, rope_switch)

    def __call__(self, batch: ModelInput, caches: Sequence[Tensor]) -> Tensor:
        slots, output_indices = self._slots(batch, slice(None)), batch.output_indices
        at_last = (
            None
            if output_indices is None
            else _Kept(output_indices, self._slots(batch, output_indices))
        )
        x = self._input(batch.tokens)
        angles: dict[str | None, Tensor] = {
            key: rotary(batch.tokens) for key, rotary in self._rotaries.items()
        }
        for layer, cache in zip(self._layers, caches, strict=True):
            kept = at_last if layer is self._layers[-1] else None
            x = layer(x, angles.get(layer.rope), slots, batch, cache, kept)
        return x

    def head(self, hidden: Tensor) -> Tensor:
        assert self._head is not None, "only the last stage has one"
        return self._head(hidden)

    def _slots(self, batch: ModelInput, tokens: Tensor | slice) -> Tensor | None:
        if self.adapters is None:
            return None
        return self.adapters.sites.group(batch.tokens.adapter_slots[tokens])
