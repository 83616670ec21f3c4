"""The fused ops against their references: on a GPU, or else under Triton's interpreter."""

import pytest
import torch
from torch.testing import assert_close

from outrider_kernels.ops import Experts, QKNorm, RMSNormWeights, SoftCap, TopKRouting, reference

fused = pytest.importorskip("outrider_kernels.norm_rope.fused")
cuda = pytest.importorskip("outrider_kernels.ops.cuda")

pytestmark = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
)


@pytest.fixture
def randn(device, dtype):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape).to(device, dtype)


def assert_rounded_from(actual, exact):
    assert_close(actual.float(), exact, rtol=torch.finfo(actual.dtype).eps, atol=1e-5)


@pytest.mark.parametrize("width", [96, 577, 4096])
def test_rms_norm(randn, width):
    x, norm = randn(5, width + 3)[:, :width], RMSNormWeights(randn(width), 1e-2)
    assert_rounded_from(fused.rms_norm(x, norm), reference.rms_norm(x.float(), norm))


@pytest.mark.parametrize(("branch_count", "next_count"), [(1, 0), (1, 3), (2, 1)])
def test_rms_norm_add(randn, fast_paths, branch_count, next_count):
    norm, *norms = (RMSNormWeights(randn(577), 0.1 * i) for i in range(1, 7))
    branches = [(randn(3, 577), None)]
    if branch_count == 2:
        branches = [(randn(3, 577), own) for own in norms[-2:]]
    residual, scale, next_norms = (
        randn(3, 577),
        randn(1) if next_count else None,
        norms[:next_count],
    )
    exact = residual.float().clone()
    reference.rms_norm_add(exact, branches, norm, scale)

    outputs = cuda.CudaOps(fast_paths).rms_norm_add(residual, branches, norm, scale, next_norms)
    assert_rounded_from(residual, exact)
    for output, one in zip(outputs, next_norms, strict=True):
        assert_rounded_from(output, reference.rms_norm(residual.float(), one))


@pytest.mark.parametrize("width", [131, 2500])
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "sigmoid"])
def test_act_and_mul(randn, width, activation):
    gates, values = (randn(3, 2 * width) * 4).chunk(2, 1)
    exact = reference.act_and_mul(gates.float(), values.float(), activation)
    assert_rounded_from(fused.act_and_mul(gates, values, activation), exact)


@pytest.mark.parametrize(("query_heads", "kv_heads", "head_dim"), [(9, 3, 24), (28, 4, 128)])
@pytest.mark.parametrize(("rotary", "normed"), [(True, True), (True, False), (False, False)])
def test_rope_and_cache(randn, device, query_heads, kv_heads, head_dim, rotary, normed):
    qkv = randn(4, query_heads + 2 * kv_heads, head_dim)
    cache = randn(2, 3, 16, kv_heads, head_dim)
    slots = torch.tensor([47, 0, 16, 15], device=device)
    cos_sin = randn(4, head_dim).float() if rotary else None
    norm = QKNorm(randn(head_dim), randn(head_dim), 1e-2) if normed else None
    exact_cache = cache.float().clone()
    exact = reference.rope_and_cache(qkv.float().clone(), exact_cache, slots, cos_sin, norm)

    assert_rounded_from(fused.rope_and_cache(qkv, cache, slots, cos_sin, norm), exact)
    assert_rounded_from(cache, exact_cache)


@pytest.mark.parametrize(("kv_parts", "head_dim"), [(2, 24), (1, 24), (1, 512), (0, 24)])
def test_rope_and_cache_with_normed_values_or_fewer_projections(randn, device, kv_parts, head_dim):
    qkv, cache = randn(2, 6 + 2 * kv_parts, head_dim), randn(2, 2, 16, 2, head_dim)
    norm = QKNorm(randn(head_dim), randn(head_dim), 1e-2, norms_values=True)
    rest = (torch.tensor([17, 0], device=device), randn(2, head_dim).float(), norm, 6)
    exact_cache = cache.float().clone()
    exact = reference.rope_and_cache(qkv.float().clone(), exact_cache, *rest)
    assert exact_cache.equal(cache.float()) == (kv_parts == 0)

    assert_rounded_from(fused.rope_and_cache(qkv, cache, *rest), exact)
    assert_rounded_from(cache, exact_cache)


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


ROWS = [1, 3, 17, on_gpu(2), on_gpu(101)]
# Outputs and inputs: odd ones, then sizes that have tiles of their own.
SHAPES = [(37, 75), (9, 2309), on_gpu(4099, 1024), on_gpu(16411, 2064), on_gpu(2051, 8208)]


def assert_gemm_close(actual, exact, dtype):
    """Outputs are about 1 in size, and one of the operands may have been rounded."""
    tolerance = max(4 * torch.finfo(dtype).eps, 2e-5)
    assert_close(actual.float(), exact, rtol=tolerance, atol=tolerance)


def before_nan(tensor):
    """A copy that NaN follows in memory, for a kernel that reads past its end to find."""
    padded = torch.cat([tensor.flatten(), tensor.new_full((8192,), torch.nan)])
    return padded[: tensor.numel()].view_as(tensor)


@pytest.mark.parametrize(("outputs", "inputs"), SHAPES)
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("gated", [False, True])
def test_linear(randn, dtype, fast_paths, rows, outputs, inputs, gated):
    x, weight = before_nan(randn(rows, inputs) * 3), randn(outputs * (1 + gated), inputs)
    weight, bias = before_nan(weight / (2 * inputs**0.5)), before_nan(randn(len(weight)) / 2)
    norm = RMSNormWeights(before_nan(randn(inputs)), 1e-2)
    exact = reference.linear(x.float(), norm, weight.float(), bias.float(), gated=gated)
    actual = cuda.CudaOps(fast_paths).linear(x, norm, weight, bias, gated=gated)
    assert_gemm_close(actual, exact, dtype)


@pytest.mark.parametrize(("outputs", "inputs"), SHAPES)
@pytest.mark.parametrize("rows", ROWS)
def test_linear_add(randn, dtype, fast_paths, rows, outputs, inputs):
    x, weight = before_nan(randn(rows, inputs)), before_nan(randn(outputs, inputs) / inputs**0.5)
    residual = randn(rows + 1, outputs)
    exact = residual.float().clone()
    reference.linear_add(exact[:rows], x.float(), weight.float(), None, 0.6)
    cuda.CudaOps(fast_paths).linear_add(residual[:rows], x, weight, None, 0.6)
    assert_gemm_close(residual, exact, dtype)


@pytest.mark.parametrize("rows", ROWS)
def test_logits_are_not_rounded(randn, fast_paths, rows):
    x, weight = randn(rows, 96), randn(131, 96)
    logits = cuda.CudaOps(fast_paths).logits(x, None, weight)
    assert_close(logits, x.float() @ weight.float().T, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 17, 150])
def test_geglu_and_capped_logits(randn, dtype, fast_paths, rows):
    ops, softcap = cuda.CudaOps(fast_paths), SoftCap(1.5, 0.7)
    x, weight, bias = randn(rows, 72), randn(2 * 300, 72) / 9, randn(2 * 300) / 2
    exact = reference.linear_geglu(x.float(), None, weight.float(), bias.float())
    assert_gemm_close(ops.linear_geglu(x, None, weight, bias), exact, dtype)
    exact = reference.capped_logits(x.float(), None, weight.float(), softcap)
    assert_close(ops.capped_logits(x, None, weight, softcap), exact, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("rows", [1, 150, on_gpu(2500)])
@pytest.mark.parametrize("inputs", [72, 75])
def test_batch_invariant_gemm(randn, dtype, fast_paths, rows, inputs):
    ops = cuda.CudaOps(fast_paths, invariant=True)
    x, weight = before_nan(randn(rows, inputs)), before_nan(randn(2 * 37, inputs) / 17)
    exact = reference.linear(x.float(), None, weight.float(), None, gated=True)
    assert_gemm_close(ops.linear(x, None, weight, None, gated=True), exact, dtype)
    residual = randn(rows + 1, 74)
    exact = residual.float().clone()
    reference.linear_add(exact[:rows], x.float(), weight.float(), None, 0.6)
    ops.linear_add(residual[:rows], x, weight, None, 0.6)
    assert_gemm_close(residual, exact, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("outputs", [1030, 4096, 6144, 28672])
def test_an_invariant_gemm_has_the_same_bits_in_every_tiling(randn, dtype, fast_paths, outputs):
    ops = cuda.CudaOps(fast_paths, invariant=True)
    x, norm, weight = (
        randn(4100, 1032),
        RMSNormWeights(randn(1032), 1e-2),
        randn(outputs, 1032) / 32,
    )
    bias, residual = randn(outputs), randn(len(x), outputs)

    def results(rows):
        return [
            ops.logits(x[-rows:], norm, weight),
            ops.linear(x[-rows:], norm, weight, bias, gated=True),
            ops.linear_add(residual[-rows:].clone(), x[-rows:], weight, bias, 0.6),
        ]

    whole = results(len(x))
    assert_gemm_close(whole[0], reference.logits(x.float(), norm, weight.float()), dtype)
    for rows in (1, 2, 64, 65, 129, 300, 700, 1500):
        assert all(torch.equal(a, b[-rows:]) for a, b in zip(results(rows), whole, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "experts", "routing"),
    [
        (1, 5, TopKRouting(3, False)),
        (7, 12, TopKRouting(2, True)),
        (90, 3, TopKRouting(2, False)),
        on_gpu(1500, 128, TopKRouting(8, True)),
    ],
)
def test_fused_moe(randn, dtype, fast_paths, tokens, experts, routing):
    ops, norm = cuda.CudaOps(fast_paths, invariant=True), RMSNormWeights(randn(72), 1e-2)
    up, down = before_nan(randn(experts, 2 * 40, 72) / 12), before_nan(randn(experts, 72, 40) / 6)
    x, scores = randn(tokens, 72), randn(tokens, experts).float()
    scores += torch.rand_like(scores) / 1000  # no ties
    exact = x.float().clone()
    reference.fused_moe(
        exact, exact, norm, lambda *_: scores, routing, Experts(up.float(), down.float())
    )
    alone = x[:1].clone()
    ops.fused_moe(alone, alone, norm, lambda *_: scores[:1], routing, Experts(up, down))
    if tokens > 1:  # as in a graph's padding
        x[-1] = exact[-1] = scores[-1] = torch.nan
    ops.fused_moe(x, x, norm, lambda *_: scores, routing, Experts(up, down))
    assert_gemm_close(x[: max(tokens - 1, 1)], exact[: max(tokens - 1, 1)], dtype)
    if x.is_cuda and dtype != torch.float32:
        assert torch.equal(alone, x[:1])
