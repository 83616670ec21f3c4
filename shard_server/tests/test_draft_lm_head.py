"""The 4-bit copy of the LM head that heads draft with on a GPU."""

import pytest
import torch

from outrider_kernels.fast_paths import FastPath
from outrider_kernels.quantized import round_to_fp4
from outrider_shard.layers import embedding
from outrider_shard.layers.embedding import DraftLMHead, LMHead
from outrider_shard.layers.module import BuildContext, Parameter
from outrider_shard.layers.norm import Normed
from outrider_shard.weights.readers import RandomWeights

pytest.importorskip("triton")
from outrider_kernels.ops.cuda import CudaOps


def heads(device, fast_paths, sizes, **options):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    build = BuildContext(CudaOps(fast_paths), dtype, device, fast_paths=fast_paths)
    exact = LMHead(build.at("lm_head"), Parameter("embedding", *sizes), tied=False, **options)
    for_drafts = DraftLMHead(build, exact)
    for head in (exact, for_drafts):
        head.load_weights(RandomWeights(device, dtype))
    return exact, for_drafts


def assert_logits_of_the_rounded_matrix(exact, for_drafts, rows, scale=1.0, softcap=None):
    matrix = exact.weight.data
    x = torch.randn(rows, matrix.shape[1], generator=torch.Generator().manual_seed(0)).to(matrix)
    expected = x.float() @ round_to_fp4(matrix, "nvfp4").dequantized().T * scale
    expected = expected if softcap is None else softcap * torch.tanh(expected / softcap)
    logits = for_drafts(Normed(x))
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)
    assert 0.05 < (logits - exact(Normed(x))).norm() / logits.norm() < 0.12


@pytest.mark.parametrize(("rows", "options"), [(1, {}), (5, {"scale": 3.0, "softcap": 1.5})])
def test_its_logits_are_those_of_the_rounded_matrix(device, fast_paths, monkeypatch, rows, options):
    monkeypatch.setattr(embedding, "_ROUNDED_ROWS", 40)
    both = heads(device, fast_paths, (101, 64), **options)
    assert_logits_of_the_rounded_matrix(*both, rows, **options)


@pytest.mark.gpu
def test_at_the_size_of_qwen3_5(device, fast_paths):
    both = heads(device, fast_paths, (248_320, 4096))
    for rows in (1, 8, 64):
        assert_logits_of_the_rounded_matrix(*both, rows)


def test_without_the_fast_path_it_is_the_lm_head(device, fast_paths):
    exact, for_drafts = heads(device, fast_paths - {FastPath.DRAFT_LM_HEAD}, (101, 64))
    x = Normed(torch.randn(2, 64).to(exact.weight.data))
    assert for_drafts(x).equal(exact(x))
