"""The route stage of MoE: from the router's scores to each token's experts and their weights."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import launch_options, pdl_wait
from outrider_kernels.moe.reference import TopKRouting

_TAKEN = tl.constexpr(-(2**31))  # below every score's key
_Scalars = tuple[tl.tensor, ...]


class Routes(NamedTuple):
    """The pairs, numbered token * slots + slot."""

    ids: Tensor  # [tokens, slots], int32: the experts
    weights: Tensor  # [tokens, slots], float32
    ranks: Tensor  # [tokens, slots], int32: a pair's place among its expert's, in no fixed order
    counts: Tensor  # [experts], int32: their pairs


def route(scores: Tensor, routing: TopKRouting, counts: Tensor, *, pdl: bool) -> Routes:
    """As `reference.route`. `counts` must be zero, and is counted up in place."""
    ids = counts.new_empty(len(scores), routing.slots)
    routes = Routes(ids, torch.empty_like(ids, dtype=torch.float32), torch.empty_like(ids), counts)
    _route[(len(scores),)](
        *(scores, *routes, scores.stride(0), len(counts) - routing.has_shared, routing),
        num_warps=1,  # whose reductions need no shared memory
        **launch_options(pdl),
    )
    return routes


@triton.jit
def _route(
    scores_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    ROUTED: tl.constexpr,
    ROUTING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    TOP_K: tl.constexpr = ROUTING.top_k
    SLOTS: tl.constexpr = ROUTING.slots
    token, slots = tl.program_id(0), tl.arange(0, triton.next_power_of_2(SLOTS))
    pdl_wait(PDL)
    scores_ptr += token.to(tl.int64) * STRIDE
    chosen, shares = choose_experts(scores_ptr, ROUTED, ROUTING)
    ids, weights = tl.zeros_like(slots), tl.zeros(slots.shape, tl.float32)
    for slot in tl.static_range(SLOTS):
        ids = tl.where(slots == slot, chosen[slot], ids)
        weights = tl.where(slots == slot, shares[slot], weights)
    # No sum depends on a pair's rank, so the order of the atomics changes no result.
    ranks = tl.atomic_add(counts_ptr + ids, 1, slots < TOP_K, sem="relaxed")
    if ROUTING.has_shared:
        ranks = tl.where(slots < TOP_K, ranks, token)
        tl.store(counts_ptr + ROUTED, tl.num_programs(0), token == 0)
    tl.store(ids_ptr + token * SLOTS + slots, ids, slots < SLOTS)
    tl.store(weights_ptr + token * SLOTS + slots, weights, slots < SLOTS)
    tl.store(ranks_ptr + token * SLOTS + slots, ranks, slots < SLOTS)


@triton.jit
def choose_experts(
    scores_ptr: tl.tensor, ROUTED: tl.constexpr, ROUTING: tl.constexpr
) -> tuple[tuple[tl.tensor, ...], tuple[tl.tensor, ...]]:
    """One token's experts, best first, and their weights, as tuples of scalars."""
    TOP_K: tl.constexpr = ROUTING.top_k
    SCORING: tl.constexpr = ROUTING.scoring
    RENORMALIZE: tl.constexpr = ROUTING.renormalize
    keys, gate, total = score_keys(scores_ptr, ROUTED), tl.full([], 1.0, tl.float32), 1.0
    if ROUTING.has_shared and ROUTING.gates_shared:
        gate = _sigmoid(tl.load(scores_ptr + ROUTED, cache_modifier=".cg").to(tl.float32))
    if SCORING == "softmax" and not RENORMALIZE:
        total = tl.sum(tl.where(keys == _TAKEN, 0.0, tl.exp(_score(keys) - _score(tl.max(keys)))))
    ids, best, shares, weights = (), (), (), ()  # type: _Scalars, _Scalars, _Scalars, _Scalars
    for slot in tl.static_range(TOP_K):
        expert, key, keys = take_best(keys)
        ids += (expert,)
        best += (_score(key),)
        if SCORING == "softmax":
            shares += (tl.exp(best[slot] - best[0]),)
        else:
            shares += (_sigmoid(best[slot]),)
    if RENORMALIZE:
        total = 0.0
        for slot in tl.static_range(TOP_K):
            total += shares[slot]
    for slot in tl.static_range(TOP_K):
        weights += (shares[slot] / total,)
    if ROUTING.has_shared:
        ids += (tl.full([], ROUTED, tl.int32),)
        weights += (gate,)
    return ids, weights


@triton.jit
def score_keys(scores_ptr: tl.tensor, ROUTED: tl.constexpr) -> tl.tensor:
    """A token's scores as integers of the same order, whose maximum takes a warp one instruction.

    NaN, as in padding, counts as the lowest score. The load bypasses L1, so it may precede a
    `pdl_wait` once the scores are known to be written.
    """
    experts = tl.arange(0, triton.next_power_of_2(ROUTED))
    scores = tl.load(scores_ptr + experts, experts < ROUTED, 0.0, cache_modifier=".cg")
    scores = tl.where(scores == scores, scores.to(tl.float32), float("-inf"))
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(experts < ROUTED, bits ^ (bits >> 31 & 0x7FFFFFFF), _TAKEN)


@triton.jit
def take_best(keys: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The best expert (the first, in a tie), its key, and the keys without it."""
    experts, key = tl.arange(0, keys.shape[0]), tl.max(keys)
    expert = tl.min(tl.where(keys == key, experts, keys.shape[0]))
    return expert, key, tl.where(experts == expert, _TAKEN, keys)


@triton.jit
def _sigmoid(score: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-score))


@triton.jit
def _score(key: tl.tensor) -> tl.tensor:
    return (key ^ (key >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
