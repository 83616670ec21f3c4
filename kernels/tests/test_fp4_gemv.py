"""The GEMVs on MXFP4 and NVFP4 weights, dense and MoE, against the dequantized weights."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from outrider_kernels.gemm.tilings import Tiling
from outrider_kernels.moe import reference
from outrider_kernels.moe.reference import Activation, Experts, TopKRouting
from outrider_kernels.norm_rope.reference import RMSNormWeights, rms_norm, silu_and_mul
from outrider_kernels.quantized import FP4_BLOCKS, Fp4Weight

pytest.importorskip("triton")
from outrider_kernels.gemm.fp4_layout import pack_fp4
from outrider_kernels.gemm.quantized import fp4_gemv
from outrider_kernels.moe import fp4_gemv as moe_gemv
from outrider_kernels.ops.cuda import CudaOps

on_gpu = pytest.mark.gpu


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random_weight(fp4_format, outputs, inputs, device):
    """Each output is about as large as an input."""
    codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device=device)
    shape = (outputs, inputs // FP4_BLOCKS[fp4_format])
    if fp4_format == "mxfp4":
        scales = torch.randint(4, shape, device=device) + 123 - inputs.bit_length() // 2
        return Fp4Weight(codes, scales.byte())
    global_scales = (torch.rand(outputs, device=device) + 0.5) / 500 / inputs**0.5
    return Fp4Weight(codes, torch.randint(96, 127, shape, device=device).byte(), global_scales)


def randn(*shape, device):
    return torch.randn(shape, device=device).bfloat16()


def in_float32(norm):
    return norm and RMSNormWeights(norm.weight.float(), norm.eps)


def assert_near(ours, exact):
    assert_close(ours.float(), exact, rtol=0, atol=2e-2 * float(exact.abs().max()))


@pytest.mark.parametrize(
    ("fp4_format", "rows", "outputs", "inputs", "gated"),
    [
        ("nvfp4", 1, 6, 80, True),
        pytest.param("mxfp4", 3, 19, 288, False, marks=pytest.mark.slow),
        pytest.param("nvfp4", 4, 16, 144, True, marks=pytest.mark.slow),
        pytest.param("nvfp4", 2, 1001, 14352, False, marks=on_gpu),
        pytest.param("mxfp4", 4, 5004, 2880, True, marks=on_gpu),
    ],
)
def test_a_layer_with_its_fusions(fp4_format, rows, outputs, inputs, gated, fast_paths, device):
    """A norm and SwiGLU, or else a residual."""
    weight, x = (
        random_weight(fp4_format, outputs, inputs, device),
        randn(rows, inputs, device=device),
    )
    bias, out = randn(outputs, device=device), randn(rows + 1, outputs >> gated, device=device)
    norm = RMSNormWeights(randn(inputs, device=device), 0.5) if gated else None
    y = rms_norm(x.float(), in_float32(norm)) if gated else x.float()
    y = y @ weight.dequantized().T + bias
    exact = torch.cat([silu_and_mul(y) if gated else out[:rows] + 0.5 * y, out[rows:]])
    packed, alpha = pack_fp4(weight), None if gated else 0.5
    tiling = fp4_gemv.tiling_for(x, packed, fast_paths)
    if device.type == "cpu":  # so that a short row has several steps
        tiling = tiling._replace(warps=min(tiling.warps, 2), stages=1)
    fp4_gemv.gemm(x, packed, bias, out[:rows], tiling, norm=norm, alpha=alpha)
    assert_near(out, exact)


def test_geglu(fast_paths, device):
    ops, weight = CudaOps(fast_paths), random_weight("nvfp4", 16, 32, device)
    x = randn(1, 32, device=device)
    gates, values = (x.float() @ weight.dequantized().T).chunk(2, 1)
    exact = torch.nn.functional.gelu(gates, approximate="tanh") * values
    assert_near(ops.linear_geglu(x, None, ops.pack(weight, gated=True), None), exact)


@pytest.mark.parametrize("fp4_format", FP4_BLOCKS)
def test_extreme_scales_and_inputs_are_exact(fp4_format, device):
    weight = random_weight(fp4_format, 16, 64, device)
    if fp4_format == "mxfp4":
        scales = torch.linspace(0, 230, 32).view(16, 2)
    else:
        scales = torch.tensor([[0, 126, 1, 7], [1, 0, 126, 8], [7, 8, 0, 126], [126, 1, 8, 0]] * 4)
    weight = replace(weight, scales=scales.to(device, torch.uint8))
    x, out = torch.zeros(2, 64, device=device).bfloat16(), torch.empty(2, 16, device=device)
    x[0, 3], x[1, 62] = 99840, -3
    fp4_gemv.gemm(x, pack_fp4(weight), None, out, Tiling(16, 128, 1, 1, elementwise=True))
    assert_close(out, x.float() @ weight.dequantized().T, rtol=1e-6, atol=0)


GPT_OSS = TopKRouting(4, True), Activation("clamped_swiglu", 1.702, 1.0)
GEMMA = TopKRouting(2, True, True), Activation("gelu_tanh")
LLAMA = TopKRouting(1, False, True, "sigmoid", False, True), Activation()


@pytest.mark.parametrize(
    ("fp4_format", "kind", "tokens", "hidden", "width"),
    [
        pytest.param("mxfp4", (GEMMA[0], GPT_OSS[1]), 1, 32, 32, marks=pytest.mark.slow),
        pytest.param("nvfp4", LLAMA, 2, 16, 16, marks=pytest.mark.slow),
        pytest.param("mxfp4", GPT_OSS, 2, 2880, 1440, marks=on_gpu),
        pytest.param("nvfp4", GEMMA, 3, 2816, 704, marks=on_gpu),
    ],
)
def test_experts(fp4_format, kind, tokens, hidden, width, fast_paths, device):
    (routing, activation), count = kind, 9
    ups = [random_weight(fp4_format, 2 * width, hidden, device) for _ in range(count)]
    downs = [random_weight(fp4_format, hidden, width, device) for _ in range(count)]
    biases = randn(count, 2 * width, device=device), randn(count, hidden, device=device)
    scales, scores = torch.rand(count, device=device) + 1, torch.randn(tokens, 16, device=device)
    x = randn(tokens, hidden, device=device)
    norm = None if kind is LLAMA else RMSNormWeights(randn(hidden, device=device), 0.5)

    stacks = (torch.stack([one.dequantized() for one in each]) for each in (ups, downs))
    plain = Experts(*stacks, activation, *(bias.float() for bias in biases), scales)
    exact = reference.fused_moe(
        norm and x.float(), x.float(), in_float32(norm), lambda *_: scores, routing, plain
    )
    ops = CudaOps(fast_paths)
    stacks = ops.pack_experts(ups, count, gated=True), ops.pack_experts(downs, count)
    experts = Experts(*stacks, activation, *biases, scales)
    assert moe_gemv.suits(x, routing, experts)
    assert_near(ops.fused_moe(norm and x, x, norm, lambda *_: scores, routing, experts), exact)
