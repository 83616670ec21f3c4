"""The index arithmetic around a forward pass, most of it for drafts.

On a GPU each PyTorch op costs a launch, so each of these is one kernel. All can be captured.
"""

from typing import Protocol

import torch
from torch import Tensor

from outrider_kernels.indexing import reference
from outrider_kernels.indexing.reference import (
    NO_TOKEN,
    DraftInputs,
    FixedLength,
    HeadState,
    RowState,
)
from outrider_kernels.paged_tokens import PagedTokens

__all__ = [
    "NO_TOKEN", "DraftInputs", "FixedLength", "HeadState", "IndexingOps", "RowState",
    "indexing_ops_for",
]  # fmt: skip


class IndexingOps(Protocol):
    """One device's implementation. `reference.py` documents the ops."""

    def slots(self, tokens: PagedTokens) -> Tensor: ...

    def draft_inputs(
        self, state: RowState, head: HeadState, rows: Tensor, count: int
    ) -> DraftInputs: ...

    def tokens_to_verify(
        self, state: RowState, rows: Tensor, drafts: Tensor
    ) -> tuple[Tensor, Tensor]: ...

    def previous_features(
        self, head: HeadState, features: Tensor, rows: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]: ...

    def keep_features(
        self, head: HeadState, features: Tensor, rows: Tensor, positions: Tensor
    ) -> None: ...

    def accept(
        self,
        state: RowState,
        rows: Tensor,
        advances: Tensor,
        drafts: Tensor,
        sampled: tuple[Tensor, Tensor],
        fixed: FixedLength | None,
    ) -> tuple[Tensor, Tensor]: ...


def indexing_ops_for(device: torch.device) -> IndexingOps:
    if device.type == "cuda":
        from outrider_kernels.indexing import fused

        return fused
    return reference
