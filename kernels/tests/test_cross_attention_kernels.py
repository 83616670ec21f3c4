"""Cross-attention on each paged back end against the equations, with NaN in unwritten slots."""

import numpy as np
import pytest
import torch

from outrider_kernels.attention import AttentionSpec, SequenceBatch, choose_backend
from outrider_kernels.attention.cross import CrossAttentionBackend
from outrider_kernels.cpu import choose_instructions
from outrider_kernels.ops import ops_for

PAGE_TOKENS, ROW_PAGES, HEADS, DIM = 16, 94, 2, 64


@pytest.fixture(params=["reference", "c++", "triton"])
def setting(request, device, fast_paths):
    """The back end, its spec, and the ops that write its cache."""
    choose, forced, paths = choose_backend, "paged", frozenset()
    if request.param == "triton":
        module = pytest.importorskip("outrider_kernels.attention.flashdecoding")
        paths = fast_paths

        def choose(spec, forced, fast_paths):
            return module.FlashDecodingBackend(spec, fast_paths), ""
    elif request.param == "c++":
        best, reason = choose_instructions(set())
        device, paths = torch.device("cpu"), frozenset({best or pytest.skip(reason)})
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    spec = AttentionSpec(HEADS, HEADS, DIM, PAGE_TOKENS, ROW_PAGES, 0.15, dtype, device)
    ops = ops_for(device, paths if request.param == "c++" else frozenset())
    return CrossAttentionBackend(spec, forced, paths, choose), spec, ops


def check(attention, spec, ops, lengths, first=0, padding=0):
    """`lengths` has each sequence's keys and queries. Tokens before `first` are in no sequence."""
    torch.manual_seed(0)
    (key_counts, counts), device = np.array(lengths).T, spec.device
    rows = torch.randperm(len(lengths) + 2)[: len(lengths)]
    table = torch.randperm((len(rows) + 2) * ROW_PAGES).view(-1, ROW_PAGES)
    shape = ops.cache_shape(table.numel(), PAGE_TOKENS, HEADS, DIM)
    cache = torch.full(shape, torch.nan, dtype=spec.dtype, device=device)
    starts = first + torch.tensor([0, *counts.cumsum()])
    queries = torch.randn(starts[-1] + padding, HEADS, DIM).to(spec.dtype)
    last_keys = torch.zeros(len(table), dtype=torch.int64)
    expected = torch.full(queries.shape, torch.nan, dtype=torch.float64)
    for row, key_count, start, end in zip(rows, key_counts, starts, starts[1:], strict=False):
        last_keys[row], at = key_count - 1, torch.arange(key_count)
        kv = torch.randn(key_count, 2 * HEADS, DIM).to(spec.dtype)
        keys, values = kv.double().chunk(2, 1)
        slots = table[row, at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS
        ops.rope_and_cache(kv.to(device), cache, slots.to(device), None, None)
        scores = torch.einsum("qhd,khd->hqk", queries[start:end].double(), keys) * spec.scale
        expected[start:end] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
    tensors = (one.to(device) for one in (table.int(), last_keys, rows, starts))
    attention.plan(SequenceBatch(*tensors, counts, key_counts))
    out = torch.full_like(queries, torch.nan, device=device)
    attention.run(queries.to(device), cache, out)
    tolerance = max(2 * torch.finfo(spec.dtype).eps, 1e-5)
    torch.testing.assert_close(
        out.cpu().double(), expected, rtol=tolerance, atol=tolerance, equal_nan=True
    )


def test_a_prefill_sees_every_key_even_with_more_queries_than_keys(setting):
    backend, *rest = setting
    check(backend.prefill(), *rest, [(1, 1), (3, 70), (33, 4), (17, 1)])


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["triton"], indirect=True)
def test_a_prompt_graph_writes_only_its_chunks_tokens(setting):
    backend, *rest = setting
    attention = backend.prefill(16)
    check(attention, *rest, [(1500, 4), (20, 3), (1, 0)], first=5, padding=4)
    check(attention, *rest, [(7, 15), (1, 0), (1, 0)], first=1)


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [[1500], [1, 16], [1, 17, 300]])
@pytest.mark.parametrize("in_graph", [False, True])
def test_decode(setting, lengths, in_graph):
    backend, *rest = setting
    check(backend.decode(len(lengths) if in_graph else None), *rest, [(n, 1) for n in lengths])
