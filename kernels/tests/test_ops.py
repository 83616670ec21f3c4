"""The fused ops against their references: on a GPU, or else under Triton's interpreter."""

import pytest
import torch
from torch.testing import assert_close

from outrider_kernels.ops import HeadNorm, reference

fused = pytest.importorskip("outrider_kernels.ops.fused")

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
@pytest.mark.parametrize("first_layer", [True, False])
def test_add_rms_norm(randn, width, first_layer):
    x, weight = randn(5, width), randn(width)
    residual = None if first_layer else randn(5, width)
    exact_residual = None if first_layer else residual.float()
    expected = reference.add_rms_norm(x.float(), exact_residual, weight.float(), 1e-2)
    for actual, exact in zip(fused.add_rms_norm(x, residual, weight, 1e-2), expected, strict=True):
        assert_rounded_from(actual, exact)


@pytest.mark.parametrize("width", [131, 2500])
def test_silu_and_mul(randn, width):
    gate_up = randn(3, 2 * width) * 4
    assert_rounded_from(fused.silu_and_mul(gate_up), reference.silu_and_mul(gate_up.float()))


@pytest.mark.parametrize(("query_heads", "kv_heads", "head_dim"), [(9, 3, 24), (28, 4, 128)])
@pytest.mark.parametrize(("rotary", "normed"), [(True, True), (True, False), (False, False)])
def test_rotate_and_cache(randn, device, query_heads, kv_heads, head_dim, rotary, normed):
    qkv = randn(4, query_heads + 2 * kv_heads, head_dim)
    cache = randn(2, 3, 16, kv_heads, head_dim)
    slots = torch.tensor([47, 0, 16, 15], device=device)
    cos_sin = randn(4, head_dim).float() if rotary else None
    norm = HeadNorm(randn(head_dim), randn(head_dim), 1e-2) if normed else None
    exact_cache = cache.float().clone()
    exact = reference.rotate_and_cache(qkv.float().clone(), exact_cache, slots, cos_sin, norm)

    assert_rounded_from(fused.rotate_and_cache(qkv, cache, slots, cos_sin, norm), exact)
    assert_rounded_from(cache, exact_cache)
