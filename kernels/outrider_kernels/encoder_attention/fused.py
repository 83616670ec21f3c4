"""Bidirectional attention over packed sequences, in Triton.

A program has a run of tokens and a head, and does the blocks of queries that start in that run. So
the grid does not depend on the sequences, and nothing is planned on the host. Blocks and tiles
count from their sequence's start, so no bit of a result depends on the other sequences.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.attention.flashdecoding import tiles
from outrider_kernels.attention.flashdecoding.biased import count_below, load_bias
from outrider_kernels.attention.flashdecoding.tiles import AttentionTiling, init_softmax
from outrider_kernels.attention.relative_bias import describe_bias

_SHORT_RUN = 16  # tokens; in a small batch, short sequences then get programs of their own


def encoder_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    starts: Tensor,
    scale: float,
    window: int | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    tokens, heads, head_dim = queries.shape
    out = queries.new_empty(tokens, heads * head_dim)
    block_dim = max(triton.next_power_of_2(head_dim), 16)
    tiling = _tiling(queries, block_dim, is_plain=window is None and bias is None)
    fills_device = tokens * heads >= tiling.block_m * tiles.multiprocessors(queries.device)
    run_tokens = tiling.block_m if fills_device else _SHORT_RUN
    _encoder_attention[(triton.cdiv(tokens, run_tokens), heads)](
        *(queries, queries.stride(0), keys, keys.stride(0), values, values.stride(0), out),
        *(starts, len(starts) - 1, tokens, run_tokens, *describe_bias(bias, heads)),
        SCALE_LOG2=scale * math.log2(math.e),
        WINDOW=window,
        HEADS=heads,
        GROUP=heads // keys.shape[1],
        HEAD_DIM=head_dim,
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        BLOCK_DIM=block_dim,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out


def _tiling(queries: Tensor, block_dim: int, *, is_plain: bool) -> AttentionTiling:
    major = tiles.capability(queries.device)[0]
    if queries.itemsize == 4 or major < 8:  # without tensor cores
        return AttentionTiling(32 if block_dim <= 128 else 16, 32 if block_dim <= 64 else 16, 4, 2)
    if block_dim > 128:
        return AttentionTiling(64, 32, 4, 2)
    if not is_plain:  # a window wastes less of a small block, and a bias takes registers
        return AttentionTiling(64, 64, 4, 2)
    return AttentionTiling(128, 64, 8, 3 if major == 9 or block_dim <= 64 else 2)


@triton.jit(
    do_not_specialize=["sequence_count", "token_count", "run_tokens"],
    do_not_specialize_on_alignment=["starts_ptr"],
)
def _encoder_attention(
    queries_ptr: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    keys_ptr: tl.tensor,
    KEY_STRIDE: tl.constexpr,
    values_ptr: tl.tensor,
    VALUE_STRIDE: tl.constexpr,
    out_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    sequence_count: tl.tensor,
    token_count: tl.tensor,
    run_tokens: tl.tensor,
    bias_ptr: tl.tensor,
    REACH: tl.constexpr,
    SCALE_LOG2: tl.constexpr,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    run_start, head = tl.program_id(0) * run_tokens, tl.program_id(1)
    run_end = tl.minimum(run_start + run_tokens, token_count)
    used_end = tl.minimum(tl.load(starts_ptr + sequence_count).to(tl.int32), run_end)
    rows, dims = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    out_ptr += head * HEAD_DIM
    if used_end < run_end:
        padding = tl.maximum(used_end, run_start).to(tl.int64) + rows
        zeros = tl.zeros([BLOCK_M, BLOCK_DIM], out_ptr.dtype.element_ty)
        is_padding = (padding < run_end) & (dims < HEAD_DIM)
        tl.store(out_ptr + padding * (HEADS * HEAD_DIM) + dims, zeros, is_padding)

    first_sequence = count_below(starts_ptr + 1, sequence_count, run_start + 1)
    for sequence in range(first_sequence, count_below(starts_ptr, sequence_count, used_end)):
        start = tl.load(starts_ptr + sequence).to(tl.int64)
        count = (tl.load(starts_ptr + sequence + 1) - start).to(tl.int32)
        # A run is no longer than a block, so at most one of a sequence's blocks starts in it.
        first_query = tl.cdiv(tl.maximum(run_start - start, 0), BLOCK_M).to(tl.int32) * BLOCK_M
        if (first_query < count) & (start + first_query < run_end):
            positions = first_query + rows
            inside = (positions < count) & (dims < HEAD_DIM)
            at = (start + positions) * QUERY_STRIDE + head * HEAD_DIM + dims
            queries = tl.load(queries_ptr + at, inside, 0.0)
            keys = keys_ptr + start * KEY_STRIDE + head // GROUP * HEAD_DIM
            values = values_ptr + start * VALUE_STRIDE + head // GROUP * HEAD_DIM
            m_i, l_i, acc = init_softmax(BLOCK_M, BLOCK_DIM)
            if WINDOW is None:  # whole tiles need no mask
                first, end = count // BLOCK_N * BLOCK_N, count
                m_i, l_i, acc = _add_keys(
                    queries, m_i, l_i, acc, keys, values, 0, first, positions, bias_ptr, head,
                    KEY_STRIDE, VALUE_STRIDE, REACH, SCALE_LOG2, WINDOW, HEAD_DIM, BLOCK_N, False,
                )  # fmt: skip
            else:
                first = tl.maximum(first_query - WINDOW, 0)
                end = tl.minimum(first_query + BLOCK_M + WINDOW, count)
            m_i, l_i, acc = _add_keys(
                queries, m_i, l_i, acc, keys, values, first, end, positions, bias_ptr, head,
                KEY_STRIDE, VALUE_STRIDE, REACH, SCALE_LOG2, WINDOW, HEAD_DIM, BLOCK_N, True,
            )  # fmt: skip
            result = acc / tl.maximum(l_i, 1e-30)[:, None]  # rows past the end may see no key
            tl.store(out_ptr + (start + positions) * (HEADS * HEAD_DIM) + dims, result, inside)


@triton.jit
def _add_keys(
    queries: tl.tensor,
    m_i: tl.tensor,
    l_i: tl.tensor,
    acc: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    query_positions: tl.tensor,
    bias_ptr: tl.tensor,
    head: tl.tensor,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    REACH: tl.constexpr,
    SCALE_LOG2: tl.constexpr,
    WINDOW: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds the sequence's keys in [first, end) to the online softmax."""
    dims = tl.arange(0, queries.shape[1])[None, :]
    # Without a bias, the scale is folded into the exponent's multiply-add.
    late_scale: tl.constexpr = SCALE_LOG2 if bias_ptr is None else 1.0
    for start in range(first, end, BLOCK_N):
        positions = start + tl.arange(0, BLOCK_N)
        inside = dims < HEAD_DIM
        if MASKED:
            inside = inside & (positions[:, None] < end)
        keys = tl.load(keys_ptr + positions[:, None] * KEY_STRIDE + dims, inside, 0.0)
        values = tl.load(values_ptr + positions[:, None] * VALUE_STRIDE + dims, inside, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        offsets = positions[None, :] - query_positions
        if bias_ptr is not None:
            scores = scores * SCALE_LOG2 + load_bias(bias_ptr, head, offsets, REACH)
        if MASKED:
            scores = tl.where(positions[None, :] < end, scores, float("-inf"))
        if WINDOW is not None:
            scores = tl.where(tl.abs(offsets) <= WINDOW, scores, float("-inf"))
        m_new = tl.maximum(m_i, tl.max(scores, 1) * late_scale)
        weights, rescale = tl.exp2(scores * late_scale - m_new[:, None]), tl.exp2(m_i - m_new)
        m_i, l_i = m_new, l_i * rescale + tl.sum(weights, 1)
        acc *= rescale[:, None]
        acc = tl.dot(weights.to(values.dtype), values, acc, input_precision="ieee")
    return m_i, l_i, acc
