"""The ops of encoders, and paged attention with a relative bias, against their equations.

Each runs in PyTorch, in C++ for each instruction set, and in Triton.
"""

from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from instruction_sets import require
from outrider_kernels.attention import AttentionSpec, SequenceBatch, choose_backend
from outrider_kernels.fast_paths import INSTRUCTION_SETS, FastPath
from outrider_kernels.norm_rope.reference import activate
from outrider_kernels.ops import LayerNormWeights, RMSNormWeights, ops_for, reference

CPU = torch.device("cpu")
BUILDS = [path for path in INSTRUCTION_SETS if path != FastPath.AMX]  # these ops use no tiles
IMPLEMENTATIONS = [
    ("torch", torch.float32),
    *((path, torch.float32) for path in BUILDS[:2]),
    *((path, torch.bfloat16) for path in BUILDS[::2]),
    (BUILDS[1], torch.float16),
    ("triton", torch.float16),
    pytest.param(("triton", torch.float32), marks=pytest.mark.slow),
    pytest.param(("triton", torch.bfloat16), marks=pytest.mark.gpu),
]


class Kernels:
    def __init__(self, kind, dtype, device):
        self.kind, self.dtype, self.device = kind, dtype, device if kind == "triton" else CPU
        self.paths = frozenset({require(kind)} if kind in BUILDS else ())
        if kind == "triton":
            self.ops = pytest.importorskip("outrider_kernels.ops.cuda").CudaOps(self.paths)
        else:
            self.ops = ops_for(CPU, self.paths)

    def randn(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def biased_backend(self, spec):
        if self.kind == "triton" and self.device == CPU:
            from outrider_kernels.attention.flashdecoding.biased import BiasedBackend

            return BiasedBackend(spec)
        return choose_backend(spec, None, self.paths)[0]

    def check(self, actual, exact):
        """Results are about 1 in size, and may have been rounded twice."""
        tolerance = max(2 * torch.finfo(self.dtype).eps, 1e-5)
        assert_close(actual.double(), exact.double(), rtol=tolerance, atol=tolerance)


@pytest.fixture(params=IMPLEMENTATIONS, ids=lambda pair: f"{pair[0]}-{pair[1]}")
def kernels(request, device, three_threads):
    torch.manual_seed(0)
    return Kernels(*request.param, device)


def attend(queries, keys, values, scale, visible, bias):
    """One sequence. `visible` is a function of a key's position less its query's."""
    group, at = queries.shape[1] // keys.shape[1], torch.arange(len(keys), device=keys.device)
    keys, values = (x.double().repeat_interleave(group, 1) for x in (keys, values))
    scores, offsets = torch.einsum("qhd,khd->hqk", queries.double(), keys) * scale, at - at[:, None]
    if bias is not None:
        scores += bias[:, (offsets + bias.shape[1] // 2).clamp(0, bias.shape[1] - 1)]
    weights = scores.masked_fill(~visible(offsets), -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, values)


@pytest.mark.parametrize(
    ("heads", "window", "reach", "lengths"),
    [
        ((1, 1, 32), None, None, [1, 0, 128, 17, 201, 0, 0]),
        pytest.param((2, 1, 24), 5, None, [3, 230], marks=pytest.mark.slow),
        pytest.param((6, 2, 128), None, None, [300, 40], marks=pytest.mark.slow),
        ((2, 2, 64), None, 20, [33, 97]),
        ((1, 1, 256), 40, 7, [2, 110]),
        ((1, 1, 6), 0, None, [5, 1]),
    ],
)
def test_encoder_attention(kernels, heads, window, reach, lengths):
    query_heads, kv_heads, dim = heads
    bounds, scale = list(accumulate(lengths, initial=0)), 2 * dim**-0.5
    qkv = kernels.randn(bounds[-1] + 70, query_heads + 2 * kv_heads, dim)
    qkv[bounds[-1] :] = torch.nan
    parts = qkv.split([query_heads, kv_heads, kv_heads], 1)
    bias = reach and 2 * kernels.randn(query_heads, 2 * reach + 1).float()

    def run(parts, starts):
        starts = torch.tensor(starts, device=kernels.device)
        return kernels.ops.encoder_attention(*parts, starts, scale, window, bias)

    def visible(offsets):
        return offsets.abs() <= (len(qkv) if window is None else window)

    actual = run(parts, bounds)
    assert not actual[bounds[-1] :].any()
    for start, end in pairwise(bounds):
        own = [x[start:end] for x in parts]
        kernels.check(actual[start:end], attend(*own, scale, visible, bias).flatten(1))
    start = bounds[-1] - next(filter(None, reversed(lengths)))
    alone = run([x[start : bounds[-1]] for x in parts], [0, bounds[-1] - start])
    assert torch.equal(alone, actual[start : bounds[-1]])


def test_hundreds_of_sequences_stay_apart(kernels):
    """Each token's value is its sequence's number, and so is any mean of those that it sees."""
    lengths = torch.tensor([2, 1, *[0] * 300, 3, 20], device=kernels.device)
    numbers = torch.arange(len(lengths), device=kernels.device).repeat_interleave(lengths) / 256
    values = numbers.to(kernels.dtype)[:, None, None].repeat(1, 1, 16)
    starts = torch.cat([lengths[:1] * 0, lengths.cumsum(0)])
    actual = kernels.ops.encoder_attention(*kernels.randn(2, *values.shape), values, starts, 1.0)
    kernels.check(actual, values[:, 0])


@pytest.mark.parametrize("starts", [[0, 9], [0, 5, 3], [-1, 4]])
def test_cpu_attention_refuses_sequences_outside_its_tokens(instructions, starts):
    ops = ops_for(CPU, frozenset({instructions}))
    with pytest.raises(IndexError, match="outside the tokens"):
        ops.encoder_attention(*torch.randn(3, 8, 1, 16), torch.tensor(starts), 1.0)


@pytest.mark.parametrize("chunks", [[(0, 5), (130, 3)], [(0, 1), (16, 1), (150, 1)]])
def test_paged_attention_with_a_relative_bias(kernels, chunks):
    """`chunks` has each sequence's computed tokens and its queries."""
    ops, device, heads = kernels.ops, kernels.device, [4, 2, 2]
    spec = AttentionSpec(4, 2, 24, 16, 10, 0.3, kernels.dtype, device, has_relative_bias=True)
    table, bias = torch.randperm(40).view(4, 10).int().to(device), 2 * kernels.randn(4, 19).float()
    cache = kernels.randn(*ops.cache_shape(40, 16, 2, 24)).fill_(torch.nan)
    rows, computed = torch.tensor([3, 0, 2], device=device), table.new_zeros(4).long()
    queries, expected = [], []
    for row, (past, count) in zip(rows, chunks, strict=False):
        qkv, at = kernels.randn(past + count, 8, 24), torch.arange(past + count, device=device)
        reference_or_cpp = reference if kernels.kind == "triton" else ops
        reference_or_cpp.rope_and_cache(qkv, cache, table[row, at // 16] * 16 + at % 16, None, None)
        computed[row] = past
        queries.append(qkv[past:])
        expected.append(attend(*qkv.split(heads, 1), 0.3, lambda x: x <= 0, bias)[past:])
    pasts, counts = np.array(chunks).T
    starts = torch.tensor([0, *counts.cumsum()], device=device)
    backend = kernels.biased_backend(spec)
    attention = backend.decode() if counts.max() == 1 else backend.prefill()
    on_device = (computed, rows[: len(chunks)], starts)
    attention.plan(SequenceBatch(table, *on_device, counts, pasts + counts))
    out = kernels.randn(counts.sum(), 4, 24)
    attention.run_biased(torch.cat(queries)[:, :4], cache, out, bias)
    kernels.check(out, torch.cat(expected))


def test_biased_attention_in_a_prefill_graph_writes_only_its_own_tokens(device):
    biased = pytest.importorskip("outrider_kernels.attention.flashdecoding.biased")
    spec = AttentionSpec(1, 1, 16, 16, 1, 1.0, torch.float32, device, has_relative_bias=True)
    attention, zeros = biased.BiasedBackend(spec).prefill(5), torch.zeros(3, device=device).long()
    starts, counts = torch.tensor([1, 3, 3, 5], device=device), np.array([2, 0])
    attention.plan(SequenceBatch(zeros.int()[:, None], zeros, zeros, starts, counts, counts))
    out, cache = torch.zeros(5, 1, 16, device=device), torch.ones(2, 1, 16, 1, 16, device=device)
    attention.run_biased(out.clone(), cache, out, zeros.float()[None])
    assert out[:, 0, 0].tolist() == [0, 1, 1, 0, 0]


@pytest.mark.parametrize(("width", "has_all"), [(384, True), (77, False)])
def test_layer_norm(kernels, width, has_all):
    x, weight = kernels.randn(11, width) + 5, kernels.randn(width)
    residual, bias = (kernels.randn(11, width), kernels.randn(width)) if has_all else (None, None)
    total = x.double() + (residual if has_all else 0)
    exact = (total - total.mean(1, True)) / (total.var(1, False, True) + 0.1).sqrt() * weight
    actual = kernels.ops.layer_norm(x, LayerNormWeights(weight, bias, 0.1), residual)
    kernels.check(actual, exact + (bias if has_all else 0))


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "relu", "silu"])
def test_linear_activated(kernels, activation):
    x, weight, bias = kernels.randn(29, 48), kernels.randn(37, 48) / 7, kernels.randn(37)
    actual = kernels.ops.linear_activated(x, None, kernels.ops.pack(weight), bias, activation)
    exact = x.double() @ weight.double().T + bias
    kernels.check(actual, activate(exact, activation))


def test_an_exact_gelu_gate(kernels):
    gates = torch.linspace(-12, 12, 2000).view(2, -1).to(kernels.device, kernels.dtype)
    values = kernels.randn(2, 1000)
    exact = gates.double() * torch.special.ndtr(gates.double()) * values
    kernels.check(kernels.ops.act_and_mul(gates, values, "gelu"), exact)


@pytest.mark.parametrize("is_normed", [False, True])
def test_rope_without_a_cache(kernels, is_normed):
    qkv, angles = kernels.randn(6, 5, 24), kernels.randn(6, 12).float()
    norm = RMSNormWeights(kernels.randn(24), 0.1) if is_normed else None
    before, exact = qkv.clone(), qkv[:, 1:4].double()
    if norm:
        exact = exact / (exact.square().mean(2, True) + 0.1).sqrt() * norm.weight
    exact = torch.complex(*exact.chunk(2, 2)) * torch.exp(1j * angles.double())[:, None]
    actual = kernels.ops.rope(qkv[:, 1:4], torch.cat([angles.cos(), angles.sin()], 1), norm)
    kernels.check(actual, torch.cat([exact.real, exact.imag], 2))
    assert torch.equal(qkv[:, ::4], before[:, ::4])
