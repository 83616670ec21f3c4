"""Verifies drafts with the gated delta rule in Triton: a kernel a layer, and one to commit all.

Verifying reads a head's state once and writes none of it. It saves each token's rank-1 update and
the convolution's inputs. Committing mostly appends those updates to the log of `state.py`.
"""

import math

import numpy as np
import torch
import triton
from torch import Tensor

from outrider_kernels.attention import SequenceBatch
from outrider_kernels.dependent_launch import launch_options
from outrider_kernels.linear_attention.reference import DeltaRuleSpec, DeltaRuleWeights
from outrider_kernels.linear_attention.verify.commit import commit
from outrider_kernels.linear_attention.verify.forward import verify
from outrider_kernels.linear_attention.workspace import (
    LayerTable,
    VerifyShape,
    VerifyWorkspace,
)
from outrider_kernels.transfer import StaticBuffer

_PREFETCH_PROGRAMS = 128  # as in decoding
_COMMIT_FLOATS = 4096  # of a matrix at a time, so that many programs fit an SM


class VerifyDeltaRule:
    """A program runs one head of one sequence, token by token, with the matrix in registers."""

    def __init__(
        self,
        spec: DeltaRuleSpec,
        shape: VerifyShape,
        workspace: VerifyWorkspace,
        *,
        pdl: bool = False,
    ) -> None:
        assert shape.queries <= shape.page_tokens, "a commit writes at most two slots"
        self._spec, self._shape, self._workspace, self._pdl = spec, shape, workspace, pdl
        self._blocks = [triton.next_power_of_2(dim) for dim in (spec.key_dim, spec.value_dim)]
        self._count = StaticBuffer(1, torch.int32, workspace.device)
        self._layers = LayerTable(workspace)
        self._resize(shape.graph_rows or 0)

    def _resize(self, size: int) -> None:
        spec, workspace, channels = self._spec, self._workspace, self._spec.channels
        tokens = size * self._shape.queries
        # For each token: the convolution's inputs, the keys, the deltas and the decays' logarithms.
        widths = (sum(channels), channels[1], channels[2], spec.values * spec.decays)
        kinds = zip(widths, (workspace.dtype, *[torch.float32] * 3), strict=True)
        self._size = size
        self._saved = workspace.take(*((workspace.layers * tokens * n, of) for n, of in kinds))

    def plan(self, sequences: SequenceBatch) -> None:
        self._sequences, planned = sequences, len(sequences.kv_counts)
        self._count.write(np.array([planned], np.int32))
        if self._shape.graph_rows is None and planned != self._size:
            self._resize(planned)

    def run(
        self,
        projected: Tensor,
        beta_dt: Tensor,
        weights: DeltaRuleWeights,
        cache: Tensor,
        out: Tensor,
    ) -> None:
        spec, layer = self._spec, self._layers.index_of(cache)
        floats = (spec.key_dim, spec.value_dim, cache.stride(0), cache.storage_offset())
        prefetches = self._pdl and math.gcd(*floats) % 4 == 0
        verify[(spec.values, self._size)](
            *(projected, projected.stride(0), beta_dt, beta_dt.stride(0), *weights[:5]),
            *(cache, *cache.stride()[:2], out, self._layers.places, layer, *self._shared()),
            weights.gate_activation,
            AHEAD=max(_PREFETCH_PROGRAMS // spec.values, 1) if prefetches else 0,
            num_warps=max(min(*self._blocks, 256) // 32, 1),
            **launch_options(self._pdl),
        )

    def commit(self, counts: Tensor) -> None:
        layers, (block_k, block_v) = self._layers, self._blocks
        commit[(self._spec.values, self._size, len(layers))](
            *(counts, layers.places, self._spec.cache_shape(1)[2], *self._shared()),
            BLOCK_ROWS=min(max(_COMMIT_FLOATS // block_v, 1), block_k),
            ALIGNMENT=layers.alignment,
            num_warps=max(min(*self._blocks, 128) // 32, 1),
        )

    def _shared(self) -> tuple[Tensor | int, ...]:
        batch, (page_tokens, queries, _) = self._sequences, self._shape
        located = (batch.page_table, batch.page_table.stride(0), batch.computed_tokens, batch.rows)
        sizes = (queries, *self._spec, *self._blocks, page_tokens)
        return *self._saved, *located, self._count.tensor, *sizes
