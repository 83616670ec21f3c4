"""The Triton kernels that cache the indexer's keys, and attend to a list of latents."""

import triton
import triton.language as tl

from outrider_kernels.attention.flashdecoding.merging import store_partial
from outrider_kernels.dependent_launch import pdl_wait
from outrider_kernels.latent_attention.flashdecoding.attention_kernels import attend_to_latents
from outrider_kernels.sparse_attention.indexer import rotate


@triton.jit(do_not_specialize=["slots_ptr"])
def rope_and_cache_index(
    queries_ptr: tl.tensor | None,
    keys_ptr: tl.tensor,
    key_stride: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    eps: tl.tensor,
    cos_sin_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    ROTARY_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one token."""
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_DIM)[None, :]
    weight = tl.load(weight_ptr + dims, dims < HEAD_DIM, 0.0).to(tl.float32)
    bias = tl.load(bias_ptr + dims, dims < HEAD_DIM, 0.0).to(tl.float32)
    pdl_wait(PDL)
    cos_sin_ptr += token * ROTARY_DIM
    key = tl.load(keys_ptr + token * key_stride + dims, dims < HEAD_DIM, 0.0).to(tl.float32)
    key = tl.where(dims < HEAD_DIM, key - tl.sum(key) / HEAD_DIM, 0.0)
    key = key * tl.rsqrt(tl.sum(key * key) / HEAD_DIM + eps) * weight + bias
    cache_ptr += tl.load(slots_ptr + token).to(tl.int64) * HEAD_DIM
    tl.store(cache_ptr + dims, rotate(key, cos_sin_ptr, ROTARY_DIM, ROTARY_DIM), dims < HEAD_DIM)
    if queries_ptr is not None:
        heads = tl.arange(0, BLOCK_HEADS)[:, None]
        ptrs = queries_ptr + (token * HEADS + heads) * HEAD_DIM + dims
        inside = (heads < HEADS) & (dims < HEAD_DIM)
        queries = tl.load(ptrs, inside, 0.0).to(tl.float32)
        queries = rotate(queries, cos_sin_ptr, ROTARY_DIM, ROTARY_DIM)
        tl.debug_barrier()  # in place, no warp may write what another has yet to read
        tl.store(ptrs, queries, inside)


@triton.jit(do_not_specialize=["selected_ptr", "positions_ptr"])
def attend_to_selected(
    queries_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    selected_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    log_sums_ptr: tl.tensor,
    SELECTED_STRIDE: tl.constexpr,
    L: tl.constexpr,
    SCALE_LOG2: tl.constexpr,
    TOP_TOKENS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one split of one token's latents, for `BLOCK_M` heads."""
    pdl_wait(PDL)
    GROUPS: tl.constexpr = (L.HEADS + BLOCK_M - 1) // BLOCK_M
    token, splits = (tl.program_id(0) // GROUPS).to(tl.int64), tl.num_programs(1)
    heads = tl.program_id(0) % GROUPS * BLOCK_M + tl.arange(0, BLOCK_M)
    key_count = tl.minimum(tl.load(positions_ptr + token).to(tl.int32) + 1, TOP_TOKENS)
    span = tl.cdiv(key_count, splits * BLOCK_N) * BLOCK_N
    first = tl.program_id(1) * span
    end = tl.minimum(first + span, key_count)
    rows, used = token * L.HEADS + heads, heads < L.HEADS
    m_i, l_i, acc = attend_to_latents(
        queries_ptr + rows * L.SLOT_DIM, used, cache_ptr, selected_ptr + token * SELECTED_STRIDE,
        first, end, tl.full([BLOCK_M], TOP_TOKENS, tl.int32), L, SCALE_LOG2, 1, BLOCK_N,
    )  # fmt: skip
    if splits == 1:
        ranks = tl.arange(0, L.BLOCK_RANK)[None, :]
        inside = used[:, None] & (ranks < L.RANK)
        tl.store(out_ptr + rows[:, None] * L.RANK + ranks, acc / l_i[:, None], inside)
    else:
        at = rows[:, None] * splits + tl.program_id(1)
        store_partial(partials_ptr, log_sums_ptr, at, used[:, None], m_i, l_i, acc, L.RANK)
