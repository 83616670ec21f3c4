"""MXFP4 and NVFP4 weights in the GPU's layout, and the tensor-core GEMMs that read them."""

import pytest
import torch

from outrider_kernels.gemm.quantized import fp4_layout
from outrider_kernels.gemm.quantized.fp4_layout import pack_fp4
from outrider_kernels.quantized import FP4_BLOCKS, Fp4Weight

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
