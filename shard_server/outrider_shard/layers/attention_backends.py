"""A back end for each cache group, behind one interface."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch

from outrider_kernels.attention import (
    AttentionBackend,
    AttentionSpec,
    UnavailableError,
    choose_backend,
)
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.linear_attention import DeltaRuleSpec, delta_rule_for
from outrider_runtime.config import OutriderConfig
from outrider_shard.errors import StartupError
from outrider_shard.layers.cache_spec import PAGE_TOKENS
from outrider_shard.layers.model_input import AttentionMetadata

log = logging.getLogger(__name__)


class AttentionBackends:
    """Its members are those of a `AttentionBackend`."""

    def __init__(
        self,
        attention_specs: Mapping[int, AttentionSpec | DeltaRuleSpec],
        config: OutriderConfig,
        device: torch.device,
        fast_paths: FastPaths,
        *,
        can_be_captured: bool,
    ) -> None:
        self._attention = {
            group: _choose(own, config, fast_paths)
            for group, own in sorted(attention_specs.items())
            if isinstance(own, AttentionSpec)
        }
        self._delta_rules = {
            group: partial(delta_rule_for, own, PAGE_TOKENS, device, fast_paths)
            for group, own in attention_specs.items()
            if isinstance(own, DeltaRuleSpec)
        }
        backends = list(self._attention.values())
        self.name = backends[0].name if backends else "transformers"
        self.supports_graphs = can_be_captured and all(one.supports_graphs for one in backends)
        self.fast_paths = fast_paths.intersection(*(one.fast_paths for one in backends))
        if not can_be_captured:
            self.fast_paths -= {FastPath.PROMPT_GRAPHS}

    def prefill(self, graph_tokens: int | None = None) -> AttentionMetadata:
        mixers = AttentionMetadata({group: create() for group, create in self._delta_rules.items()})
        mixers |= {group: one.prefill(graph_tokens) for group, one in self._attention.items()}
        return mixers

    def decode(self, graph_rows: int | None = None, queries: int = 1) -> AttentionMetadata:
        mixers = AttentionMetadata(
            {group: create(graph_rows) for group, create in self._delta_rules.items()}
        )
        mixers |= {group: one.decode(graph_rows, queries) for group, one in self._attention.items()}
        return mixers


def _choose(
    attention_spec: AttentionSpec, config: OutriderConfig, fast_paths: FastPaths
) -> AttentionBackend:
    attention_spec = replace(attention_spec, invariant=config.kernel.deterministic)
    try:
        backend, reason = choose_backend(attention_spec, config.kernel.attention, fast_paths)
    except UnavailableError as error:
        raise StartupError(f"cannot use ATTENTION={config.kernel.attention}: {error}") from error
    where = f" in windows of {attention_spec.window}" if attention_spec.window else ""
    log.info("attention%s: %s (%s)", where, backend.name, reason)
    return backend
