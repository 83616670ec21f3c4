"""One attention layer of a transformers model: a rank's heads, and an FP8 cache's scales."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.attention import share_heads
from outrider_shard.layers.cache_spec import AttentionCacheSpec
from outrider_shard.layers.model_input import ModelInput
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.paged_attention import PagedAttention
from outrider_shard.models.transformers.batching.alibi import Alibi
from outrider_shard.models.transformers.hooks import forward_hidden, use_attention
from outrider_shard.models.transformers.probes import AttentionCall
from outrider_shard.quantization.kv_cache_ranges import sampled_ranges
from outrider_shard.quantization.kv_cache_scales import (
    KVCacheScales,
    fp8_cache_obstacle,
    load_kv_cache_scales,
)
from outrider_shard.weights.splits import Split

_CALIBRATION_TOKENS = 128

log = logging.getLogger(__name__)


class TransformersAttention(PagedAttention):
    """Caches this rank's heads, whether the model's code gives it only those or all of them."""

    def __init__(self, call: AttentionCall, build: BuildContext) -> None:
        whole, sinks, slopes = call
        if slopes is not None and build.fp8_cache:
            raise UnsupportedError("its ALiBi cannot be kept in an FP8 cache")
        self.heads = heads = share_heads(whole.query_heads, whole.kv_heads, build.ranks)
        local = replace(whole, query_heads=len(heads.query), kv_heads=len(heads.kv))
        cache_spec = AttentionCacheSpec(
            *(whole.query_heads, whole.kv_heads, whole.head_dim, whole.scale, whole.window),
            *(whole.softcap, whole.chunked, whole.has_sinks),
        )
        super().__init__(replace(local, fp8_cache=build.fp8_cache), build.ops, cache_spec)
        self.kv_scales: KVCacheScales | None = None
        self._ranks = build.ranks
        self._alibi = None if slopes is None else Alibi(slopes, whole.scale)
        if sinks is not None:
            self.sink_logits = sinks.detach().flatten()[list(heads.query)].float()

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, batch: ModelInput, cache: Tensor
    ) -> Tensor:
        """From [1, heads, tokens, dim] each, to [1, tokens, heads, the values' dim]."""
        if self._alibi:
            query, key = self._alibi.widen(query, key, batch.tokens.positions)
        qkv, scales = self._own_heads(query, key, value), self.kv_scales
        attended = self.attend(scales.apply(qkv) if scales else qkv, None, None, batch, cache)
        attended = (scales.undo(attended) if scales else attended)[:, :, : value.shape[3]]
        if attended.shape[1] < query.shape[1]:
            # The ranks' shares of the heads may be uneven, which an all-gather cannot take.
            before, after = self.heads.query.start, query.shape[1] - self.heads.query.stop
            attended = self._ranks.all_reduce(functional.pad(attended, (0, 0, before, after)))
        return attended[None].contiguous()

    def calibrate(self, query: Tensor, key: Tensor, value: Tensor, hidden_size: int) -> str | None:
        """Scales keys and values like these for FP8. Or keeps the model's type, and says why."""
        spec = self.attention_spec
        assert spec.fp8_cache is not None
        ranges = sampled_ranges(self._own_heads(query, key, value), hidden_size, spec)
        if obstacle := fp8_cache_obstacle(ranges, spec):
            self.cache = self.cache._replace(dtype=spec.dtype)
            return obstacle
        kv_heads = Split(self.cache_spec.kv_heads, self.heads.kv)
        self.kv_scales = load_kv_cache_scales(
            None, "", kv_heads, ranges, None, spec.fp8_cache, None, has_sinks=spec.has_sinks
        )
        return None

    def _own_heads(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[tokens, this rank's query, key and value heads, head_dim], as a new tensor."""
        if query.shape[1] > len(self.heads.query):
            queries, keys = (slice(part.start, part.stop) for part in self.heads)
            query, key, value = query[:, queries], key[:, keys], value[:, keys]
        if padding := key.shape[3] - value.shape[3]:
            value = functional.pad(value, (0, padding))
        parts = [part[0].transpose(0, 1).to(value.dtype) for part in (query, key, value)]
        return torch.cat(parts, 1).contiguous()


def attend_causally(query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Any) -> Tensor:
    """Plain attention without a cache, for a short sample."""
    keys, values = (
        part.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value)
    )
    attended = functional.scaled_dot_product_attention(
        query.float(), keys, values, is_causal=True, scale=options.get("scaling")
    )
    return attended.to(value.dtype).transpose(1, 2).contiguous()


def sample_prompt(model: Any, count: int, positions: int) -> tuple[Tensor, Tensor]:
    """Random tokens, the same on every rank, at positions all over the context."""
    config, seeded = model.config.get_text_config(), torch.Generator().manual_seed(0)
    ids = torch.randint(config.vocab_size, (count,), generator=seeded)
    ids[0] = getattr(config, "bos_token_id", None) or ids[0]  # it has the largest activations
    spread = torch.arange(count) * (positions - 1) // count
    return ids.clamp(max=config.vocab_size - 1).to(model.device), spread.to(model.device)


def calibrate_fp8_cache(
    model: Any, layers: Sequence[TransformersAttention], positions: int
) -> None:
    """What comes before a layer's projections is not known here, so the whole model is run."""
    remaining, hidden_size = enumerate(layers), model.config.get_text_config().hidden_size

    def measure(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Tensor:
        index, layer = next(remaining)
        if obstacle := layer.calibrate(query, key, value, hidden_size):
            log.info("layer %d keeps its KV cache in %s: %s", index, layer.cache.dtype, obstacle)
        return attend_causally(query, key, value, *others)

    with use_attention(measure):
        forward_hidden(model, *sample_prompt(model, _CALIBRATION_TOKENS, positions))
