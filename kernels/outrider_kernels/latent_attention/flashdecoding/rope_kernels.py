"""RoPE for latent attention, and a new token's way into the cache."""

import triton
import triton.language as tl

from outrider_kernels.dependent_launch import pdl_wait


@triton.jit(do_not_specialize=["slots_ptr"])
def rope_and_cache_latents(
    queries_ptr: tl.tensor,
    query_stride: tl.tensor,
    new_ptr: tl.tensor,
    new_stride: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    cos_sin_ptr: tl.tensor | None,
    slots_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    L: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """For each token, one program writes the cache, and one rotates the queries in place."""
    token = tl.program_id(0).to(tl.int64)
    pdl_wait(PDL)
    if tl.program_id(1) == 0:
        cache_token(token, new_ptr, new_stride, norm_ptr, eps, cos_sin_ptr, slots_ptr, cache_ptr, L)
    else:
        heads = tl.arange(0, BLOCK_HEADS)[:, None]
        ptrs = queries_ptr + token * query_stride + heads * L.QUERY_DIM + L.NOPE_DIM
        rotate(ptrs, ptrs, heads < L.HEADS, cos_sin_ptr, token, L)


@triton.jit
def cache_token(
    token: tl.tensor,
    new_ptr: tl.tensor,
    new_stride: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    cos_sin_ptr: tl.tensor | None,
    slots_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    L: tl.constexpr,
) -> None:
    """Write its normed latent and its rotated key."""
    ranks = tl.arange(0, L.BLOCK_RANK)[None, :]
    new_ptr += token * new_stride
    cache_ptr += tl.load(slots_ptr + token).to(tl.int64) * L.SLOT_DIM
    latent = tl.load(new_ptr + ranks, ranks < L.RANK, 0.0).to(tl.float32)
    weight = tl.load(norm_ptr + ranks, ranks < L.RANK, 0.0).to(tl.float32)
    one_row = tl.arange(0, 1)[:, None] == 0
    rotate(new_ptr + L.RANK, cache_ptr + L.RANK, one_row, cos_sin_ptr, token, L)
    scale = tl.rsqrt(tl.sum(latent * latent) / L.RANK + eps)
    tl.store(cache_ptr + ranks, latent * scale * weight, ranks < L.RANK)


@triton.jit
def rotate(
    source_ptrs: tl.tensor,
    target_ptrs: tl.tensor,
    used: tl.tensor,
    cos_sin_ptr: tl.tensor | None,
    tokens: tl.tensor,
    L: tl.constexpr,
) -> None:
    """Copy rows of `ROPE_DIM`, rotated if there are angles. Arguments are scalars or [rows, 1]."""
    HALF: tl.constexpr = L.ROPE_DIM // 2
    dims = tl.arange(0, L.BLOCK_ROPE // 2)[None, :]
    inside = (dims < HALF) & used
    low = tl.load(source_ptrs + dims, inside, 0.0).to(tl.float32)
    high = tl.load(source_ptrs + HALF + dims, inside, 0.0).to(tl.float32)
    if cos_sin_ptr is not None:
        angle_ptrs = cos_sin_ptr + tokens * L.ROPE_DIM + tl.broadcast_to(dims, inside.shape)
        cos, sin = tl.load(angle_ptrs, inside, 0.0), tl.load(angle_ptrs + HALF, inside, 0.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    tl.debug_barrier()  # in place, no warp may write what another has yet to read
    tl.store(target_ptrs + dims, low, inside)
    tl.store(target_ptrs + HALF + dims, high, inside)
