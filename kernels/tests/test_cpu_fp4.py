"""MXFP4 and NVFP4 in the CPU kernels, dense and as experts, in each instruction set."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from outrider_kernels.cpu import library_for
from outrider_kernels.ops import Activation, Experts, RMSNormWeights, TopKRouting, reference
from outrider_kernels.ops.cpu import CpuOps
from outrider_kernels.ops.in_place import copy_into, tensors_of
from outrider_kernels.quantized import FP4_BLOCKS, Fp4Weight, round_to_fp4

pytestmark = pytest.mark.parametrize("fp4_format", FP4_BLOCKS)
IN_EVERY_TYPE = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])


@pytest.fixture
def ops(instructions, three_threads):
    torch.manual_seed(0)
    return CpuOps(library_for({instructions}))


def matrix(fp4_format, *shape):
    """Its rows and its blocks have scales of their own."""
    sizes = torch.rand(*shape[:-1], 1) * torch.rand(shape[-1] // 16).repeat_interleave(16)
    return round_to_fp4(torch.randn(shape) * sizes * 2 * shape[-1] ** -0.5, fp4_format)


def assert_near(actual, exact):
    tolerance = max(4 * torch.finfo(actual.dtype).eps, 2e-5)
    assert_close(actual.float(), exact, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_code_and_scale_is_decoded_exactly(ops, fp4_format, dtype):
    block, is_mx = FP4_BLOCKS[fp4_format], fp4_format == "mxfp4"
    scales = (torch.arange(2, 253) if is_mx else torch.arange(127)).byte()[:, None]
    codes = torch.arange(len(scales) * block // 2).byte().view(len(scales), -1)
    weight = Fp4Weight(codes, scales, None if is_mx else torch.full((len(scales),), 0.25))
    x, packed = torch.eye(block, dtype=dtype), ops.pack(weight)
    for rows in (1, block):
        actual = torch.cat([ops.logits(part, None, packed) for part in x.split(rows)])
        assert torch.equal(actual, weight.dequantized().T)


@IN_EVERY_TYPE
@pytest.mark.parametrize("gated", [False, True])
def test_linear_is_right_and_the_same_in_any_batch(ops, fp4_format, dtype, gated):
    inputs = 5 * FP4_BLOCKS[fp4_format]
    weight = matrix(fp4_format, 37 * (1 + gated), inputs)
    x, bias = torch.randn(203, inputs).to(dtype), torch.randn(len(weight)).to(dtype)
    norm, packed = (
        RMSNormWeights(torch.randn(inputs).to(dtype), 1e-2),
        ops.pack(weight, gated=gated),
    )
    whole = ops.linear(x, norm, packed, bias, gated=gated)
    assert_near(whole, reference.linear(x.float(), norm, weight, bias.float(), gated=gated))
    for rows in (1, 2, 3, 4, 5, 13):
        assert torch.equal(ops.linear(x[:rows], norm, packed, bias, gated=gated), whole[:rows])


@IN_EVERY_TYPE
@pytest.mark.parametrize(
    ("routing", "activation"),
    [
        (TopKRouting(2, True), Activation("clamped_swiglu", 1.702, 0.8)),
        (TopKRouting(3, True, True, "sigmoid"), Activation("gelu_tanh")),
        (TopKRouting(1, False, True, "sigmoid", False, weighs_inputs=True), Activation()),
    ],
)
def test_experts_are_right_and_the_same_in_any_batch(ops, fp4_format, dtype, routing, activation):
    up, down = matrix(fp4_format, 7, 2 * 64, 96), matrix(fp4_format, 7, 96, 64)
    x, gains, *biases = (torch.randn(size).to(dtype) for size in ((50, 96), 96, (7, 128), (7, 96)))
    scores, norm = torch.randn(50, 7), RMSNormWeights(gains, 1e-2)
    plain = Experts(up, down, activation, *(bias.float() for bias in biases), torch.rand(7))
    stacks = ops.pack_experts(up, 7, gated=True), ops.pack_experts(down, 7)
    packed = Experts(*stacks, activation, *biases, plain.scales)

    def router(x, norm):
        return scores[: len(x)]

    whole = ops.fused_moe(None, x, norm, router, routing, packed)
    assert_near(whole, reference.fused_moe(None, x.float(), norm, router, routing, plain))
    for rows in (1, 9):
        assert torch.equal(
            ops.fused_moe(None, x[:rows], norm, router, routing, packed), whole[:rows]
        )


def test_packing_takes_no_more_memory_and_can_be_overwritten(ops, fp4_format):
    old, new = matrix(fp4_format, 64, 256), matrix(fp4_format, 64, 256)
    kept = replace(old, codes=old.codes.clone())
    packed, x = ops.pack(old), torch.randn(2, 256)
    assert torch.equal(old.codes, kept.codes)
    packed_bytes, plain_bytes = (sum(t.nbytes for t in tensors_of(one)) for one in (packed, old))
    assert packed_bytes == plain_bytes + 16 * 4  # the table of the codes' values
    assert copy_into(packed, ops.pack(new))
    assert_near(ops.logits(x, None, packed), x @ new.dequantized().T)
