"""The route stage of MoE: from the router's scores to each token's experts and their weights."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import launch_options, pdl_wait
from outrider_kernels.gemm.reference import Weight
from outrider_kernels.moe.reference import Experts, TopKRouting

_TAKEN = tl.constexpr(-(2**31))  # below every score's key
_Scalars = tuple[tl.tensor, ...]


class Routes(NamedTuple):
    """The pairs, numbered token * slots + slot."""

    ids: Tensor  # [tokens, slots], int32: places in the stacks, or -1 for another rank's expert
    weights: Tensor  # [tokens, slots], float32
    ranks: Tensor  # [tokens, slots], int32: a pair's place among its expert's, in no fixed order
    counts: Tensor  # [experts], int32: their pairs


def router_args(scores: Tensor, routing: TopKRouting, experts: Experts[Weight]) -> dict[str, Any]:
    """The arguments of a kernel that calls `choose_experts`."""
    ids = experts.fixed_ids
    return {
        "scores_ptr": scores,
        "choice_ptr": experts.correction_bias if ids is None else ids.int().contiguous(),
        "STRIDE": scores.stride(0),
        "HELD": len(experts.up) - routing.shared_experts,
        "ROUTING": routing,
    }


def route(
    scores: Tensor, routing: TopKRouting, experts: Experts[Weight], counts: Tensor, *, pdl: bool
) -> Routes:
    """As `reference.route`. `counts` must be zero, and is counted up in place."""
    ids = counts.new_empty(len(scores), routing.slots)
    routes = Routes(ids, torch.empty_like(ids, dtype=torch.float32), torch.empty_like(ids), counts)
    _route[(len(scores),)](
        *routes,
        **router_args(scores, routing, experts),
        num_warps=1,  # whose reductions need no shared memory
        **launch_options(pdl),
    )
    return routes


@triton.jit
def _route(
    ids_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    choice_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    HELD: tl.constexpr,
    ROUTING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    TOP_K: tl.constexpr = ROUTING.top_k
    SLOTS: tl.constexpr = ROUTING.slots
    token, slots = tl.program_id(0), tl.arange(0, triton.next_power_of_2(SLOTS))
    pdl_wait(PDL)
    chosen, shares = choose_experts(scores_ptr, choice_ptr, token, STRIDE, HELD, ROUTING)
    ids, weights = tl.zeros_like(slots), tl.zeros(slots.shape, tl.float32)
    for slot in tl.static_range(SLOTS):
        ids = tl.where(slots == slot, chosen[slot], ids)
        weights = tl.where(slots == slot, shares[slot], weights)
    # No sum depends on a pair's rank, so the order of the atomics changes no result.
    ranks = tl.atomic_add(counts_ptr + ids, 1, (slots < TOP_K) & (ids >= 0), sem="relaxed")
    if SLOTS > TOP_K:
        ranks = tl.where(slots < TOP_K, ranks, token)
        is_shared = (slots >= TOP_K) & (slots < SLOTS)
        if token == 0:
            tl.store(counts_ptr + ids, tl.num_programs(0), is_shared)
    tl.store(ids_ptr + token * SLOTS + slots, ids, slots < SLOTS)
    tl.store(weights_ptr + token * SLOTS + slots, weights, slots < SLOTS)
    tl.store(ranks_ptr + token * SLOTS + slots, ranks, slots < SLOTS)


@triton.jit
def choose_experts(
    scores_ptr: tl.tensor,
    choice_ptr: tl.tensor,
    token: tl.tensor,
    STRIDE: tl.constexpr,
    HELD: tl.constexpr,
    ROUTING: tl.constexpr,
) -> tuple[tuple[tl.tensor, ...], tuple[tl.tensor, ...]]:
    """One token's places in the stacks, best first, and their weights, as tuples of scalars.

    `choice_ptr` is the correction bias, the fixed ids or None. The loads bypass L1, so they may
    precede a `pdl_wait` once the scores are known to be written.
    """
    TOP_K: tl.constexpr = ROUTING.top_k
    SCORING: tl.constexpr = ROUTING.scoring
    SHARED: tl.constexpr = ROUTING.slots - ROUTING.top_k
    ROUTED: tl.constexpr = HELD + ROUTING.experts_elsewhere
    scores_ptr += token.to(tl.int64) * STRIDE
    gate, total = tl.full([], 1.0, tl.float32), 1.0
    if SHARED > 0 and ROUTING.gates_shared:
        gate = _sigmoid(_load_scores(scores_ptr + ROUTED, True))
    ids, best, shares, weights = (), (), (), ()  # type: _Scalars, _Scalars, _Scalars, _Scalars
    if choice_ptr is not None and choice_ptr.dtype.element_ty == tl.int32:
        for slot in tl.static_range(TOP_K):
            expert = tl.load(choice_ptr + token * TOP_K + slot, cache_modifier=".cg")
            expert = tl.minimum(tl.maximum(expert, 0), ROUTED - 1)
            ids += (place_of(expert, HELD, ROUTING),)
            best += (_load_scores(scores_ptr + (slot if SCORING == "given" else expert), True),)
    else:
        scores, keys = choice_keys(scores_ptr, choice_ptr, ROUTED, ROUTING)
        experts = tl.arange(0, scores.shape[0])
        if SCORING == "softmax" and not ROUTING.renormalize:
            total = tl.sum(tl.where(experts < ROUTED, tl.exp(scores - _score(tl.max(keys))), 0.0))
        for _ in tl.static_range(TOP_K):
            expert, key, keys = take_best(keys)
            if choice_ptr is not None or ROUTING.groups > 1:
                key = tl.max(tl.where(experts == expert, _key(scores), _TAKEN))
            ids += (place_of(expert, HELD, ROUTING),)
            best += (_score(key),)
    for slot in tl.static_range(TOP_K):
        if SCORING == "softmax":
            shares += (tl.exp(best[slot] - best[0]),)
        else:
            shares += (_weight_of(best[slot], SCORING),)
    if ROUTING.renormalize:
        total = 0.0
        for slot in tl.static_range(TOP_K):
            total += shares[slot]
        total += ROUTING.epsilon
    for slot in tl.static_range(TOP_K):
        weights += (shares[slot] / total * ROUTING.scale,)
    for shared in tl.static_range(SHARED):
        ids += (tl.full([], HELD + shared, tl.int32),)
        weights += (gate,)
    return ids, weights


@triton.jit
def choose_one_expert(
    scores_ptr: tl.tensor,
    choice_ptr: tl.tensor,
    token: tl.tensor,
    slot: tl.tensor,
    STRIDE: tl.constexpr,
    HELD: tl.constexpr,
    ROUTING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For one routed slot, its place in the stacks and what multiplies its input."""
    expert, scale = tl.full([], 0, tl.int32), tl.full([], 1.0, tl.float32)
    if ROUTING.weighs_inputs or (
        choice_ptr is not None and choice_ptr.dtype.element_ty == tl.int32
    ):
        ids, weights = choose_experts(scores_ptr, choice_ptr, token, STRIDE, HELD, ROUTING)
        expert = of_slot(ids, slot)
        if ROUTING.weighs_inputs:
            scale = of_slot(weights, slot)
    else:
        ROUTED: tl.constexpr = HELD + ROUTING.experts_elsewhere
        keys = choice_keys(scores_ptr + token * STRIDE, choice_ptr, ROUTED, ROUTING)[1]
        for _ in range(slot + 1):
            expert, _best, keys = take_best(keys)
        expert = place_of(expert, HELD, ROUTING)
    return expert, scale


@triton.jit
def of_slot(values: tl.tuple, slot: tl.tensor) -> tl.tensor:
    """`values[slot]`, or the last of them."""
    chosen = values[len(values) - 1]
    for index in tl.static_range(len(values)):
        chosen = tl.where(slot == index, values[index], chosen)
    return chosen


@triton.jit
def place_of(expert: tl.tensor, HELD: tl.constexpr, ROUTING: tl.constexpr) -> tl.tensor:
    if ROUTING.experts_elsewhere > 0:
        expert -= ROUTING.experts_before
        expert = tl.where((expert >= 0) & (expert < HELD), expert, -1)
    return expert


@triton.jit
def choice_keys(
    scores_ptr: tl.tensor, bias_ptr: tl.tensor, ROUTED: tl.constexpr, ROUTING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A token's scores, and integers in the order of choice, whose maximum is one instruction."""
    GROUPS: tl.constexpr = ROUTING.groups
    TOP_GROUPS: tl.constexpr = ROUTING.top_groups
    SCORING: tl.constexpr = ROUTING.scoring
    experts = tl.arange(0, triton.next_power_of_2(ROUTED))
    scores = _load_scores(scores_ptr + experts, experts < ROUTED)
    choices = scores
    if SCORING != "softmax" and (bias_ptr is not None or GROUPS > 1):
        choices = _weight_of(scores, SCORING)
    if bias_ptr is not None:
        choices += tl.load(bias_ptr + experts, experts < ROUTED, 0.0)
    keys = tl.where(experts < ROUTED, _key(choices), _TAKEN)
    if GROUPS > 1:
        groups, totals = experts // (ROUTED // GROUPS), tl.full(keys.shape, _TAKEN, tl.int32)
        for group in tl.static_range(GROUPS):
            _first, total, others = take_best(tl.where(groups == group, keys, _TAKEN))
            if SCORING != "softmax":
                total = _key(_score(total) + _score(tl.max(others)))
            totals = tl.where(groups == group, total, totals)
        for _ in tl.static_range(TOP_GROUPS):
            totals = tl.where(groups == take_best(totals)[0] // (ROUTED // GROUPS), _TAKEN, totals)
        keys = tl.where(totals == _TAKEN, keys, _TAKEN)
    return scores, keys


@triton.jit
def take_best(keys: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The best expert (the first, in a tie), its key, and the keys without it."""
    experts, key = tl.arange(0, keys.shape[0]), tl.max(keys)
    expert = tl.min(tl.where(keys == key, experts, keys.shape[0]))
    return expert, key, tl.where(experts == expert, _TAKEN, keys)


@triton.jit
def _load_scores(scores_ptr: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """NaN, as in padding, counts as the lowest score."""
    scores = tl.load(scores_ptr, inside, 0.0, cache_modifier=".cg").to(tl.float32)
    return tl.where(scores == scores, scores, float("-inf"))


@triton.jit
def _weight_of(score: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    if SCORING == "sigmoid":
        score = _sigmoid(score)
    elif SCORING == "sqrt_softplus":
        small = tl.exp(-tl.abs(score))  # below 1e-2, 1 + small would lose its digits
        series = small * (1 - small * (0.5 - small / 3))
        score = tl.sqrt(tl.maximum(score, 0.0) + tl.where(small < 1e-2, series, tl.log(1 + small)))
    return score


@triton.jit
def _key(score: tl.tensor) -> tl.tensor:
    bits = score.to(tl.int32, bitcast=True)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _sigmoid(score: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-score))


@triton.jit
def _score(key: tl.tensor) -> tl.tensor:
    return (key ^ (key >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
