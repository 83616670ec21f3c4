"""Writing to an FP8 cache and attending to it, against torch's rounding and a plain cache."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from instruction_sets import require
from outrider_kernels.attention import AttentionSpec, SequenceBatch, choose_backend
from outrider_kernels.fast_paths import INSTRUCTION_SETS
from outrider_kernels.ops import ops_for, reference

pytestmark = pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2])

CPU = torch.device("cpu")


def rounded(x, fp8):
    return x.clamp(-torch.finfo(fp8).max, torch.finfo(fp8).max).to(fp8).to(x.dtype)


@pytest.mark.parametrize(
    "kind", [*INSTRUCTION_SETS, "pytorch", pytest.param("triton", marks=pytest.mark.gpu)]
)
def test_every_number_is_rounded_as_torch_does_and_none_overflows(fp8, kind, device):
    """Triton's interpreter rounds in a way of its own."""
    device = device if kind == "triton" else CPU
    ops = ops_for(device, {require(kind)} if kind in INSTRUCTION_SETS else frozenset())
    every = torch.arange(-(2**15), 2**15).short().view(torch.float16).nan_to_num()
    qkv = every.view(-1, 1, 16).repeat(1, 3, 1).to(device)
    caches = []
    for values, dtype in ((qkv, fp8), (rounded(qkv, fp8), qkv.dtype)):
        caches.append(torch.empty(ops.cache_shape(256, 16, 1, 16), dtype=dtype, device=device))
        ops.rope_and_cache(values, caches[-1], torch.arange(4096, device=device), None, None)
    assert caches[0].half().equal(caches[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", [*INSTRUCTION_SETS, "pytorch", "triton"])
def test_attention_reads_it(fp8, kind, dtype, device, fast_paths):
    """With scattered pages, NaN in unwritten slots, and sinks in Triton."""
    torch.manual_seed(0)
    device = device if kind == "triton" else CPU
    spec = AttentionSpec(6, 2, 24, 16, 20, 0.15, dtype, device, window=200, fp8_cache=fp8)
    spec = replace(spec, has_sinks=kind == "triton")
    if kind != "triton":
        paths = frozenset({require(kind)} if kind != "pytorch" else ())
        ops, backend = ops_for(CPU, paths), choose_backend(spec, None, paths)[0]
    elif dtype == torch.bfloat16 and device.type == "cpu":
        pytest.skip("the interpreter has no bfloat16")
    else:
        ops = pytest.importorskip("outrider_kernels.ops.cuda").CudaOps(fast_paths)
        flashdecoding = pytest.importorskip("outrider_kernels.attention.flashdecoding")
        backend = flashdecoding.FlashDecodingBackend(spec, fast_paths)

    length, table = 277, torch.randperm(20).int()[None]
    qkv = rounded(torch.randn(length, 10, 24), fp8)
    qkv[qkv.abs() < 0.02] = 0  # the interpreter gets subnormal numbers wrong
    slots = table[0, torch.arange(length) // 16] * 16 + torch.arange(length) % 16
    plain = torch.full(reference.cache_shape(20, 16, 2, 24), torch.nan)
    cache = torch.full(ops.cache_shape(20, 16, 2, 24), torch.nan).to(device, fp8)
    reference.rope_and_cache(qkv, plain, slots, None, None)
    queries = ops.rope_and_cache(qkv.to(device, dtype), cache, slots.to(device), None, None)

    def attended(attention, count, queries, cache):
        numbers = ([length - count], [0], [0, count])
        on_device = (torch.as_tensor(one).to(cache.device) for one in (table, *numbers))
        attention.plan(SequenceBatch(*on_device, np.array([count]), np.array([length])))
        sinks = torch.arange(6.0, device=cache.device) if spec.has_sinks else None
        attention.run(queries[-count:], cache, out := queries.new_empty(count, 6, 24), sinks)
        return out.cpu().float()

    exact = choose_backend(spec, "paged")[0].prefill()
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)
    for attention, count in ((backend.prefill(), 37), (backend.decode(1), 1)):
        expected = attended(exact, count, qkv[:, :6], plain)
        actual = attended(attention, count, queries, cache)
        assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("kind", [*INSTRUCTION_SETS, "pytorch", "triton"])
@pytest.mark.parametrize("size", [2.0**20, 2.0**-30])
def test_bfloat16_queries_may_lie_outside_float16s_range(fp8, kind, size, device, fast_paths):
    torch.manual_seed(0)
    device = device if kind == "triton" else CPU
    spec = AttentionSpec(4, 2, 32, 16, 2, 0.2 / size, torch.bfloat16, device, fp8_cache=fp8)
    if kind == "triton":
        flashdecoding = pytest.importorskip("outrider_kernels.attention.flashdecoding")
        ops, backend = reference, flashdecoding.FlashDecodingBackend(spec, fast_paths)
    else:
        paths = frozenset({require(kind)} if kind != "pytorch" else ())
        ops, backend = ops_for(CPU, paths), choose_backend(spec, None, paths)[0]
    qkv = rounded(torch.randn(32, 8, 32), fp8)
    qkv[qkv.abs() < 0.02] = 0
    queries, keys, values = qkv.transpose(0, 1).split([4, 2, 2])
    expected = torch.nn.functional.scaled_dot_product_attention(
        queries, keys, values, is_causal=True, scale=0.2, enable_gqa=True
    ).transpose(0, 1)

    queries *= size
    cache = torch.empty(ops.cache_shape(2, 16, 2, 32), dtype=fp8, device=device)
    slots = torch.arange(32, device=device)
    queries = ops.rope_and_cache(qkv.to(device, torch.bfloat16), cache, slots, None, None)
    for attention, count in ((backend.prefill(), 32), (backend.decode(1), 1)):
        numbers = (torch.tensor([[0, 1]]).int(), [32 - count], [0], [0, count])
        on_device = (torch.as_tensor(one).to(device) for one in numbers)
        attention.plan(SequenceBatch(*on_device, np.array([count]), np.array([32])))
        attention.run(queries[-count:], cache, out := queries.new_empty(count, 4, 32))
        tolerance = 2 * torch.finfo(torch.bfloat16).eps
        assert_close(out.cpu().float(), expected[-count:], rtol=tolerance, atol=tolerance)
