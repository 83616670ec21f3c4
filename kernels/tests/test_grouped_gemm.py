"""The grouped GEMM with each tiling for Hopper, and with blocks that take each width of tile."""

import pytest
import torch
from test_moe_stages import assert_near

from outrider_kernels.moe.reference import activate
from outrider_kernels.ops import Activation, Experts
from outrider_kernels.quantized import round_to_fp4

pytest.importorskip("triton")
from outrider_kernels.fast_paths import GPU_FAST_PATHS
from outrider_kernels.moe.dispatch import ExpertBlocks, ExpertInputs
from outrider_kernels.moe.grouped_gemm import run_experts
from outrider_kernels.moe.grouped_tilings import plan_experts
from outrider_kernels.ops.cuda import CudaOps

HIDDEN, WIDTH = 160, 96
COUNTS = (16, 0, 17, 33, 65)  # each expert's pairs


@pytest.mark.parametrize(
    "pairs_per_expert",
    [pytest.param(1, marks=pytest.mark.slow), 32, pytest.param(1000, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize(
    "fp4_format", [None, "mxfp4", pytest.param("nvfp4", marks=pytest.mark.slow)]
)
def test_every_pair_gets_its_expert(fp4_format, pairs_per_expert, device):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16
    counts = COUNTS[:3] if pairs_per_expert == 1 else COUNTS

    def stack(outputs, inputs):
        plain = (torch.randn(len(counts), outputs, inputs, device=device) / 8).to(dtype)
        weight = round_to_fp4(plain, fp4_format) if fp4_format else plain
        packed = CudaOps(GPU_FAST_PATHS).pack_experts(weight, len(counts))
        return packed, weight.dequantized() if fp4_format else plain.float()

    (up, exact_up), (down, exact_down) = stack(2 * WIDTH, HIDDEN), stack(HIDDEN, WIDTH)
    bias = torch.randn(len(counts), 2 * WIDTH, device=device).to(dtype)
    experts = Experts(up, down, Activation("clamped_swiglu", 1.702, 2.0), bias)
    plan = plan_experts(pairs_per_expert * len(counts), 2, experts, GPU_FAST_PATHS)
    ids = torch.repeat_interleave(torch.tensor(counts))[torch.randperm(sum(counts))].to(device)
    table = [
        (expert, sum(counts[:expert]) + start, min(count - start, plan.block_m), 0)
        for expert, count in enumerate(counts)
        for start in range(0, count, plan.block_m)
    ]
    blocks = ExpertBlocks(ids.argsort().int(), torch.tensor([*table, (0,) * 4]).int().to(device))
    x = torch.randn(len(ids), HIDDEN, device=device).to(dtype)

    ours = run_experts(ExpertInputs(x, None, None), blocks, experts, plan, pdl=False)
    wide = torch.einsum("poh,ph->po", exact_up[ids], x.float()) + bias[ids]
    inner = activate(wide, experts.activation)
    assert_near(ours, torch.einsum("phi,pi->ph", exact_down[ids], inner))
