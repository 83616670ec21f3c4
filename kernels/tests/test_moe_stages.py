"""MoE with many experts and a shared one: each stage, and the GEMVs for a few tokens."""

from dataclasses import replace

import pytest
import torch
from test_quantized_gemm import random_matrix
from torch.testing import assert_close

from instruction_sets import require
from outrider_kernels.cpu import library_for
from outrider_kernels.fast_paths import INSTRUCTION_SETS
from outrider_kernels.moe import reference
from outrider_kernels.ops import Experts, RMSNormWeights, TopKRouting
from outrider_kernels.ops.cpu import CpuOps

pytest.importorskip("triton")
from outrider_kernels.moe import dispatch, gemv, routing
from outrider_kernels.ops.cuda import CudaOps

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")  # NaN padding


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def stacks_of(count):
    return Experts(torch.empty(count, 0, 0), torch.empty(count, 0, 0))


def route(scores, how, experts):
    counts = torch.zeros(experts, dtype=torch.int32, device=scores.device)
    return routing.route(scores, how, stacks_of(experts), counts, pdl=False)


@pytest.mark.parametrize(
    ("experts", "how"),
    [(257, TopKRouting(8, True, True)), (512, TopKRouting(10, False)), (3, TopKRouting(3, True))],
)
def test_routing_matches_the_reference(device, experts, how):
    scores = torch.randn(3, experts + 15, device=device) * 3
    scores[1] -= 50  # all negative
    routes = route(scores, how, experts)
    ids, weights = reference.route(scores, how, stacks_of(experts))
    assert routes.ids.tolist() == ids.tolist()
    assert_close(routes.weights, weights)
    assert routes.counts.tolist() == ids.flatten().bincount(minlength=experts).tolist()


@pytest.mark.parametrize("score", [0.5, torch.nan, -torch.inf])
def test_equal_scores_and_padding_take_distinct_experts(device, score):
    routes = route(torch.full((1, 6), score, device=device), TopKRouting(3, True, True), 6)
    assert routes.ids.tolist() == [[0, 1, 2, 5]]


@pytest.mark.parametrize(("tokens", "block_m"), [(1, 16), (150, 16), (150, 128)])
def test_the_sort_puts_every_pair_in_one_block_of_its_expert(device, tokens, block_m):
    ids = torch.multinomial(torch.arange(41.0).pow(3).expand(tokens, -1), 7).int()
    flat = ids.flatten()
    ranks = (flat[:, None] == flat).triu(1).sum(1).view_as(ids).int()
    parts = (ids, torch.empty(0), ranks, flat.bincount(minlength=41).int())
    routes = routing.Routes(*(part.to(device) for part in parts))
    order, table = (one.tolist() for one in dispatch.sort_by_expert(routes, block_m, pdl=False))
    used = sum(-(-count // block_m) for count in flat.bincount().tolist())
    seen = []
    for index, (expert, first, count, _) in enumerate(table):
        assert 0 < count <= block_m if index < used else count == 0
        assert (flat[order[first : first + count]] == expert).all()
        seen += order[first : first + count]
    assert sorted(seen) == list(range(ids.numel()))


def experts_of(layout, count, outputs, inputs, dtype, device):
    """Each one's matrix, and all of them in float32."""
    if layout == "plain":
        stack = (torch.randn(count, outputs, inputs, device=device) / inputs**0.5).to(dtype)
        return list(stack), stack.float()
    pairs = [random_matrix(layout, outputs, inputs, device) for _ in range(count)]
    if layout == "fp8-blocks":
        scales = [
            one.scales.unflatten(0, (-1, 4)).amin(1).repeat_interleave(4, 0) for one, _ in pairs
        ]
        each = [
            replace(one, scales=own, scale_rows=4)
            for (one, _), own in zip(pairs, scales, strict=True)
        ]
        return each, torch.stack([one.dequantized() for one in each])
    return [one for one, _ in pairs], torch.stack([plain for _, plain in pairs])


def by_definition(x, norm, scores, how, up, down):
    """With a shared expert."""
    x, routed = x.float(), scores[:, : len(up) - 1].softmax(-1)
    if norm:
        x = torch.nn.functional.rms_norm(x, x.shape[1:], norm.weight.float(), norm.eps)
    weights = routed * (routed >= routed.topk(how.top_k).values[:, -1:])
    weights /= weights.sum(1, keepdim=True) if how.renormalize else 1
    weights = torch.cat([weights, scores[:, len(up) - 1, None].sigmoid()], 1)
    gates, values = torch.einsum("th,eoh->teo", x, up).chunk(2, -1)
    return torch.einsum("te,tei,ehi->th", weights, gates * gates.sigmoid() * values, down)


def assert_near(ours, exact):
    tolerance = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}[ours.dtype]
    assert_close(ours.float(), exact, rtol=0, atol=tolerance * float(exact.abs().max()))


@pytest.mark.parametrize("name", ["reference", "triton", *INSTRUCTION_SETS])
@pytest.mark.parametrize("is_fused", [True, False])
def test_a_shared_expert_with_or_without_a_norm_and_a_residual(name, is_fused, fast_paths, device):
    ops, device = reference, device if name == "triton" else "cpu"
    if name != "reference":
        ops = CudaOps(fast_paths) if name == "triton" else CpuOps(library_for({require(name)}))
    how, x = TopKRouting(2, is_fused, True), torch.randn(5, 24, device=device)
    scores = torch.randn(5, 16, device=device)
    norm = RMSNormWeights(torch.randn(24, device=device), 1e-2) if is_fused else None
    ups, up = experts_of("plain", 4, 2 * 20, 24, x.dtype, device)
    downs, down = experts_of("plain", 4, 24, 20, x.dtype, device)
    exact = by_definition(x, norm, scores, how, up, down) + x * is_fused
    stacks = ops.pack_experts(ups, 4, gated=True), ops.pack_experts(downs, 4)
    out = ops.fused_moe(x if is_fused else None, x, norm, lambda *_: scores, how, Experts(*stacks))
    assert (out is x) == is_fused
    assert_near(out, exact)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "tokens", "hidden", "width"),
    [
        ("plain", 2, 8, 8),
        ("fp8-blocks", 1, 8, 8),
        ("int8-groups", 1, 8, 8),
        ("int4", 1, 24, 24),
        # Too slow for the interpreter: rows of several steps, and steps that span experts.
        pytest.param("plain", 1, 4104, 1400, marks=pytest.mark.gpu),
        pytest.param("fp8-blocks", 2, 2560, 640, marks=pytest.mark.gpu),
        pytest.param("table", 1, 2048, 384, marks=pytest.mark.gpu),
    ],
)
def test_the_gemvs(layout, tokens, hidden, width, device):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16
    how, x = TopKRouting(2, tokens == 1, True), torch.randn(tokens, hidden, device=device).to(dtype)
    scores = torch.randn(tokens, 16, device=device)
    norm = RMSNormWeights(torch.randn_like(x[0]), 1e-2) if tokens == 1 else None
    ups, up = experts_of(layout, 9, 2 * width, hidden, dtype, device)
    downs, down = experts_of(layout, 9, hidden, width, dtype, device)
    stacks = reference.pack_experts(ups, 9), reference.pack_experts(downs, 9)
    assert gemv.suits(x, how, Experts(*stacks))
    exact = by_definition(x, norm, scores, how, up, down) + (x if norm else 0)
    tiling, residual = gemv.tiling_for(tokens, stacks[0]), x if norm else None
    assert_near(
        gemv.gemv_moe(residual, x, norm, scores, how, Experts(*stacks), tiling, pdl=False), exact
    )


def test_the_gate_of_a_shared_expert(fast_paths, device):
    x, gates = torch.randn(3, 1100, device=device), torch.tensor([[-200.0], [0.3], [9]]).to(device)
    for ops in (reference, CudaOps(fast_paths)):
        assert_close(ops.sigmoid_gate(x.clone(), gates), x * gates.sigmoid())


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3, 8])
def test_several_tokens_of_a_layer_with_many_experts(tokens, fast_paths, device):
    how, x = TopKRouting(3, True, True), torch.randn(tokens, 640, device=device).bfloat16()
    scores, norm = (
        torch.randn(tokens, 64, device=device),
        RMSNormWeights(torch.randn_like(x[0]), 1e-2),
    )
    ups, up = experts_of("int8-groups", 49, 2 * 192, 640, x.dtype, device)
    downs, down = experts_of("int8-groups", 49, 640, 192, x.dtype, device)
    ops, exact = CudaOps(fast_paths), by_definition(x, norm, scores, how, up, down)
    stacks = ops.pack_experts(ups, 49, gated=True), ops.pack_experts(downs, 49)
    assert_near(ops.fused_moe(None, x, norm, lambda *_: scores, how, Experts(*stacks)), exact)
