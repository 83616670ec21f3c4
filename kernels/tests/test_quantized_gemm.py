"""Quantized GEMM: on the CPU, and on a GPU or else under Triton's interpreter."""

import pytest
import torch
from torch.testing import assert_close

from instruction_sets import require
from outrider_kernels.cpu import library_for
from outrider_kernels.fast_paths import INSTRUCTION_SETS
from outrider_kernels.ops import Experts, RMSNormWeights, TopKRouting, reference
from outrider_kernels.ops.cpu import CpuOps
from outrider_kernels.quantized import repack_quantized

# The codes, the inputs of a group, and whether there are zeros and the groups are scattered.
LAYOUTS = {
    "int4": ("nibbles", 32, False, False),
    "int4-act-order": ("nibbles", 24, True, True),
    "table": ("table", 128, False, False),
    "int8": ("int8", 4096, False, False),
    "int8-groups": ("int8", 64, True, False),
    "fp8": ("fp8", 4096, False, False),
    "fp8-blocks": ("fp8", 128, False, False),
}
pytestmark = pytest.mark.parametrize("layout", LAYOUTS)


def random_matrix(layout, outputs, inputs, device="cpu"):
    """And its weights by the definition, whose products are about 1 in size."""
    kind, group, has_zeros, is_scattered = LAYOUTS[layout]
    groups = (torch.randperm(inputs) if is_scattered else torch.arange(inputs)) // group
    table = torch.randn(16) if kind == "table" else None
    if kind in ("nibbles", "table"):
        codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
        values = codes - 8.0 if table is None else table[codes.long()]
    else:
        codes = torch.randint(-128, 128, (outputs, inputs), dtype=torch.int8)
        if kind == "fp8":  # some rows are all subnormal
            codes[::3] &= -0x79
            codes = codes.masked_fill(codes & 0x7F == 0x7F, 1).view(torch.float8_e4m3fn)
        values = codes.float()
    scales = torch.rand(outputs, int(groups.max()) + 1) + 0.5
    scales /= 2 * values.norm(dim=1, keepdim=True) + 1e-3
    zeros = torch.randint_like(scales, -8, 8) if has_zeros else None
    plain = (values - (zeros[:, groups] if has_zeros else 0)) * scales[:, groups]
    parts = [None if one is None else one.to(device) for one in (codes, scales, zeros, table)]
    return repack_quantized(*parts, groups), plain.to(device)


@pytest.fixture(params=[*INSTRUCTION_SETS, "triton"])
def ops(request, fast_paths, three_threads):
    torch.manual_seed(0)
    if request.param == "triton":
        return pytest.importorskip("outrider_kernels.ops.cuda").CudaOps(fast_paths)
    return CpuOps(library_for({require(request.param)}))


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16])
def randn(request, ops, device):
    """NaN lies on both sides of its tensors."""
    own = "cpu" if isinstance(ops, CpuOps) else device
    if request.param == torch.bfloat16 and not isinstance(ops, CpuOps) and device.type == "cpu":
        pytest.skip("the interpreter has no bfloat16")

    def randn(*shape):
        padded = torch.full((torch.Size(shape).numel() + 256,), torch.nan).to(own, request.param)
        return padded[128:-128].view(shape).copy_(torch.randn(shape))

    return randn


def assert_gemm_close(actual, exact):
    tolerance = max(4 * torch.finfo(actual.dtype).eps, 2e-5)
    assert_close(actual.float(), exact, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("inputs", [1, 75, 256])
def test_repacking_changes_no_weight(layout, inputs):
    matrix, plain = random_matrix(layout, 5, inputs)
    assert_close(matrix.dequantized(), plain, rtol=1e-6, atol=0)
    assert matrix.codes.nbytes <= 5 * (1.5 * inputs + 16) * matrix.bits / 8


@pytest.mark.slow
def test_linear(layout, ops, randn):
    is_quick = isinstance(ops, CpuOps) or randn(1).is_cuda
    rows_tried = [*range(1, 8), 13, 17, 40, 101, 200, 403, 1100] if is_quick else [1, 19]
    for outputs, inputs in [(37, 75), (9, 2309 if is_quick else 1100)]:
        matrix, plain = random_matrix(layout, 2 * outputs, inputs, randn(1).device)
        gated, whole = ops.pack(matrix, gated=True), ops.pack(matrix)
        norm, bias = RMSNormWeights(randn(inputs), 1e-2), randn(2 * outputs) / 2
        for rows in rows_tried:
            x, residual = randn(rows, inputs), randn(rows + 1, 2 * outputs)
            exact = reference.linear(x.float(), norm, plain, bias.float(), gated=True)
            assert_gemm_close(ops.linear(x, norm, gated, bias, gated=True), exact)
            exact = residual.float().clone()
            reference.linear_add(exact[:rows], x.float(), plain, None, 0.6)
            ops.linear_add(residual[:rows], x, whole, None, 0.6)
            assert_gemm_close(residual, exact)


def test_a_weight_dequantized_for_cublas_gives_the_same_result(layout, device):
    quantized = pytest.importorskip("outrider_kernels.gemm.quantized")
    matrix, plain = random_matrix(layout, 5, 4200, device)
    x, norm = (
        torch.randn(3, 4200, device=device),
        RMSNormWeights(torch.randn(4200, device=device), 1e-2),
    )
    for own in (None, norm):
        inputs, weight = quantized.dequantized_operands(x, own, matrix, pdl=False)
        assert_gemm_close(inputs @ weight.T, reference.linear(x, own, plain, None, gated=False))


def test_a_rows_bits_do_not_depend_on_its_batch(layout, ops, randn, fast_paths):
    x, norm = randn(300, 523), RMSNormWeights(randn(523), 1e-2)
    if not (isinstance(ops, CpuOps) or x.is_cuda):
        pytest.skip("the interpreter sums as numpy does")
    ops = type(ops)(fast_paths, invariant=True) if x.is_cuda else ops
    packed = ops.pack(random_matrix(layout, 70, 523, x.device)[0])
    whole = ops.logits(x, norm, packed)
    for rows in (1, 2, 3, 4, 5, 17, 130):
        assert ops.logits(x[-rows:], norm, packed).equal(whole[-rows:])


@pytest.mark.slow
def test_fused_moe(layout, ops, randn):
    x, norm, routing = randn(9, 72), RMSNormWeights(randn(72), 1e-2), TopKRouting(2, True)
    scores = torch.randn(9, 3).to(x.device)
    stacks, plains = [], []
    for shape, gated in (((2 * 40, 72), True), ((72, 40), False)):
        each, plain = zip(*(random_matrix(layout, *shape, x.device) for _ in range(3)), strict=True)
        stacks.append(ops.pack_experts(each, 3, gated=gated))
        plains.append(torch.stack(plain))
    for own in (x[:1].clone(), x):
        exact, router = own.float().clone(), lambda x, _: scores[: len(x)]
        reference.fused_moe(exact, exact, norm, router, routing, Experts(*plains))
        assert_gemm_close(ops.fused_moe(own, own, norm, router, routing, Experts(*stacks)), exact)
