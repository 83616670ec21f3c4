"""Batch-invariant attention: every kernel and every plan gives a query the bits of one prefill."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider_kernels.attention import AttentionSpec, SequenceBatch, SharedPrefix
from outrider_kernels.attention.cross import CrossAttentionBackend
from outrider_kernels.attention.paged import PagedBackend
from outrider_kernels.fast_paths import FastPath

pytest.importorskip("triton")
from triton.runtime import interpreter

from outrider_kernels.attention.flashdecoding import (
    FlashDecodingBackend,
    decode_tilings,
    invariant,
    segments,
    tiles,
)
from outrider_kernels.attention.flashdecoding.invariant.planning import plan_segments
from outrider_kernels.attention.flashdecoding.planning import SplitBudget
from outrider_kernels.attention.flashdecoding.prefill import planning

PAGE_TOKENS = 16
FP8 = torch.float8_e4m3fn


def on_gpu(name, heads, **masking):
    return pytest.param((heads, masking), id=name, marks=pytest.mark.gpu)


CASES = [
    pytest.param(((2, 1, 16), {}), id="small", marks=pytest.mark.slow),
    pytest.param(
        ((3, 1, 24), {"window": 4.5, "has_sinks": True, "softcap": 3.0}),
        id="windowed",
        marks=pytest.mark.slow,
    ),
    on_gpu("llama", (32, 8, 128)),
    on_gpu("sinks", (16, 2, 64), window=4.3, has_sinks=True),
    on_gpu("capped", (14, 2, 128), window=0.25, softcap=5.0),
    on_gpu("wide", (8, 2, 256)),
    on_gpu("huge", (8, 1, 512), window=2.4, chunked=True, has_sinks=True),
    on_gpu("fp8-64", (16, 2, 64), window=4.3, has_sinks=True, fp8_cache=FP8),
    on_gpu("fp8-96", (6, 2, 96), softcap=5.0, fp8_cache=FP8),
    on_gpu("fp8-128", (8, 2, 128), fp8_cache=FP8),
    on_gpu("fp8-256", (8, 2, 256), fp8_cache=FP8),
    on_gpu("fp8-512", (8, 1, 512), fp8_cache=FP8),
]


class Text:
    """One sequence of six segments and a bit, and its attention in one prefill.

    Every row of a later batch holds some of its tokens, in pages of its own with NaN elsewhere.
    """

    def __init__(self, spec, fast_paths):
        torch.manual_seed(0)
        self.spec, self.backend = spec, FlashDecodingBackend(spec, fast_paths)
        self.length, device = spec.max_row_pages * PAGE_TOKENS, spec.device
        self.kv = torch.randn(2, self.length, spec.kv_heads, spec.head_dim).to(device, spec.dtype)
        self.queries = torch.randn(self.length, spec.query_heads, spec.head_dim).to(self.kv)
        self.sinks = 2 + torch.randn(spec.query_heads, device=device) if spec.has_sinks else None
        self.whole = self.attended(self.backend.prefill(), [(0, self.length)])

    def attended(self, attention, chunks, shared=(), lag=0, dtype=None):
        """`chunks` has each sequence's computed tokens and its queries."""
        spec, device = self.spec, self.spec.device
        computed, counts = np.array(chunks).T
        table = torch.randperm(len(chunks) * spec.max_row_pages, device=device)
        table = table.view(len(chunks), -1)
        cache = self.kv.new_empty(2, table.numel(), PAGE_TOKENS, *self.kv.shape[2:])
        for pages, (past, count) in zip(table, chunks, strict=True):
            held = self.kv.clone()
            held[:, past + count :] = held[:, : spec.first_visible(past)] = torch.nan
            cache[:, pages] = held.unflatten(1, (-1, PAGE_TOKENS))
        numbers = (computed, np.arange(len(chunks)), np.array([0, *counts.cumsum()]))
        on_device = (torch.tensor(one, device=device) for one in numbers)
        kv_counts = np.maximum(computed - lag, 0) + counts
        attention.plan(SequenceBatch(table.int(), *on_device, counts, kv_counts, shared))
        queries = torch.cat([self.queries[past:][:count] for past, count in chunks])
        queries, cache = queries.to(dtype or spec.dtype), cache.to(spec.fp8_cache or spec.dtype)
        # Float32 shows a change in the order of sums, which 16 bits mostly hide.
        out = torch.full_like(queries, torch.nan, dtype=torch.float32)
        attention.run(queries, cache.to(dtype or cache.dtype), out, self.sinks)
        return out

    def check(self, attention, chunks, **more):
        expected = torch.cat([self.whole[past:][:count] for past, count in chunks])
        actual = self.attended(attention, chunks, **more)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture(scope="module", params=CASES)
def text(request, device, fast_paths):
    (heads, masking), has_gpu = request.param, device.type == "cuda"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decode_tilings, "_MIN_SAVED_BYTES", 0)
        if not has_gpu:
            patch.setattr(interpreter.InterpreterBuilder, "create_dot", dot_in_float64)
            patch.setattr(segments, "SEGMENT_KEYS", 128)
            patch.setattr(planning, "_MIN_SPLIT_KEYS", 128)
            patch.setattr(planning, "_MERGE_COST", 0)
        size = segments.SEGMENT_KEYS
        dtype = torch.bfloat16 if has_gpu else torch.float32
        pages = 6 * size // PAGE_TOKENS + 3
        spec = AttentionSpec(*heads, PAGE_TOKENS, pages, 0.15, dtype, device, True, **masking)
        yield Text(replace(spec, window=spec.window and int(spec.window * size)), fast_paths)


def dot_in_float64(_builder, a, b, acc, *_):
    """BLAS sums in an order that depends on the shapes, and the tensor cores do not."""
    product = a.data.astype(np.float64) @ b.data.astype(np.float64) + acc.data
    return interpreter.TensorHandle(product.astype(acc.data.dtype), acc.dtype.scalar)


def test_the_prefill_is_right(text):
    exact = PagedBackend(replace(text.spec, fp8_cache=None)).prefill()
    expected = text.attended(exact, [(0, 70), (text.length - 200, 200)], dtype=torch.float32)
    actual = torch.cat([text.whole[:70], text.whole[-200:]])
    tolerance = max(2 * torch.finfo(text.spec.dtype).eps, 1e-5)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("graph_tokens", [None, 256])
def test_chunks(text, graph_tokens):
    size, prefill = segments.SEGMENT_KEYS, text.backend.prefill(graph_tokens)
    text.check(prefill, [(0, 3), (size - 9, 70), (2 * size, 1), (5 * size - 1, 40)])


def test_a_chunk_whose_keys_are_split(text, fast_paths, monkeypatch):
    """On Hopper also by the plain kernel, which serves images."""
    size = segments.SEGMENT_KEYS
    monkeypatch.setattr(tiles, "multiprocessors", lambda _: 132)
    monkeypatch.setattr(planning, "_MAX_UNSPLIT_WINDOW", 0)
    for paths in {fast_paths, fast_paths - {FastPath.FA3}}:
        prefill = FlashDecodingBackend(text.spec, paths).prefill(32)
        text.check(prefill, [(6 * size - 11, 20)])
        assert prefill._table[1] > 0 or text.spec.chunked or text.spec.window < size


@pytest.mark.parametrize("splits", [0, 4, 30])
@pytest.mark.parametrize(("graph_rows", "queries"), [(None, 1), (8, 1), (8, 3)])
def test_decode_however_it_is_split(text, monkeypatch, splits, graph_rows, queries):
    def budget_for(*arguments):
        return replace(decode_tilings.budget_for(*arguments), unique_splits=splits)

    monkeypatch.setattr(invariant, "budget_for", budget_for)
    size, decode = segments.SEGMENT_KEYS, text.backend.decode(graph_rows, queries)
    text.check(decode, [(past, queries) for past in (6 * size + 20, 2 * size - 1, 0)])


def test_decode_with_lengths_that_lag(text):
    size = segments.SEGMENT_KEYS
    text.check(text.backend.decode(), [(5 * size + 3, 1), (size, 1)], lag=15)


@pytest.mark.parametrize("spare_partials", [100, 7])
def test_a_shared_prefix(text, spare_partials):
    size, decode = segments.SEGMENT_KEYS, text.backend.decode(8)
    decode._spare_partials = min(spare_partials, decode._spare_partials)
    group = SharedPrefix(np.array([3, 0, 2]), 3 * size + PAGE_TOKENS)
    chunks = [(past, 1) for past in (6 * size, 70, 3 * size + 16, 4 * size - 1)]
    text.check(decode, chunks, shared=[group])
    assert decode._table.tensor[0] > 0 or text.spec.window < 3 * size


def test_cross_attention(text, fast_paths):
    if (spec := text.spec).window:
        pytest.skip("cross-attention has no window")
    backend = CrossAttentionBackend(
        spec, None, fast_paths, lambda spec, _, paths: (FlashDecodingBackend(spec, paths), "")
    )
    cache = text.kv.unflatten(1, (-1, PAGE_TOKENS)).to(spec.fp8_cache or spec.dtype)
    table = torch.arange(spec.max_row_pages, dtype=torch.int32, device=spec.device)[None]
    keys = 3 * segments.SEGMENT_KEYS - 36

    def attended(attention, count):
        numbers = (torch.tensor(one, device=spec.device) for one in ([keys - 1], [0], [0, count]))
        attention.plan(SequenceBatch(table, *numbers, *np.array([[count], [keys]])))
        out = torch.empty_like(queries := text.queries[:count], dtype=torch.float32)
        attention.run(queries, cache, out, text.sinks)
        return out[0]

    assert attended(backend.decode(8), 1).equal(attended(backend.prefill(), 5))


@pytest.mark.gpu
def test_a_large_batch_with_two_prefixes(text):
    size = segments.SEGMENT_KEYS
    pasts = np.random.default_rng(0).integers(2 * size, text.length, 48).tolist()
    groups = [SharedPrefix(np.arange(40), 2 * size), SharedPrefix(np.arange(40, 45), size + 48)]
    text.check(text.backend.decode(64), [(past, 1) for past in pasts], shared=groups)


def test_one_long_row_fills_the_device(monkeypatch):
    monkeypatch.setattr(decode_tilings, "multiprocessors", lambda _: 132)
    spec = AttentionSpec(32, 8, 128, 16, 2048, 0.1, torch.bfloat16, torch.device("cpu"), True)
    decode, one = invariant.InvariantDecode(spec, frozenset(), None), np.ones(1, np.int64)
    decode.plan(SequenceBatch(*[None] * 4, one, 30_000 * one))
    assert decode._task_count * spec.kv_heads > 2 * 132


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    splits=st.integers(0, 100),
    members_per_split=st.integers(1, 9),
    spare=st.integers(0, 400),
    prefixes=st.lists(st.integers(1, 500), max_size=4),
    rows=st.lists(st.tuples(st.integers(0, 4), st.integers(1, 9000)), max_size=40),
    window=st.one_of(st.just(10**6), st.integers(1, 5000)),
)
def test_every_partial_has_one_writer_and_the_plan_fits(
    splits, members_per_split, spare, prefixes, rows, window
):
    budget = SplitBudget(splits, 64, 16, 256, members_per_split, 0)
    group_of = np.array([group for group, _ in rows], np.int64)
    groups = [SharedPrefix((group_of == i).nonzero()[0], 16 * n) for i, n in enumerate(prefixes)]
    kv_counts = np.array([unique for _, unique in rows], np.int64)
    for members, token_count in groups:
        kv_counts[members] += token_count
    starts = np.maximum(kv_counts - window, 0)
    unique, members, shared = plan_segments(starts, kv_counts, groups, budget, 512, spare)

    written, shared_keys = [], {sequence: [] for sequence in range(len(rows))}
    for at, count, first, end, index, *_ in shared.tolist():
        assert count <= members_per_split
        for sequence, first_partial in members[at:][:count]:
            written.append(first_partial + index)
            shared_keys[sequence].append((first, end))
    for sequence, begin, stop, trailing, tasks, first_partial, count, end in unique.tolist():
        assert stop <= trailing
        assert tasks == (unique[:, 0] == sequence).sum()
        assert end - 512 * count <= starts[sequence]
        assert shared_keys[sequence] == [(k, k + 512) for k in range(end - 512 * count, end, 512)]
        written += [first_partial + count + 1 + index for index in range(begin, stop)]
    assert sorted(written) == list(range(len(written)))
    assert sorted(unique[unique[:, 1] < 0, 0]) == list(range(len(rows)))
    assert len(written) <= len(rows) + spare
    assert len(unique) <= budget.max_unique_splits(len(rows))
    assert len(shared) <= spare
