"""MXFP4 and NVFP4 weights in the GPU's layout, and the tensor-core GEMMs that read them."""

import pytest
import torch
from test_moe_stages import assert_near

from outrider_kernels.gemm import fp4_layout
from outrider_kernels.gemm.fp4_layout import pack_fp4
from outrider_kernels.gemm.tilings import Tiling
from outrider_kernels.ops import RMSNormWeights, reference
from outrider_kernels.quantized import FP4_BLOCKS, Fp4Weight, round_to_fp4

pytest.importorskip("triton")
from outrider_kernels.gemm.quantized import fp4_gemm
from outrider_kernels.ops.cuda import CudaOps

every_format = pytest.mark.parametrize("fp4_format", FP4_BLOCKS)


def any_bits(outputs, inputs, fp4_format):
    """Every code, and every scale that leaves the weights normal floats."""
    codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8)
    blocks = (outputs, inputs // FP4_BLOCKS[fp4_format])
    if fp4_format == "nvfp4":
        return Fp4Weight(codes, torch.randint(127, blocks).byte(), torch.rand(outputs) + 0.5)
    return Fp4Weight(
        codes, (torch.randint(100, blocks) + torch.randint(2, 150, (outputs, 1))).byte()
    )


@every_format
def test_packing_keeps_every_weight(fp4_format, monkeypatch):
    monkeypatch.setattr(fp4_layout, "_STEP_WEIGHTS", 16 * 384)
    weight = any_bits(43, 352, fp4_format)
    packed = pack_fp4(weight)
    assert (len(packed), packed.format) == (43, fp4_format)
    torch.testing.assert_close(packed.dequantized(), weight.dequantized(), rtol=2e-7, atol=0)


def on(device, weight):
    return weight.with_tensors({name: one.to(device) for name, one in weight.tensors.items()})


def half_for(device):
    return torch.bfloat16 if device.type == "cuda" else torch.float16


@every_format
def test_the_kernel_decodes_every_weight_exactly(fp4_format, device):
    weight = on(device, any_bits(43, 160, fp4_format))
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    x, out = torch.eye(160, dtype=dtype, device=device), torch.empty(160, 43, device=device)
    fp4_gemm.gemm(x, pack_fp4(weight), None, out, Tiling(64, 128, 4, 2, block_m=128))
    torch.testing.assert_close(out.T, weight.dequantized(), rtol=2e-7, atol=0)


@pytest.mark.parametrize(("fp4_format", "rows"), [("mxfp4", 20), ("nvfp4", 70)])
def test_an_mlp_with_a_norm_biases_and_a_residual(fp4_format, rows, fast_paths, device):
    def randn(*shape):
        return torch.randn(shape, device=device).to(half_for(device))

    up, down = (round_to_fp4(randn(outputs, 96) / 8, fp4_format) for outputs in (192, 37))
    x, norm, residual = randn(rows, 96), RMSNormWeights(randn(96), 1e-2), randn(rows, 37)
    biases = randn(192), randn(37)

    def mlp(ops, dtype):
        weights = RMSNormWeights(norm.weight.to(dtype), norm.eps), ops.pack(up, gated=True)
        inner = ops.linear(x.to(dtype), *weights, biases[0].to(dtype), gated=True)
        out = residual.to(dtype, copy=True)
        return ops.linear_add(out, inner, ops.pack(down), biases[1].to(dtype), 0.5)

    assert_near(mlp(CudaOps(fast_paths), x.dtype), mlp(reference, torch.float32))


def test_splits_of_the_inputs_may_end_past_the_last(device):
    weight = round_to_fp4(torch.randn(24, 272, device=device), "nvfp4")
    x = torch.randn(3, 272, device=device).to(half_for(device))
    out = x.new_empty(3, 24)
    fp4_gemm.gemm(x, pack_fp4(weight), None, out, Tiling(64, 64, 4, 2, block_m=16, split_k=4))
    assert_near(out, x.float() @ weight.dequantized().T)


def test_a_gated_width_that_splits_a_tile_is_refused(fast_paths, device):
    ops, x = CudaOps(fast_paths), torch.randn(40, 32, device=device)
    weight = ops.pack(round_to_fp4(x[:24], "mxfp4"))
    with pytest.raises(ValueError, match="a multiple of 8, not 12"):
        ops.linear(x, None, weight, None, gated=True)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [16, 32, 64, 128, 256, 2048])
@pytest.mark.parametrize("outputs", [6144, 28672])
def test_long_rows_are_right_every_time(rows, outputs, fast_paths, device):
    """A register that is overwritten too early shows only in some runs."""
    ops, x = CudaOps(fast_paths), torch.randn(rows, 4096, device=device).bfloat16()
    weight = round_to_fp4(torch.randn(outputs, 4096, device=device), "nvfp4")
    packed = ops.pack(weight)
    first, *others = (ops.linear(x, None, packed, None, gated=False) for _ in range(10))
    assert_near(first, x.float() @ weight.dequantized().T)
    assert all(first.equal(one) for one in others)
