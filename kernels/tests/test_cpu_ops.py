"""The CPU's ops against their references, in each instruction set and type."""

import pytest
import torch
from torch.testing import assert_close

from instruction_sets import build_emulated_amx, require
from outrider_kernels.cpu import library_for
from outrider_kernels.fast_paths import INSTRUCTION_SETS
from outrider_kernels.gemm.reference import SoftCap
from outrider_kernels.ops import Experts, QKNorm, RMSNormWeights, TopKRouting, reference
from outrider_kernels.ops.cpu import CpuOps
from outrider_kernels.quantized import FP4_BLOCKS, round_to_fp4

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])

# Every height of a tile, strips of unequal heights, and more than one block of rows.
ROWS = [*range(1, 14), 17, 33, 101, 403]
SHAPES = [(1, 1), (37, 75), (64, 96), (9, 2309)]  # outputs, inputs


@pytest.fixture(scope="session")
def emulated_amx(tmp_path_factory):
    return build_emulated_amx(tmp_path_factory.mktemp("amx"))


@pytest.fixture(params=[*INSTRUCTION_SETS, "emulated-amx"])
def ops(request, dtype, three_threads):
    if request.param in INSTRUCTION_SETS:
        return CpuOps(library_for({require(request.param)}))
    if dtype != torch.bfloat16:
        pytest.skip("only bfloat16 uses the tiles")
    return CpuOps(request.getfixturevalue("emulated_amx"))


@pytest.fixture
def randn(dtype):
    """NaN lies on both sides of its tensors, for a kernel that reads beyond them to find."""
    torch.manual_seed(0)

    def randn(*shape, spread=1.0):
        padded = torch.full((torch.Size(shape).numel() + 200,), torch.nan, dtype=dtype)
        return padded[100:-100].view(shape).copy_(torch.randn(shape) * spread)

    return randn


def assert_gemm_close(actual, exact, dtype):
    """Outputs are about 1 in size, and one of the operands may have been rounded."""
    tolerance = max(4 * torch.finfo(dtype).eps, 2e-5)
    assert_close(actual.float(), exact, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("outputs", "inputs"), SHAPES)
@pytest.mark.parametrize("gated", [False, True])
def test_linear(ops, randn, dtype, outputs, inputs, gated):
    weight = randn(outputs * (1 + gated), inputs, spread=0.5 * inputs**-0.5)
    bias, norm = randn(len(weight), spread=0.5), RMSNormWeights(randn(inputs), 1e-2)
    packed = ops.pack(weight, gated=gated)
    for rows in ROWS:
        x = randn(rows, inputs, spread=3)
        exact = reference.linear(x.float(), norm, weight.float(), bias.float(), gated=gated)
        assert_gemm_close(ops.linear(x, norm, packed, bias, gated=gated), exact, dtype)


@pytest.mark.parametrize(("outputs", "inputs"), SHAPES)
def test_linear_add_changes_only_its_rows(ops, randn, dtype, outputs, inputs):
    weight, bias = randn(outputs, inputs, spread=inputs**-0.5), randn(outputs)
    packed = ops.pack(weight)
    for rows in ROWS:
        x, residual = randn(rows, inputs), randn(rows + 2, outputs)
        exact = residual.float().clone()
        reference.linear_add(exact[1:-1], x.float(), weight.float(), bias.float(), 0.6)
        ops.linear_add(residual[1:-1], x, packed, bias, 0.6)
        assert_gemm_close(residual, exact, dtype)


def test_logits_are_not_rounded(ops, randn):
    weight = randn(131, 97)
    for rows in [0, *ROWS]:
        x = randn(rows, 97)
        logits = ops.logits(x, None, ops.pack(weight))
        assert_close(logits, x.float() @ weight.float().T, rtol=1e-5, atol=1e-4)


def test_the_activation_holds_at_its_extremes(ops, dtype):
    gates = torch.tensor([-6e4, -100, -88, -20, -1e-3, 0, 1e-3, 20, 88, 100, 6e4], dtype=dtype)
    weight = torch.cat([gates, torch.ones_like(gates)])[:, None]
    x = torch.ones(1, 1, dtype=dtype)
    actual = ops.linear(x, None, ops.pack(weight, gated=True), None, gated=True)
    assert_close(actual[0], torch.nn.functional.silu(gates.float()).to(dtype))


def test_a_row_is_the_same_to_the_bit_whatever_its_neighbours(ops, randn):
    x, norm, packed = randn(403, 75), RMSNormWeights(randn(75), 1e-2), ops.pack(randn(37, 75))
    x[1:3] = torch.tensor([[torch.nan], [torch.inf]])
    alone = ops.logits(x[:1], norm, packed)
    assert alone.isfinite().all()
    for rows in ROWS:
        assert torch.equal(ops.logits(x[:rows], norm, packed)[:1], alone)
        assert torch.equal(ops.logits(x[:rows].flip(0), norm, packed)[-1:], alone)


@pytest.mark.parametrize("tanh_approx", [False, True])
def test_gelu_is_right_and_the_same_in_every_place(ops, randn, dtype, tanh_approx):
    x = randn(90, 77, spread=4)
    actual = ops.gelu(x, tanh_approx=tanh_approx)
    exact = reference.gelu(x.float(), tanh_approx=tanh_approx)
    assert_close(actual.float(), exact, rtol=torch.finfo(dtype).eps, atol=1e-5)
    assert torch.equal(
        torch.cat([ops.gelu(row, tanh_approx=tanh_approx) for row in x.split(1)]), actual
    )


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "sigmoid"])
def test_act_and_mul(ops, randn, dtype, activation):
    gates, values = randn(90, 2 * 77, spread=4).chunk(2, 1)
    exact = reference.act_and_mul(gates.float(), values.float(), activation)
    actual = ops.act_and_mul(gates, values, activation)
    assert_close(actual.float(), exact, rtol=torch.finfo(dtype).eps, atol=1e-5)


def test_norms_on_their_own(ops, randn, dtype):
    residual, x, norm = randn(90, 77), randn(90, 77), RMSNormWeights(randn(77), 1e-2)
    normed = reference.rms_norm(x.float(), norm)
    assert_gemm_close(ops.rms_norm(x, norm), normed, dtype)
    exact = residual.float() + normed
    ops.rms_norm_add(residual, [(x, None)], norm)
    assert_gemm_close(residual, exact, dtype)


@pytest.mark.parametrize(
    "routing", [TopKRouting(1, True), TopKRouting(3, False), TopKRouting(2, True)]
)
def test_fused_moe(ops, randn, dtype, routing):
    up, down, norm = randn(7, 74, 75, spread=0.08), randn(7, 75, 37, spread=0.16), randn(75)
    stacks = ops.pack_experts(up, 7, gated=True), ops.pack_experts(down, 7)
    x, scores, norm = randn(403, 75), torch.randn(403, 7), RMSNormWeights(norm, 1e-2)
    exact = x.float().clone()
    reference.fused_moe(
        exact, exact, norm, lambda *_: scores, routing, Experts(up.float(), down.float())
    )
    whole = ops.fused_moe(x.clone(), x, norm, lambda *_: scores, routing, Experts(*stacks))
    assert_gemm_close(whole, exact, dtype)
    for rows in (1, 2, 17):
        own = x[: rows + 1].clone()
        own[rows], own_scores = torch.nan, scores[: rows + 1].clone()
        own_scores[rows] = torch.nan  # as in a recording's padding
        ops.fused_moe(own, own, norm, lambda *_, given=own_scores: given, routing, Experts(*stacks))
        assert torch.equal(own[:rows], whole[:rows])


@pytest.mark.parametrize(("branch_count", "next_count"), [(1, 1), (2, 3)])
def test_rms_norm_add_of_branches(ops, randn, dtype, branch_count, next_count):
    norms = [RMSNormWeights(randn(77, spread=0.7), 0.1 * (1 + i)) for i in range(6)]
    branches = [(randn(9, 77), own) for own in norms[:branch_count]]
    residual, rest = randn(9, 77), (norms[2], randn(1), norms[3 : 3 + next_count])
    exact = residual.float().clone()
    exact_next = reference.rms_norm_add(exact, branches, *rest)
    actual_next = ops.rms_norm_add(residual, branches, *rest)
    assert_gemm_close(
        torch.stack([residual, *actual_next]), torch.stack([exact, *exact_next]), dtype
    )


@pytest.mark.parametrize("fp4_format", FP4_BLOCKS)
def test_4_bit_floats(ops, randn, dtype, fp4_format):
    """`test_cpu_fp4.py` has more, but not with emulated AMX."""
    weight = round_to_fp4(randn(37, 96, spread=0.1), fp4_format)
    for x in (randn(1, 96), randn(33, 96)):
        actual = ops.linear(x, None, ops.pack(weight), None, gated=False)
        assert_gemm_close(actual, x.float() @ weight.dequantized().T, dtype)


def test_capped_logits(ops, randn):
    x, weight, softcap = randn(5, 33), randn(131, 33, spread=3), SoftCap(6.0, 0.8)
    exact = reference.capped_logits(x.float(), None, weight.float(), softcap)
    assert_close(ops.capped_logits(x, None, ops.pack(weight), softcap), exact)


def test_embed(ops, randn):
    weight, ids = randn(131, 75), torch.tensor([130, 0, 32, 31, 130, 47])
    assert torch.equal(ops.embed(ids, ops.pack(weight)), weight[ids])


@pytest.mark.parametrize(
    ("query_heads", "kv_heads", "head_dim"), [(9, 3, 24), (28, 4, 128), (1, 1, 6)]
)
@pytest.mark.parametrize("rotary", [False, True])
@pytest.mark.parametrize("normed", [False, True])
def test_rope_and_cache(ops, randn, dtype, query_heads, kv_heads, head_dim, rotary, normed):
    slots = torch.tensor([47, 0, 16, 15, 33, 2, 3])
    qkv = randn(len(slots), query_heads + 2 * kv_heads, head_dim)
    cos_sin = randn(len(slots), head_dim).float() if rotary else None
    norm = QKNorm(randn(head_dim), randn(head_dim), 1e-2) if normed else None
    exact_cache = torch.full(reference.cache_shape(3, 16, kv_heads, head_dim), torch.nan)
    exact = reference.rope_and_cache(qkv.float().clone(), exact_cache, slots, cos_sin, norm)

    cache = torch.full(ops.cache_shape(3, 16, kv_heads, head_dim), torch.nan, dtype=dtype)
    queries = ops.rope_and_cache(qkv, cache, slots, cos_sin, norm)
    rounding = {"rtol": torch.finfo(dtype).eps, "atol": 1e-5, "equal_nan": True}
    assert_close(queries.float(), exact, **rounding)
    assert_close(by_token(cache)[..., :head_dim].float(), exact_cache, **rounding)


@pytest.mark.parametrize("kv_parts", [0, 1, 2], ids=["shared KV", "K = V", "own V"])
@pytest.mark.parametrize("head_dim", [24, 512])
def test_rope_and_cache_with_normed_or_missing_values(ops, randn, dtype, kv_parts, head_dim):
    slots = torch.tensor([47, 0, 16, 15, 33])
    qkv = randn(len(slots), 12, head_dim, spread=3)[:, : 6 + 2 * kv_parts]  # strided
    norm = QKNorm(randn(head_dim), randn(head_dim), 1e-2, norms_values=True)
    rest = (slots, randn(len(slots), head_dim).float(), norm, 6)
    exact_cache = torch.full(reference.cache_shape(3, 16, 2, head_dim), torch.nan)
    exact = reference.rope_and_cache(qkv.float().clone(), exact_cache, *rest)

    cache = torch.full(ops.cache_shape(3, 16, 2, head_dim), torch.nan, dtype=dtype)
    rounding = {"rtol": torch.finfo(dtype).eps, "atol": 1e-5, "equal_nan": True}
    assert_close(ops.rope_and_cache(qkv, cache, *rest).float(), exact, **rounding)
    assert_close(by_token(cache)[..., :head_dim].float(), exact_cache, **rounding)


def by_token(cache):
    """In the reference's order."""
    _, pages, heads, width, tokens = cache.shape
    depth = 2 if cache.dtype == torch.bfloat16 else 1
    keys = cache[0].view(pages, heads, -1, tokens, depth).permute(0, 3, 1, 2, 4)
    values = cache[1].view(pages, heads, -1, tokens // depth, 16, depth).permute(0, 3, 5, 1, 2, 4)
    return torch.stack([part.reshape(pages, tokens, heads, width) for part in (keys, values)])


@pytest.mark.parametrize("index", [-1, 48])
def test_an_index_outside_its_tensor_is_refused(ops, randn, dtype, index):
    with pytest.raises(IndexError, match="outside the vocabulary"):
        ops.embed(torch.tensor([0, index]), ops.pack(randn(48, 5)))
    cache = torch.zeros(ops.cache_shape(3, 16, 1, 8), dtype=dtype)
    with pytest.raises(IndexError, match="outside the cache"):
        ops.rope_and_cache(randn(1, 3, 8), cache, torch.tensor([index]), None, None)
    assert not cache.any()


def test_tensors_that_do_not_fit_the_weight_are_refused(ops, randn):
    packed = ops.pack(randn(8, 6))
    with pytest.raises(ValueError, match="packed for another GEMM"):
        ops.logits(randn(2, 7), None, packed)
    with pytest.raises(ValueError, match="packed for another GEMM"):
        ops.linear(randn(2, 6), None, packed, None, gated=True)
    for x in (randn(2, 6).double(), randn(6, 2).T):
        with pytest.raises(ValueError, match="contiguous tensors"):
            ops.logits(x, None, packed)
