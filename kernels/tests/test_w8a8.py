"""W8A8 GEMM: on a GPU, or else under Triton's interpreter."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from outrider_kernels.fast_paths import FastPath
from outrider_kernels.ops import RMSNormWeights, reference
from outrider_kernels.quantized import repack_quantized

cuda = pytest.importorskip("outrider_kernels.ops.cuda")
activations = pytest.importorskip("outrider_kernels.gemm.quantized.activations")

LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448}
WIDTH = 600
pytestmark = pytest.mark.parametrize("codes", LARGEST)


@pytest.fixture(autouse=True)
def seeded(fast_paths):
    if FastPath.ROUNDED_INPUTS not in fast_paths:
        pytest.skip("this GPU has no W8A8 path")
    torch.manual_seed(0)


def on_the_grid(rows, codes, device, width=WIDTH):
    """Whole numbers that rounding leaves as they are, each row with the largest once."""
    numbers = (torch.randn(rows, width) * 20).round().to(codes).float()
    numbers[:, 7] = LARGEST[codes]
    return numbers.to(device)


def matrix(outputs, codes, device, group=WIDTH):
    groups = torch.arange(WIDTH) // group
    scales = (torch.rand(outputs, int(groups.max()) + 1, device=device) + 0.5) / 500
    repacked = repack_quantized(
        on_the_grid(outputs, codes, device).to(codes), scales, None, None, groups
    )
    return replace(repacked, quantize_activations=True)


@pytest.mark.parametrize("group", [WIDTH, 128])
def test_inputs_that_need_no_rounding_give_the_exact_product(codes, group, device, fast_paths):
    ops, weight = cuda.CudaOps(fast_paths), matrix(2 * 75, codes, device, group)
    bias = torch.randn(150, device=device).half()
    for rows in (2, 70, 300, 1100) if device.type == "cuda" else (2, 70):
        x = on_the_grid(rows, codes, device) / 2 ** torch.randint(6, 9, (rows, 1), device=device)
        assert ops._tiling_for(x.half(), weight).use_tma
        exact = reference.linear(x, None, weight, bias.float(), gated=True)
        actual = ops.linear(x.half(), None, weight, bias, gated=True)
        assert (actual - exact).norm() < 4e-3 * exact.norm()
        residual = torch.randn(rows + 1, 150, device=device).half()
        exact = residual.float()
        reference.linear_add(exact[:rows], x, weight, None, 0.6)
        ops.linear_add(residual[:rows], x.half(), weight, None, 0.6)
        assert (residual - exact).norm(dim=1).max() < 4e-3 * exact.norm(dim=1).max()


@pytest.mark.gpu
@pytest.mark.parametrize("width", [4096, 14336, 28672])
def test_long_sums_lose_less_than_rounding_the_inputs_does(codes, width, device, fast_paths):
    """Hopper adds FP8 products with fewer bits than float32 has. Rounding to FP8 costs 2.6%."""
    x, stored = (on_the_grid(rows, codes, device, width) for rows in (200, 512))
    scales, groups = torch.ones(512, 1, device=device), torch.zeros(width, dtype=torch.int64)
    weight = replace(
        repack_quantized(stored.to(codes), scales, None, None, groups), quantize_activations=True
    )
    exact = x.double() @ stored.double().T
    error = (cuda.CudaOps(fast_paths).logits(x.half(), None, weight) - exact).norm() / exact.norm()
    print(f"relative error at {width} in {codes}: {error:.5f}")
    assert error < 0.01


def test_per_token_quantization_rounds_to_the_nearest(codes, device):
    if codes.is_floating_point and device.type == "cpu":
        pytest.skip("the interpreter rounds in a way of its own")
    sizes = torch.tensor([[1e-3], [1], [3e3], [0], [1]])
    x = (torch.randn(5, WIDTH) * sizes).to(device, torch.float16)
    x[4, 9] = torch.nan
    weight, norm = matrix(1, codes, device), RMSNormWeights(torch.randn_like(x[0]), 1e-2)
    for own in (None, norm):
        actual, scales = activations.quantize_per_token(x, own, weight, pdl=False)
        exact = x.float() if own is None else reference.rms_norm(x.float(), own)
        assert_close(scales[:3], exact[:3].abs().amax(1, keepdim=True) / LARGEST[codes])
        exact = exact[:3] / scales[:3]
        nearest = (exact if codes.is_floating_point else exact.round()).to(codes).float()
        assert (actual[:3, :WIDTH].float() == nearest).float().mean() > 0.995  # but for ties
        assert not actual[3].float().any()
        assert not actual[:4, WIDTH:].float().any()
        assert not scales[4].isfinite()


@pytest.mark.gpu
@pytest.mark.parametrize("group", [WIDTH, 128])
def test_a_rows_bits_do_not_depend_on_its_batch(codes, group, device, fast_paths):
    ops, weight = cuda.CudaOps(fast_paths, invariant=True), matrix(4000, codes, device, group)
    x = torch.randn(1100, WIDTH, device=device).bfloat16()
    whole = ops.logits(x, None, weight)
    for rows in (1, 2, 65, 130, 200, 400):
        assert ops.logits(x[-rows:], None, weight).equal(whole[-rows:])
