"""Block-FP8 GEMMs, dense and grouped: on a GPU, or else under Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

from outrider_kernels.fast_paths import FastPath
from outrider_kernels.ops import Experts, RMSNormWeights, TopKRouting, reference
from outrider_kernels.ops.in_place import copy_into
from outrider_kernels.quantized import repack_quantized

pytest.importorskip("triton")
from outrider_kernels.moe import dispatch, grouped_fp8, routing
from outrider_kernels.ops.cuda import CudaOps

FP8 = torch.float8_e4m3fn
pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")  # padding


@pytest.fixture
def ops(fast_paths):
    if FastPath.ROUNDED_INPUTS not in fast_paths:
        pytest.skip("this GPU has no W8A8 path")
    torch.manual_seed(0)
    return CudaOps(fast_paths)


def matrix(outputs, inputs, device, block=(128, 128)):
    """Its scales differ widely, so that a wrong one shows."""
    groups = torch.arange(inputs) // block[1]
    scales = 2 ** (3 * torch.rand(outputs, int(groups[-1]) + 1)) / (80 * inputs**0.5)
    parts = (torch.randn(outputs, inputs) * 20).to(FP8), scales[torch.arange(outputs) // block[0]]
    weight = repack_quantized(*(part.to(device) for part in parts), None, None, groups)
    return replace(weight, quantize_activations=True)


def exact_inputs(rows, width, device):
    """Quantizing them changes nothing."""
    codes = (torch.randn(rows, width) * 40).to(FP8).float()
    codes[:, 7] = 448
    return (codes / 2 ** torch.randint(5, 8, (rows, 1))).to(device, torch.float16)


def error(actual, exact):
    return (actual - exact).norm() / exact.norm()


@pytest.mark.parametrize(("rows", "found"), [(128, 128), (64, 32), (32, 32), (48, 1), (1, 1)])
def test_packing_finds_the_rows_that_share_their_scales(ops, device, rows, found):
    weight = matrix(384, 256, device, (rows, 128))
    assert ops.pack(weight).scale_rows == found
    assert ops.pack_experts([matrix(384, 256, device), weight], 2).scale_rows == found


def test_finer_scales_cannot_overwrite_block_scales(ops, device):
    blocks, others, finer = (ops.pack(matrix(128, 256, device, (n, 128))) for n in (128, 128, 1))
    assert not copy_into(blocks, finer)
    assert copy_into(blocks, others)


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "scale_rows"),
    [(1, 64, 1200, 32), (1, 256, 256, 128), (3, 256, 1024, 128), (70, 192, 300, 32)],
)
def test_dense_products_are_exact(ops, device, rows, outputs, inputs, scale_rows):
    weight, x = (
        matrix(outputs, inputs, device, (scale_rows, 128)),
        exact_inputs(rows, inputs, device),
    )
    bias, norm = torch.randn(outputs).to(x), RMSNormWeights(torch.ones(inputs).to(x), 1e-2)
    if rows == 1:  # its inputs are not quantized
        norm.weight.normal_()
    exact = reference.linear(x.float(), norm, weight, bias.float(), gated=True)
    assert error(ops.linear(x, norm, ops.pack(weight), bias, gated=True), exact) < 4e-3
    residual = torch.randn(rows + 1, outputs).to(x)
    exact = residual.float()
    reference.linear_add(exact[:rows], x.float(), weight, None, 0.6)
    ops.linear_add(residual[:rows], x, ops.pack(weight), None, 0.6)
    assert error(residual, exact) < 4e-3


@pytest.mark.gpu
@pytest.mark.parametrize("gated", [False, True])
def test_every_dense_tiling_gives_the_same_bits(ops, device, fast_paths, gated):
    weight, x = ops.pack(matrix(4096, 1024, device)), exact_inputs(1100, 1024, device)
    invariant = CudaOps(fast_paths, invariant=True)
    whole = invariant.linear(x, None, weight, None, gated=gated)
    assert error(whole, reference.linear(x.float(), None, weight, None, gated=gated)) < 4e-3
    for rows in (1, 17, 200, 400):
        assert invariant.linear(x[-rows:], None, weight, None, gated=gated).equal(whole[-rows:])


@pytest.mark.parametrize(
    ("hidden", "inner", "block"), [(256, 256, (128, 128)), (80, 176, (1, 4096))]
)
def test_experts_lose_only_the_rounding_of_the_intermediate(ops, device, hidden, inner, block):
    up, down = (
        ops.pack_experts([matrix(*shape, device, block) for _ in range(3)], 3)
        for shape in ((2 * inner, hidden), (hidden, inner))
    )
    assert grouped_fp8.supports(up, down)
    x, counts = exact_inputs(20, hidden, device), torch.zeros(3, dtype=torch.int32, device=device)
    x[5] = torch.nan  # as padding may be
    inputs = dispatch.prepare_inputs(x, None, FP8, counts, pdl=False)
    scores = torch.randn(20, 3, device=device) + torch.tensor([9, 0, 0], device=device)
    routes = routing.route(scores, TopKRouting(2, True), Experts(up, down), counts, pdl=False)

    def run(block_m):
        blocks = dispatch.sort_by_expert(routes, block_m, pdl=False)
        y = grouped_fp8.run_experts(inputs, blocks, Experts(up, down), block_m, pdl=False)
        assert not y[10:12].isfinite().any()
        return torch.cat([y[:10], y[12:]])

    exact = []
    for pair, expert in enumerate(routes.ids.flatten().tolist()):
        middle = reference.linear(x[None, pair // 2].float(), None, up[expert], None, gated=True)
        exact.append(reference.linear(middle, None, down[expert], None, gated=False))
    actual = run(16)
    # Rounding to FP8 costs 2.6%. The interpreter rounds in a way of its own.
    assert error(actual, torch.cat(exact[:10] + exact[12:])) < (0.03 if x.is_cuda else 0.08)
    for block_m in (32, 64) if x.is_cuda else ():
        assert run(block_m).equal(actual)
