"""Experts with biases, scales and other activations, and sigmoid routing, in every MoE kernel."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from instruction_sets import require
from outrider_kernels.cpu import library_for
from outrider_kernels.fast_paths import INSTRUCTION_SETS, FastPath
from outrider_kernels.ops import Activation, Experts, RMSNormWeights, TopKRouting, reference
from outrider_kernels.ops.cpu import CpuOps

pytest.importorskip("triton")
from test_block_fp8 import exact_inputs, matrix

from outrider_kernels.moe import gemv, grouped_fp8
from outrider_kernels.ops.cuda import CudaOps

COUNT, HIDDEN, WIDTH = 9, 16, 8
SIGMOID = TopKRouting(2, False, True, "sigmoid", gates_shared=False, weighs_inputs=True)
FAMILIES = {
    "gpt-oss": (TopKRouting(2, True), Activation("clamped_swiglu", 1.702, 1.5), "biases"),
    "gemma4": (TopKRouting(2, True), Activation("gelu_tanh"), "scales"),
    "llama4": (SIGMOID, Activation(), ""),
}


def layer_of(family, tokens, dtype, device):
    """The arguments of `fused_moe` after the residual, and the result by its definition."""
    torch.manual_seed(0)
    routing, activation, extras = FAMILIES[family]

    def randn(*shape):
        return torch.randn(shape).to(device, dtype)

    x, scores, gains = randn(tokens, HIDDEN), randn(tokens, COUNT).float(), randn(HIDDEN)
    up, down = randn(COUNT, 2 * WIDTH, HIDDEN) / 2, randn(COUNT, HIDDEN, WIDTH) / 4
    experts = Experts(up, down, activation)
    if extras == "biases":
        experts = replace(experts, up_bias=randn(COUNT, 2 * WIDTH), down_bias=randn(COUNT, HIDDEN))
    if extras == "scales":
        experts = replace(experts, scales=randn(COUNT).float())

    normed = functional.rms_norm(x.float(), [HIDDEN], gains.float(), 1e-2)
    wide = torch.einsum("th,eoh->teo", normed, up.float())
    routed = scores[:, : COUNT - routing.shared_experts]
    masked = routed.where(routed >= routed.topk(2).values[:, -1:], -torch.inf)
    if family == "llama4":
        inputs = functional.pad(masked.sigmoid(), (0, 1), value=1.0)
        gates, values = (wide * inputs[..., None]).chunk(2, -1)
        weights, inner = torch.ones_like(scores), functional.silu(gates) * values
    elif family == "gemma4":
        gates, values = wide.chunk(2, -1)
        weights = masked.softmax(1) * experts.scales
        inner = functional.gelu(gates, approximate="tanh") * values
    else:
        gates, values = (wide + experts.up_bias).chunk(2, -1)
        gates, weights = gates.clamp(max=1.5), masked.softmax(1)
        inner = gates * (1.702 * gates).sigmoid() * (values.clamp(-1.5, 1.5) + 1)
    exact = torch.einsum("te,tei,ehi->th", weights, inner, down.float())
    if extras == "biases":
        exact += weights @ experts.down_bias.float()
    return (x, RMSNormWeights(gains, 1e-2), scores, routing, experts), exact


def assert_near(ours, exact):
    tolerance = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}[ours.dtype]
    assert_close(ours.float(), exact, rtol=0, atol=tolerance * float(exact.abs().max()))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", ["reference", "triton", *INSTRUCTION_SETS])
def test_sorted_pairs(name, family, fast_paths, device):
    ops = CudaOps(fast_paths) if name == "triton" else reference
    device = device if name == "triton" else torch.device("cpu")
    if name in INSTRUCTION_SETS:
        ops = CpuOps(library_for({require(name)}))
    (x, norm, scores, routing, experts), exact = layer_of(family, 3, torch.float32, device)
    up, down = (
        ops.pack_experts(experts.up, COUNT, gated=True),
        ops.pack_experts(experts.down, COUNT),
    )
    experts = replace(experts, up=up, down=down)
    assert_near(ops.fused_moe(None, x, norm, lambda *_: scores, routing, experts), exact)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_gemvs(family, device):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16
    (x, norm, scores, routing, experts), exact = layer_of(family, 1, dtype, device)
    assert gemv.suits(x, routing, experts)
    tiling = gemv.tiling_for(1, experts.up)
    assert_near(gemv.gemv_moe(None, x, norm, scores, routing, experts, tiling, pdl=False), exact)


@pytest.mark.parametrize("family", FAMILIES)
def test_fp8_experts_with_rounded_inputs(family, fast_paths, device):
    if FastPath.ROUNDED_INPUTS not in fast_paths:
        pytest.skip("this GPU has no W8A8 path")
    (x, _, scores, routing, plain), _ = layer_of(family, 4, torch.float16, device)
    ops, x, width = CudaOps(fast_paths), exact_inputs(4, 80, device), 48
    up, down = (
        ops.pack_experts([matrix(*shape, device, (1, 4096)) for _ in range(COUNT)], COUNT)
        for shape in ((2 * width, 80), (80, width))
    )
    assert grouped_fp8.supports(up, down)
    experts = replace(plain, up=up, down=down)
    if plain.up_bias is not None:
        biases = (torch.randn(COUNT, size).to(x) for size in (2 * width, 80))
        experts = Experts(up, down, plain.activation, *biases)
    ours = ops.fused_moe(None, x, None, lambda *_: scores, routing, experts)
    exact = reference.fused_moe(None, x, None, lambda *_: scores, routing, experts)
    # The intermediate is rounded to FP8, which the interpreter does in a way of its own.
    assert (ours - exact).float().norm() < 0.08 * exact.float().norm()
