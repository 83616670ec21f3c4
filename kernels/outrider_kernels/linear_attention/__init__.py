"""Linear attention by the gated delta rule, over a cache of states. `reference` defines it."""

from typing import Protocol

import torch
from torch import Tensor

from outrider_kernels.attention import SequenceBatch
from outrider_kernels.cpu import library_for
from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.linear_attention.cpu import CpuDeltaRule
from outrider_kernels.linear_attention.reference import (
    CONV_KERNEL_SIZE,
    DeltaRuleSpec,
    DeltaRuleWeights,
    TorchDeltaRule,
)

__all__ = ["CONV_KERNEL_SIZE", "DeltaRule", "DeltaRuleSpec", "DeltaRuleWeights", "delta_rule_for"]


class DeltaRule(Protocol):
    """Planned once a step and run once a layer, as attention is."""

    def plan(self, sequences: SequenceBatch) -> None: ...

    def run(
        self, projected: Tensor, parameters: DeltaRuleWeights, cache: Tensor, out: Tensor
    ) -> None: ...


def delta_rule_for(
    heads: DeltaRuleSpec,
    page_tokens: int,
    device: torch.device,
    fast_paths: FastPaths,
    graph_sequences: int | None = None,
) -> DeltaRule:
    """With `graph_sequences`, the most in a plan, `run` can be captured where attention's can."""
    if device.type == "cuda":
        from outrider_kernels.linear_attention.fused import FusedDeltaRule

        return FusedDeltaRule(heads, page_tokens, device, graph_sequences)
    library = library_for(fast_paths)
    return TorchDeltaRule(heads, page_tokens) if library is None else CpuDeltaRule(heads, library)
