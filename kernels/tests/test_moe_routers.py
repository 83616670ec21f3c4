"""Grouped and biased routing, ungated experts and expert parallelism, in every MoE kernel."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2TopkRouter
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

from instruction_sets import require
from outrider_kernels.cpu import library_for
from outrider_kernels.fast_paths import INSTRUCTION_SETS, FastPath
from outrider_kernels.moe.reference import route
from outrider_kernels.ops import Activation, Experts, TopKRouting, reference
from outrider_kernels.ops.cpu import CpuOps
from outrider_kernels.quantized import round_to_fp4

pytest.importorskip("triton")
from test_block_fp8 import exact_inputs, matrix
from test_moe_variants import assert_near

from outrider_kernels.moe import fp4_gemv, gemv, grouped_fp8
from outrider_kernels.ops.cuda import CudaOps

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")  # unused slots

ROUTED, HIDDEN, WIDTH = 12, 32, 32
GROUPED = {"groups": 4, "top_groups": 2, "scale": 2.5, "gates_shared": False}
FAMILIES = {
    "deepseek-v2": (TopKRouting(3, False, 2, **GROUPED), Activation()),
    "nemotron": (TopKRouting(3, True, 2, "sigmoid", **GROUPED), Activation("relu2")),
    "deepseek-v4": (TopKRouting(2, True, 1, "sqrt_softplus", False), Activation(limit=0.5)),
    "hashed": (TopKRouting(2, True, 0, "sqrt_softplus", scale=1.5), Activation()),
    "given": (TopKRouting(2, False, 0, "given"), Activation("relu2")),
}
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES if name != "nemotron"]


def layer_of(family, tokens, dtype, device, width=WIDTH):
    torch.manual_seed(1)
    routing, activation = FAMILIES[family]
    count, rows = ROUTED + routing.shared_experts, width * (1 + activation.is_gated)
    shapes = (count, rows, HIDDEN), (count, HIDDEN, width), (count, rows), (count, HIDDEN)
    up, down, *biases = ((torch.randn(shape) / 4).to(device, dtype) for shape in shapes)
    experts = Experts(up, down, activation, *biases)
    if family in ("hashed", "given"):
        ids = torch.randint(ROUTED, (tokens, 2), dtype=torch.int32)
        experts = replace(experts, fixed_ids=ids.to(device))
    elif routing.scoring != "softmax":
        experts = replace(experts, correction_bias=torch.randn(ROUTED).to(device) - 1)
    scores = 3 * torch.randn(tokens, 2 if family == "given" else ROUTED).to(device)
    return torch.randn(tokens, HIDDEN).to(device, dtype), scores, routing, experts


def summed_over_ranks(run, routing, experts, pack):
    """On two ranks, of which the second has more routed experts, and the shared ones."""
    first = replace(routing, shared_experts=0, experts_after=ROUTED - 5), slice(5)
    total = 0
    for own, part in (first, (replace(routing, experts_before=5), slice(5, None))):
        up, down = experts.up[part], experts.down[part]
        stacks = pack(up, len(up), gated=experts.activation.is_gated), pack(down, len(down))
        biases = {"up_bias": experts.up_bias[part], "down_bias": experts.down_bias[part]}
        total += run(own, replace(experts, up=stacks[0], down=stacks[1], **biases))
    return total


def exact_result(x, scores, routing, experts):
    tensors = {name: getattr(experts, name) for name in ("up", "down", "up_bias", "down_bias")}
    wide = {name: one.float() for name, one in tensors.items() if isinstance(one, torch.Tensor)}
    experts = replace(experts, **wide)
    return reference.fused_moe(None, x.float(), None, lambda *_: scores, routing, experts)


@pytest.mark.parametrize("family", ["deepseek-v2", "nemotron"])
def test_the_reference_routes_as_transformers_does(family):
    _, scores, routing, experts = layer_of(family, 50, torch.float32, "cpu")
    config = SimpleNamespace(
        num_experts=ROUTED,
        num_local_experts=ROUTED,
        hidden_size=ROUTED,
        num_experts_per_tok=3,
        routed_scaling_factor=2.5,
        n_group=4,
        topk_group=2,
        topk_method="group_limited_greedy",
        norm_topk_prob=True,
    )
    router = (DeepseekV2TopkRouter if family == "deepseek-v2" else DeepseekV3TopkRouter)(config)
    router.weight.data, router.e_score_correction_bias = torch.eye(ROUTED), experts.correction_bias
    (_, their_weights, their_ids), (ids, weights) = router(scores), route(scores, routing, experts)
    expected = torch.ones(50, ROUTED + 2)
    expected[:, :ROUTED] = torch.zeros(50, ROUTED).scatter(1, their_ids, their_weights)
    assert_close(torch.zeros_like(expected).scatter(1, ids, weights), expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", ["reference", *INSTRUCTION_SETS])
def test_the_ranks_add_up_on_a_cpu(name, family):
    ops = reference if name == "reference" else CpuOps(library_for({require(name)}))
    x, scores, routing, experts = layer_of(family, 30, torch.float32, "cpu")

    def run(*own):
        return ops.fused_moe(None, x, None, lambda *_: scores, *own)

    ours = summed_over_ranks(run, routing, experts, ops.pack_experts)
    assert_near(ours, exact_result(x, scores, routing, experts))


@pytest.mark.parametrize("family", ["nemotron", *SLOW])
def test_the_ranks_add_up_in_the_grouped_gemm(family, fast_paths, device):
    ops, (x, scores, routing, experts) = (
        CudaOps(fast_paths),
        layer_of(family, 3, torch.float32, device),
    )

    def run(*own):
        return ops.fused_moe(None, x, None, lambda *_: scores, *own)

    ours = summed_over_ranks(run, routing, experts, ops.pack_experts)
    assert_near(ours, exact_result(x, scores, routing, experts))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "width"), [("nemotron", 56), ("hashed", WIDTH)])
def test_the_ranks_add_up_in_the_gemvs(family, width, device):
    """The wider one's second kernel takes its steps in a loop."""
    tiling = gemv.GemvTiling(4, 4, 8, 1, down_unrolled=1)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16
    x, scores, routing, experts = layer_of(family, 1, dtype, device, width)

    def run(*own):
        assert gemv.suits(x, *own)
        return gemv.gemv_moe(None, x, None, scores, *own, tiling, pdl=False)

    ours = summed_over_ranks(run, routing, experts, reference.pack_experts)
    assert_near(ours, exact_result(x, scores, routing, experts))


@pytest.mark.slow
def test_the_ranks_add_up_in_the_fp4_gemvs(fast_paths, device):
    x, scores, routing, experts = layer_of("nemotron", 1, torch.bfloat16, device)

    def run(*own):
        assert fp4_gemv.suits(x, *own)
        return fp4_gemv.gemv_moe(None, x, None, scores, *own, pdl=False)

    def pack(stack, count, gated=False):
        return CudaOps(fast_paths).pack_experts(round_to_fp4(stack, "mxfp4"), count)

    up, down = (round_to_fp4(one, "mxfp4") for one in (experts.up, experts.down))
    exact = exact_result(x, scores, routing, replace(experts, up=up, down=down))
    assert_near(summed_over_ranks(run, routing, experts, pack), exact)


@pytest.mark.slow
def test_fp8_experts_without_a_gate(fast_paths, device):
    if FastPath.ROUNDED_INPUTS not in fast_paths:
        pytest.skip("this GPU has no W8A8 path")
    _, scores, routing, plain = layer_of("nemotron", 4, torch.float16, device)
    ops, x = CudaOps(fast_paths), exact_inputs(4, 80, device)
    up, down = (
        ops.pack_experts([matrix(*shape, device, (1, 4096)) for _ in range(9)], 9)
        for shape in ((48, 80), (80, 48))
    )
    assert grouped_fp8.supports(up, down)
    experts = Experts(up, down, plain.activation, correction_bias=plain.correction_bias)
    arguments = (None, x, None, lambda *_: scores, replace(routing, experts_before=5), experts)
    ours, exact = ops.fused_moe(*arguments), reference.fused_moe(*arguments)
    assert (ours - exact).float().norm() < 0.08 * exact.float().norm()  # as with a gate
