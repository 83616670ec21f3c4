"""The gated delta rule for prefill: chunks of 64 tokens, on the tensor cores.

With S the matrix before a chunk, g the log decays summed from its start, and D[i, j] = exp(g[i] -
g[j]) for j <= i, the token-by-token updates of a chunk come to:

    T = inverse(I + strictly_lower(beta * D * (K @ K.T))) @ diag(beta)
    P = D * (Q @ K.T)
    deltas = T @ (V - exp(g) * (K @ S))
    outputs = exp(g) * (Q @ S) + P @ deltas
    S = exp(g[-1]) * S + K.T @ (exp(g[-1] - g) * deltas)

T and P do not depend on S, so all chunks find theirs at once. Only the last three lines run chunk
after chunk. Both are triangular, so their diagonal blocks serve for any part of a chunk: a
checkpoint may fall anywhere.

With a decay for each channel, the decays go inside the products, onto the channels of Q and K.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from outrider_kernels.attention import SequenceBatch
from outrider_kernels.attention.flashdecoding import tiles
from outrider_kernels.linear_attention.chunked.elementwise import convolve, gated_norm
from outrider_kernels.linear_attention.chunked.recurrence import recur, solve
from outrider_kernels.linear_attention.plan import CHUNK_TOKENS, ChunkPlan
from outrider_kernels.linear_attention.reference import DeltaRuleSpec, DeltaRuleWeights

_CONV_TOKENS, _CONV_HEADS, _NORM_TOKENS = 4, 8, 16  # of a program
_MIN_BUSY_SHARE = 0.7  # of the SMs, on average, for whole heads to beat half heads


class RecurrenceTiling(NamedTuple):
    """The recurrence's launch configuration."""

    block_v: int  # columns of the matrix
    warps: int
    stages: int


def can_chunk(spec: DeltaRuleSpec, device: torch.device) -> bool:
    """Triton uses no tensor cores before Ampere, and wider keys would not fit in shared memory."""
    return tiles.capability(device) >= (8, 0) and spec.key_dim <= 128


def recurrence_tilings(
    dtype: torch.dtype, device: torch.device, by_channel: bool
) -> list[RecurrenceTiling]:
    """The first is for few sequences, and the last for enough of them to fill the GPU."""
    if dtype == torch.float32:
        return [RecurrenceTiling(16, 8, 1)]
    is_hopper = tiles.capability(device)[0] == 9
    if by_channel:  # the decays take registers and shared memory
        return [RecurrenceTiling(64, 8, 2 if is_hopper else 1)]
    if is_hopper:
        return [RecurrenceTiling(64, 4, 3), RecurrenceTiling(128, 8, 3)]
    return [RecurrenceTiling(64, 4, 2)]


class ChunkedDeltaRule:
    """Its rounding depends on where a prompt is cut into steps."""

    def __init__(
        self, spec: DeltaRuleSpec, page_tokens: int, device: torch.device, graph_tokens: int | None
    ) -> None:
        self._spec = spec
        self._page_tokens = page_tokens
        self._device = device
        self._graph_tokens = graph_tokens
        self._plan = ChunkPlan(device, graph_tokens)
        self._busy_heads = _MIN_BUSY_SHARE * tiles.multiprocessors(device)
        self._fills_gpu = self._has_run = False

    def plan(self, sequences: SequenceBatch) -> None:
        self._sequences, self._chunks = sequences, self._plan.chunks(sequences)
        if self._graph_tokens is None:
            longest = -(-sequences.query_counts.max() // CHUNK_TOKENS)
            self._fills_gpu = len(self._chunks) * self._spec.values > self._busy_heads * longest

    def run(
        self,
        projected: Tensor,
        beta_dt: Tensor,
        weights: DeltaRuleWeights,
        cache: Tensor,
        out: Tensor,
    ) -> None:
        """`out` holds the values, then the outputs before their norm, and at last the result."""
        batch, spec, tokens, chunks = self._sequences, self._spec, len(out), self._chunks
        block_k, block_v = (max(triton.next_power_of_2(dim), 16) for dim in spec[2:4])
        qk = out.new_empty(tokens, 2 * spec.keys * spec.key_dim)
        mixers = out.new_empty(tokens, spec.values, 2, CHUNK_TOKENS)  # rows of T and P
        decays = out.new_empty(tokens, spec.values, spec.decays, dtype=torch.float32)  # g, base 2
        table = batch.page_table
        shared = (
            *(projected, out, cache, table, table.stride(0), batch.computed_tokens, batch.rows),
            *(batch.query_starts, projected.stride(0), *cache.stride()[:2], self._page_tokens),
            *spec.sizes,
        )
        blocks = sum(triton.cdiv(n, _CONV_HEADS) for n in (2 * spec.keys, spec.values))
        convolve[(CHUNK_TOKENS // _CONV_TOKENS * blocks, len(chunks))](
            *(chunks, weights.conv_weight, qk, *shared, block_k, block_v, _CONV_TOKENS),
            _CONV_HEADS,
        )
        solve[(spec.values, len(chunks))](
            *(chunks, batch.query_starts, qk, beta_dt, weights.decay_rates, weights.dt_bias),
            *(mixers, decays, beta_dt.stride(0), *spec[:3], block_k, spec.decays_by_channel),
            num_warps=8 if out.dtype == torch.float32 or spec.decays_by_channel else 4,
        )
        tilings = recurrence_tilings(out.dtype, self._device, spec.decays_by_channel)
        chosen = tilings[-1 if self._fills_gpu else 0]
        # The first run also launches the other on no sequence, so that any warm-up compiles both.
        for tiling in [chosen] if self._has_run else tilings:
            columns = min(tiling.block_v, block_v)
            sequences = len(batch.query_counts) if tiling == chosen else 0
            recur[(triton.cdiv(spec.value_dim, columns), spec.values, sequences)](
                *(qk, mixers, decays, *shared, block_k, columns, tiling.stages),
                spec.decays_by_channel,
                num_warps=tiling.warps if columns == tiling.block_v else 4,
            )
        self._has_run = True
        gated_norm[(CHUNK_TOKENS // _NORM_TOKENS * spec.values, len(chunks))](
            *(chunks, weights.norm_weight, weights.eps, *shared, block_v, _NORM_TOKENS),
            weights.gate_activation,
        )
