"""A back end for each cache group, behind one interface."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

import torch

from outrider_kernels.attention import (
    AttentionBackend,
    AttentionSpec,
    BackendUnavailableError,
    choose_backend,
)
from outrider_kernels.attention.base import Ints
from outrider_kernels.attention.cross import CrossAttentionBackend
from outrider_kernels.cpu import library_for
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.latent_attention import (
    LatentAttentionBackend,
    LatentAttentionSpec,
    LimitedInGraphs,
    choose_latent_backend,
)
from outrider_kernels.linear_attention import (
    DeltaRuleSpec,
    VerifyShape,
    VerifyWorkspace,
    delta_rule_for,
    verifying_delta_rule_for,
)
from outrider_kernels.state_space import StateSpaceSpec, state_space_for, verifying_state_space_for
from outrider_runtime.config import OutriderConfig
from outrider_runtime.errors import StartupError
from outrider_shard.layers.cache_spec import (
    PAGE_TOKENS,
    CacheSpec,
    CompressedCacheSpec,
    CrossCacheSpec,
    LayerCache,
    PrivateCacheSpec,
)
from outrider_shard.layers.model_input import AttentionMetadata, PlannedKernel

log = logging.getLogger(__name__)

# By the type of a layer's `kernel_spec`, unless that is for paged attention. All take the arguments
# of `delta_rule_for`.
KERNEL_FACTORIES: dict[type, Callable[..., PlannedKernel]] = {
    DeltaRuleSpec: delta_rule_for,
    StateSpaceSpec: state_space_for,
}
# For passes with drafts. Kernels that are not here need no commit.
VERIFIER_FACTORIES: dict[type, Callable[..., PlannedKernel]] = {
    DeltaRuleSpec: verifying_delta_rule_for,
    StateSpaceSpec: verifying_state_space_for,
}


class AttentionBackends:
    """The back ends of this rank's layers. Its members are those of an `AttentionBackend`."""

    def __init__(
        self,
        caches: Collection[LayerCache],
        group_ids: Mapping[CacheSpec, int],
        config: OutriderConfig,
        device: torch.device,
        fast_paths: FastPaths,
        *,
        dtype: torch.dtype,
        can_be_captured: bool,
    ) -> None:
        self._group_ids = group_ids
        local = {cache.spec: cache.kernel_spec for cache in caches}
        self._attention = {
            spec: _choose(
                kernel_spec, config, fast_paths, is_cross=isinstance(spec, CrossCacheSpec)
            )
            for spec in group_ids
            if isinstance(kernel_spec := local.get(spec), AttentionSpec | LatentAttentionSpec)
        }
        invariant = config.kernel.deterministic
        self._others = {
            spec: partial(create, own, PAGE_TOKENS, device, fast_paths, invariant=invariant)
            for spec, own in local.items()
            if (create := KERNEL_FACTORIES.get(type(own)))
        }
        layers = Counter(cache.spec for cache in caches)
        self._verifiers = {
            spec: partial(
                create,
                own,
                workspace=VerifyWorkspace(layers[spec], dtype, device),
                fast_paths=fast_paths,
                invariant=invariant,
            )
            for spec, own in local.items()
            if (create := VERIFIER_FACTORIES.get(type(own)))
        }
        backends = list(self._attention.values())
        has_own_cache = any(isinstance(spec, PrivateCacheSpec) for spec in group_ids)
        self.name = backends[0].name if backends else "transformers" if has_own_cache else "none"
        if any(isinstance(spec, CompressedCacheSpec) for spec in group_ids):
            self.name = "compressed"
            if config.cache.kv_cache_dtype:
                log.info("--kv-cache-dtype leaves the compressed cache in the model's type")
        can_be_captured &= device.type == "cuda" or library_for(fast_paths) is not None
        self.supports_graphs = can_be_captured and all(one.supports_graphs for one in backends)
        self.fast_paths = fast_paths.intersection(*(one.fast_paths for one in backends))
        if not can_be_captured:
            self.fast_paths -= {FastPath.PROMPT_GRAPHS}

    def suits_graph(self, query_counts: Ints, kv_counts: Ints) -> bool:
        """False if a step with these chunks is faster outside a graph."""
        limited = (one for one in self._attention.values() if isinstance(one, LimitedInGraphs))
        return all(one.suits_graph(query_counts, kv_counts) for one in limited)

    def prefill(self, graph_tokens: int | None = None) -> AttentionMetadata:
        others = {spec: create(graph_tokens) for spec, create in self._others.items()}
        paged = {spec: one.prefill(graph_tokens) for spec, one in self._attention.items()}
        return AttentionMetadata({**others, **paged}, self._group_ids)

    def decode(self, graph_rows: int | None = None, queries: int = 1) -> AttentionMetadata:
        """With several `queries`, recurrent states advance only in `AttentionMetadata.commit`."""
        others = {spec: create(graph_rows, decode=True) for spec, create in self._others.items()}
        if queries > 1:
            others |= self._create_verifiers(graph_rows, queries)
        paged = {spec: one.decode(graph_rows, queries) for spec, one in self._attention.items()}
        return AttentionMetadata({**others, **paged}, self._group_ids)

    def reserve_for_drafts(self, rows: int, queries: int) -> None:
        """Allocates now what recurrent layers need to verify so many, which all passes share."""
        self._create_verifiers(rows, queries)

    def _create_verifiers(self, rows: int | None, queries: int) -> dict[CacheSpec, PlannedKernel]:
        shape = VerifyShape(PAGE_TOKENS, queries, rows)
        return {spec: create(shape) for spec, create in self._verifiers.items()}


def _choose(
    spec: AttentionSpec | LatentAttentionSpec,
    config: OutriderConfig,
    fast_paths: FastPaths,
    *,
    is_cross: bool,
) -> AttentionBackend | LatentAttentionBackend:
    spec, forced = replace(spec, invariant=config.kernel.deterministic), config.kernel.attention
    backend: AttentionBackend | LatentAttentionBackend
    try:
        if isinstance(spec, LatentAttentionSpec):
            backend, reason = choose_latent_backend(spec, forced, fast_paths)
            kind = "latent attention"
            if config.cache.kv_cache_dtype:
                log.info("--kv-cache-dtype leaves the latent cache in %s", spec.dtype)
        elif is_cross:
            return CrossAttentionBackend(spec, forced, fast_paths, choose_backend)
        else:
            backend, reason = choose_backend(spec, forced, fast_paths)
            kind = f"attention in windows of {spec.window}" if spec.window else "attention"
    except BackendUnavailableError as error:
        raise StartupError(f"cannot use ATTENTION={forced}: {error}") from error
    log.info("%s: %s (%s)", kind, backend.name, reason)
    return backend
