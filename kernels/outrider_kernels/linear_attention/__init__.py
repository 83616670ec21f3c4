"""Linear attention by the gated delta rule (Gated DeltaNet), over a cache of recurrent states."""

from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from outrider_kernels.attention import SequenceBatch
from outrider_kernels.cpu import library_for
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.linear_attention.cpu import CpuDeltaRule
from outrider_kernels.linear_attention.reference import (
    CONV_KERNEL_SIZE,
    DeltaRuleSpec,
    DeltaRuleWeights,
    TorchDeltaRule,
)
from outrider_kernels.linear_attention.replay import ReplayedDeltaRule
from outrider_kernels.linear_attention.workspace import VerifyShape, VerifyWorkspace

__all__ = [
    "CONV_KERNEL_SIZE",
    "DeltaRule",
    "DeltaRuleSpec",
    "DeltaRuleWeights",
    "VerifyShape",
    "VerifyWorkspace",
    "delta_rule_for",
    "verifying_delta_rule_for",
]


class DeltaRule(Protocol):
    """Planned once a step and run once a layer, like `AttentionImpl`."""

    def plan(self, sequences: SequenceBatch) -> None: ...

    def run(
        self,
        projected: Tensor,
        beta_dt: Tensor,
        weights: DeltaRuleWeights,
        cache: Tensor,
        out: Tensor,
    ) -> None:
        """Advances the states in `cache`. The inputs' rows may lie any distance apart.

        projected: [tokens, the q, k and v channels, then the output gates].
        beta_dt: [tokens, each value head's beta, then its dt or dts], before their activations.
        out: [tokens, value heads * value_dim], contiguous.
        """


class VerifyingDeltaRule(DeltaRule, Protocol):
    """Its `run` gives every token's output, but leaves the states as they were."""

    def commit(self, counts: Tensor) -> None:
        """Advances all layers' states by the first `counts` of each sequence's tokens."""


def delta_rule_for(
    spec: DeltaRuleSpec,
    page_tokens: int,
    device: torch.device,
    fast_paths: FastPaths,
    graph_size: int | None = None,
    *,
    decode: bool = False,
    invariant: bool = False,
) -> DeltaRule:
    """With `decode`, each sequence has one token. With `invariant`, chunking changes no bit.

    With `graph_size`, the most tokens that a plan may have, a graph can capture `run`.
    """
    if device.type == "cuda" and decode and not invariant:
        from outrider_kernels.linear_attention.decode import DecodeDeltaRule

        pdl = FastPath.DEPENDENT_LAUNCH in fast_paths
        return DecodeDeltaRule(spec, page_tokens, device, graph_size, pdl=pdl)
    if device.type == "cuda":
        from outrider_kernels.linear_attention.chunked import ChunkedDeltaRule, can_chunk
        from outrider_kernels.linear_attention.fused import FusedDeltaRule

        if can_chunk(spec, device) and not invariant:
            return ChunkedDeltaRule(spec, page_tokens, device, graph_size)
        return FusedDeltaRule(spec, page_tokens, device, graph_size if decode else None)
    if not spec.decays_by_channel and (library := library_for(fast_paths)):
        return CpuDeltaRule(spec, library)
    return TorchDeltaRule(spec, page_tokens, chunk_tokens=1 if invariant else 64)


def verifying_delta_rule_for(
    spec: DeltaRuleSpec,
    shape: VerifyShape,
    workspace: VerifyWorkspace,
    fast_paths: FastPaths,
    *,
    invariant: bool = False,
) -> VerifyingDeltaRule:
    """With `invariant`, outputs and states have the bits of decoding token by token."""
    if workspace.device.type == "cuda" and not invariant:
        from outrider_kernels.linear_attention.verify import VerifyDeltaRule

        return VerifyDeltaRule(spec, shape, workspace, pdl=FastPath.DEPENDENT_LAUNCH in fast_paths)
    made_for = (spec, shape.page_tokens, workspace.device, fast_paths)
    create = partial(delta_rule_for, *made_for, invariant=invariant)
    return ReplayedDeltaRule(create, spec.cache_shape, spec.input_size, shape, workspace)
