"""From a network with its weights to a `LoadedModel`, for a model and for its drafter."""

import logging
from collections.abc import Iterable
from dataclasses import replace

import torch

from outrider_kernels.fast_paths import GPU_FAST_PATHS, FastPath
from outrider_runtime.config import Tier
from outrider_runtime.phases import phase
from outrider_shard.layers.attention_backends import AttentionBackends
from outrider_shard.models.causal_lm import CausalLM
from outrider_shard.models.drafters.base import DraftHead, LoadedHead
from outrider_shard.models.model import LoadedModel, Network
from outrider_shard.models.source import ModelSource
from outrider_shard.weights.files import fingerprint

log = logging.getLogger(__name__)


def assemble(
    network: Network, source: ModelSource, dtype: torch.dtype, tier: Tier, reason: str
) -> LoadedModel:
    config, device = source.config, source.device
    if device.type == "cuda":
        log.info("preparing attention; a first start compiles kernels, which can take minutes")
    with phase("preparing attention"):
        parts = (network.caches, network.traits.cache_group_ids, config, device, source.fast_paths)
        backends = AttentionBackends(
            *parts, dtype=dtype, can_be_captured=network.traits.can_be_captured
        )
    if device.type == "cuda":
        on = backends.fast_paths
        log.info("fast paths: %s; off: %s", _listed(on), _listed(GPU_FAST_PATHS - on))
    rope = (config.model.rope_scaling, config.model.rope_factor)
    origin = (fingerprint(source.weights_folder, source.raw_config, rope), source.quantization)
    return LoadedModel(network, backends, source.ranks, device, dtype, tier, reason, *origin)


def attach_head(model: LoadedModel, head: DraftHead, source: ModelSource) -> LoadedModel:
    """The model with a loaded head. `source` is the one that the head was built from."""
    assert isinstance(model.decoder, CausalLM)
    assert head.aux_layers or not head.caches
    model.decoder.aux_layers = head.aux_layers
    caches = [*head.caches, *head.target_caches.values()]
    fast_paths = source.fast_paths - {FastPath.SHARED_PREFIX}  # it is told of none
    if source.device.type == "cuda":
        # flashinfer's graphs share one list of pages, so one graph cannot hold several steps.
        fast_paths |= {FastPath.TRITON_DECODE}
    parts = (caches, head.cache_group_ids(), source.config, source.device, fast_paths)
    backends = AttentionBackends(
        *parts, dtype=model.dtype, can_be_captured=model.traits.can_be_captured
    )
    return replace(model, draft_head=LoadedHead(head, backends))


def _listed(paths: Iterable[FastPath]) -> str:
    return ", ".join(sorted(paths)) or "none"
