"""The kernels of decode with RoPE and the cache write fused in, built for latency.

A program finds its own KV split from the row's position. Its first tile of keys and values was
cached by earlier passes, so with PDL it loads that while the projection still runs.
"""

import triton
import triton.language as tl

from outrider_kernels.attention.flashdecoding.merging import merge_slice, store_split
from outrider_kernels.attention.flashdecoding.tiles import (
    first_visible,
    init_softmax,
    load_sinks,
    scale_scores,
)
from outrider_kernels.dependent_launch import pdl_wait


@triton.jit(do_not_specialize=["table_stride", "rows_ptr"])
def rope_and_attend(
    heads_ptr: tl.tensor,
    token_stride: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    table_stride: tl.tensor,
    rows_ptr: tl.tensor,
    computed_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    eps: tl.tensor,
    gates_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    NORMS_VALUES: tl.constexpr,
    NEW_HEADS: tl.constexpr,
    SCALE_LOG2: tl.constexpr,
    CAP_LOG2: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (KV heads, sequences, most splits). Split 0 also has the token's own key.

    `NEW_HEADS` heads for each KV head follow the queries: a key and a value, one that is both, or
    none if another layer has cached them.
    """
    kv_head, token, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row = tl.load(rows_ptr + token)
    position = tl.load(computed_ptr + row).to(tl.int32)
    first, split_keys, split_count = _splits(position, tl.num_programs(2), WINDOW, CHUNKED, BLOCK_N)
    if split >= split_count:
        return  # with no `pdl_wait`: split 0 waits, and the next kernel waits for it
    first += split * split_keys
    end = tl.minimum(first + split_keys, position)

    KEY_STRIDE: tl.constexpr = KV_HEADS * HEAD_DIM
    keys_ptr += kv_head * HEAD_DIM
    values_ptr += kv_head * HEAD_DIM
    pages_ptr = page_table_ptr + row * table_stride
    q_rows, dims = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    in_head, positions = dims < HEAD_DIM, first + tl.arange(0, BLOCK_N)[:, None]
    own_page = tl.load(pages_ptr + position // PAGE_TOKENS).to(tl.int64)
    own_at = (own_page * PAGE_TOKENS + position % PAGE_TOKENS) * KEY_STRIDE + dims
    pages = tl.load(pages_ptr + positions // PAGE_TOKENS, positions < end, 0)
    keys, values, pages = _load_tile(
        keys_ptr, values_ptr, pages_ptr, pages, positions, end,
        KEY_STRIDE, HEAD_DIM, PAGE_TOKENS, BLOCK_DIM,
    )  # fmt: skip
    m_i, l_i, acc = init_softmax(BLOCK_M, BLOCK_DIM)
    if sinks_ptr is not None:
        m_sinks, l_sinks = load_sinks(sinks_ptr, kv_head * GROUP + tl.arange(0, BLOCK_M) % GROUP)
        m_i, l_i = tl.where(split == 0, m_sinks, m_i), tl.where(split == 0, l_sinks, l_i)
    query_norm = None
    key_norm = None
    if query_norm_ptr is not None:
        query_norm = _load_pairs(query_norm_ptr, HEAD_DIM, BLOCK_DIM)
        if NEW_HEADS > 0:
            key_norm = _load_pairs(key_norm_ptr, HEAD_DIM, BLOCK_DIM)
    pdl_wait(PDL)

    # Every load comes before the first use, so that their latencies overlap.
    heads_ptr += token * token_stride
    queries_at = (kv_head * GROUP + q_rows % GROUP) * HEAD_DIM
    raw_queries = _load_pairs(heads_ptr + queries_at, HEAD_DIM, BLOCK_DIM)
    if NEW_HEADS == 0:
        key = tl.load(keys_ptr + own_at, in_head, 0.0)
        value = tl.load(values_ptr + own_at, in_head, 0.0)
    else:
        key_ptr = heads_ptr + (KV_HEADS * GROUP + kv_head) * HEAD_DIM
        raw_key = _load_pairs(key_ptr, HEAD_DIM, BLOCK_DIM)
        value = tl.load(key_ptr + (NEW_HEADS - 1) * KEY_STRIDE + dims, in_head, 0.0)
    rotation = None
    if cos_sin_ptr is not None:
        rotation = _load_pairs(cos_sin_ptr + token * HEAD_DIM, HEAD_DIM, BLOCK_DIM)
    if gates_ptr is not None:
        gates_ptr += token * token_stride + queries_at + dims
        gates = tl.load(gates_ptr, in_head, 0.0)

    queries = _norm_and_rotate(raw_queries, query_norm, rotation, eps, HEAD_DIM).to(value.dtype)
    if NEW_HEADS > 0:
        key = _norm_and_rotate(raw_key, key_norm, rotation, eps, HEAD_DIM).to(value.dtype)
        if NORMS_VALUES:
            value = (value * _inverse_rms(value.to(tl.float32), eps, HEAD_DIM)).to(value.dtype)
        writes = dims < (split == 0).to(tl.int32) * HEAD_DIM
        tl.store(keys_ptr + own_at, key, writes)
        tl.store(values_ptr + own_at, value, writes)
    product = tl.sum(queries.to(tl.float32) * key.to(tl.float32), 1)
    score = tl.where(split == 0, scale_scores(product, SCALE_LOG2, CAP_LOG2), float("-inf"))
    m_new = tl.maximum(m_i, score)
    weight = tl.exp2(score - m_new)
    m_i, l_i = m_new, l_i * tl.exp2(m_i - m_new) + weight
    acc += weight[:, None] * value.to(tl.float32)

    for start in range(first, end, BLOCK_N):
        next_keys, next_values, pages = _load_tile(
            keys_ptr, values_ptr, pages_ptr, pages,
            start + BLOCK_N + tl.arange(0, BLOCK_N)[:, None], end,
            KEY_STRIDE, HEAD_DIM, PAGE_TOKENS, BLOCK_DIM,
        )  # fmt: skip
        products = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        scores = scale_scores(products, SCALE_LOG2, CAP_LOG2)
        scores = tl.where(start + tl.arange(0, BLOCK_N)[None, :] < end, scores, float("-inf"))
        m_new = tl.maximum(m_i, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - m_new[:, None]), tl.exp2(m_i - m_new)
        m_i, l_i = m_new, l_i * rescale + tl.sum(weights, 1)
        acc = tl.dot(
            weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee"
        )
        keys, values = next_keys, next_values

    if gates_ptr is not None:  # the merge is linear, so each split can apply them
        acc *= tl.sigmoid(gates.to(tl.float32))
    store_split(
        m_i, l_i, acc, out_ptr, partials_ptr, lse_ptr, token, kv_head,
        token * tl.num_programs(2) + split, split_count, 1, KV_HEADS, GROUP, HEAD_DIM,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows_ptr", "max_splits"])
def merge_by_position(
    out_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    computed_ptr: tl.tensor,
    max_splits: tl.tensor,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    MERGE_PARTIALS: tl.constexpr,
    MERGE_DIMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Merge the partials of `rope_and_attend`."""
    position = tl.load(computed_ptr + tl.load(rows_ptr + tl.program_id(2))).to(tl.int32)
    _, _, split_count = _splits(position, max_splits, WINDOW, CHUNKED, BLOCK_N)
    merge_slice(
        out_ptr, partials_ptr, lse_ptr, tl.program_id(2) * max_splits, split_count,
        1, KV_HEADS, GROUP, HEAD_DIM, MERGE_PARTIALS, MERGE_DIMS, PDL,
    )  # fmt: skip


@triton.jit
def _splits(
    position: tl.tensor,
    max_splits: tl.tensor,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For the visible keys before `position`: the first, how many a split has, and the splits."""
    first = first_visible(position, WINDOW, CHUNKED)
    tiles = tl.maximum(tl.cdiv(position - first, BLOCK_N), 1)
    split_tiles = tl.cdiv(tiles, max_splits)
    return first, split_tiles * BLOCK_N, tl.cdiv(tiles, split_tiles)


@triton.jit
def _load_tile(
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    pages: tl.tensor,
    positions: tl.tensor,
    end: tl.tensor,
    KEY_STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The keys and values at `positions`, which are in `pages`, and the next tile's pages."""
    dims, following = tl.arange(0, BLOCK_DIM)[None, :], positions + positions.shape[0]
    at = (pages.to(tl.int64) * PAGE_TOKENS + positions % PAGE_TOKENS) * KEY_STRIDE + dims
    inside = (positions < end) & (dims < HEAD_DIM)
    return (
        tl.load(keys_ptr + at, inside, 0.0),
        tl.load(values_ptr + at, inside, 0.0),
        tl.load(pages_ptr + following // PAGE_TOKENS, following < end, 0),
    )


@triton.jit
def _load_pairs(
    heads_ptr: tl.tensor, HEAD_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each channel, and its partner in RoPE, as [heads, BLOCK_DIM] in float32."""
    HALF: tl.constexpr = HEAD_DIM // 2
    RUN: tl.constexpr = HALF & -HALF  # tells the compiler that it may use wide loads
    dims = tl.arange(0, BLOCK_DIM)
    partners = tl.max_contiguous(tl.multiple_of((dims + HALF) % HEAD_DIM, RUN), RUN)
    inside = (dims < HEAD_DIM)[None, :]
    return (
        tl.load(heads_ptr + dims[None, :], inside, 0.0).to(tl.float32),
        tl.load(heads_ptr + partners[None, :], inside, 0.0).to(tl.float32),
    )


@triton.jit
def _norm_and_rotate(
    pairs: "tuple[tl.tensor, tl.tensor]",
    norm: "tuple[tl.tensor, tl.tensor] | None",
    rotation: "tuple[tl.tensor, tl.tensor] | None",
    eps: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """The heads, the norm's weight and the cosines and sines all come from `_load_pairs`."""
    heads, partners = pairs
    scale = 1.0
    if norm is not None:
        scale = _inverse_rms(heads, eps, HEAD_DIM)
        heads, partners = heads * norm[0], partners * norm[1]
    if rotation is not None:
        is_low = tl.arange(0, heads.shape[1])[None, :] < HEAD_DIM // 2
        cos = tl.where(is_low, rotation[0], rotation[1])
        heads = heads * cos + partners * tl.where(is_low, -rotation[1], rotation[0])
    return heads * scale


@triton.jit
def _inverse_rms(heads: tl.tensor, eps: tl.tensor, HEAD_DIM: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(heads * heads, 1)[:, None] / HEAD_DIM + eps)
