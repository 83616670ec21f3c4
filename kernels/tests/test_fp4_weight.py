"""The MXFP4 and NVFP4 weight type: what its bits mean, and how floats round to it."""

import pytest
import torch

from outrider_kernels.quantized import FP4_BLOCKS, Fp4Format, Fp4Weight, e2m1_table, round_to_fp4


def test_codes_are_low_nibble_first_and_scales_are_8_bit_floats() -> None:
    codes = torch.tensor([[0xF1] * 16], dtype=torch.uint8)  # 0.5, then -6
    mxfp4 = Fp4Weight(codes, torch.tensor([[125]], dtype=torch.uint8))
    assert mxfp4.dequantized().tolist() == [[0.125, -1.5] * 16]
    scales = torch.tensor([[1.5, 448]]).to(torch.float8_e4m3fn).view(torch.uint8)
    nvfp4 = Fp4Weight(codes, scales, torch.tensor([2.0]))
    assert nvfp4.dequantized().tolist() == [[1.5, -18] * 8 + [448, -5376] * 8]


@pytest.mark.parametrize("fp4_format", FP4_BLOCKS)
def test_each_weight_goes_to_the_nearest_value_of_its_block(fp4_format: Fp4Format) -> None:
    torch.manual_seed(0)
    weight = torch.randn(3, 8, 96) * torch.logspace(-6, 3, 8)[:, None]
    weight[0, 0], weight[1, 1, :32] = 0, 0
    rounded = round_to_fp4(weight, fp4_format)
    scales = rounded.float_scales().repeat_interleave(rounded.block, -1)
    choices = scales[..., None] * e2m1_table(weight.device)
    errors = (rounded.dequantized() - weight).abs()
    assert errors.equal((choices - weight[..., None]).abs().amin(-1))
    assert (errors.norm(dim=-1) <= 0.16 * weight.norm(dim=-1)).all()
    assert rounded[2].dequantized().equal(rounded.dequantized()[2])
