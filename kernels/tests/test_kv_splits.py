"""Decode with KV splits, shared prefixes and fused RoPE, against `paged`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider_kernels.attention import (
    AttentionSpec,
    FusedRopeAttention,
    SequenceBatch,
    SharedPrefix,
)
from outrider_kernels.attention.paged import PagedBackend
from outrider_kernels.ops import QKNorm, reference

pytest.importorskip("triton")
from outrider_kernels.attention.flashdecoding import (
    decode,
    decode_tilings,
    fused_rope,
)
from outrider_kernels.attention.flashdecoding.planning import OPEN_END, SplitBudget, plan_splits

PAGE_TOKENS = 16
ROW_PAGES = 48
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


class Rows:
    """Scattered pages, with NaN in every slot that is not yet written."""

    def __init__(self, spec, computed, groups=()):
        torch.manual_seed(0)
        self.spec, self.groups = spec, groups
        self.computed = np.array(computed)
        self.rows = torch.randperm(len(computed))
        self.table = torch.randperm(len(computed) * ROW_PAGES).view(-1, ROW_PAGES).int() + 1
        for members, token_count in groups:
            rows, pages = self.rows[members], token_count // PAGE_TOKENS
            self.table[rows, :pages] = self.table[rows[0], :pages].clone()
        shape = (2, self.table.numel() + 1, PAGE_TOKENS, spec.kv_heads, spec.head_dim)
        cache = torch.full(shape, torch.nan)
        for row, count in zip(self.rows, computed, strict=True):
            slots = self.slots(row, torch.arange(count))
            cache.flatten(1, 2)[:, slots] = torch.randn(2, count, *shape[3:])
        for row, count in zip(self.rows, computed, strict=True):  # page 0 is nobody's
            self.table[row, : spec.first_visible(count) // PAGE_TOKENS] = 0
        self.cache = cache.to(spec.device, spec.dtype)

    def slots(self, rows, positions):
        return self.table[rows, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS

    def sequences(self, device):
        computed = torch.tensor(self.computed)[self.rows.argsort()]
        tensors = (self.table, computed, self.rows, torch.arange(len(self.rows) + 1))
        counts = (np.ones_like(self.computed), self.computed + 1)
        return SequenceBatch(*(tensor.to(device) for tensor in tensors), *counts, self.groups)

    def check(self, attention, *, rotary=True, normed=True, gated=False, new_heads=2):
        spec, device = self.spec, self.spec.device
        count, dim = len(self.rows), spec.head_dim
        heads = spec.query_heads + new_heads * spec.kv_heads
        projected = torch.randn(count, spec.query_heads * gated + heads, dim).to(device, spec.dtype)
        gates, qkv = projected[:, :-heads].flatten(1) if gated else None, projected[:, -heads:]
        angles = torch.rand(count, dim // 2, device=device) * 6
        cos_sin = torch.cat([angles.cos(), angles.sin()], 1) if rotary else None
        weights = (torch.randn(2, dim) / 4 + 1).to(qkv)
        norm = QKNorm(*weights, 1e-2, norms_values=new_heads == 1) if normed else None
        slots = self.slots(self.rows, torch.tensor(self.computed)).to(device)
        sinks = 2 + 3 * torch.randn(spec.query_heads) if spec.has_sinks else None
        if new_heads == 0:  # as another layer would have
            self.cache.flatten(1, 2)[:, slots] = torch.randn(2, count, spec.kv_heads, dim).to(qkv)

        cache = self.cache.clone()
        queries = reference.rope_and_cache(
            qkv.clone(), cache, slots, cos_sin, norm, spec.query_heads
        )
        exact = PagedBackend(spec).decode()
        exact.plan(self.sequences("cpu"))
        expected = torch.empty(queries.shape, dtype=torch.float64)
        exact.run(queries.cpu().double(), cache.cpu().double(), expected, sinks)
        if gated:
            expected *= gates.cpu().double().sigmoid().view_as(expected)

        out = queries.new_full(queries.shape, torch.nan)
        sinks = None if sinks is None else sinks.to(device)
        if isinstance(attention, FusedRopeAttention):
            attention.rope_and_run(qkv, cos_sin, norm, self.cache, out, gates, sinks)
        else:
            self.cache.copy_(cache)
            attention.run(queries, self.cache, out, sinks)
        tolerance = max(2 * torch.finfo(spec.dtype).eps, 1e-5)
        close = {"rtol": tolerance, "atol": tolerance}
        torch.testing.assert_close(out.cpu().double(), expected, **close)
        torch.testing.assert_close(self.cache, cache, equal_nan=True, **close)


@pytest.fixture
def planned(fast_paths, monkeypatch):
    monkeypatch.setattr(decode_tilings, "_MIN_SAVED_BYTES", 0)

    def planned(rows, graph_rows=None, kind=decode.Decode):
        attention = kind(rows.spec, fast_paths, graph_rows)
        attention.plan(rows.sequences(rows.spec.device))
        return attention

    return planned


def spec_of(heads, dtype, device):
    return AttentionSpec(*heads, PAGE_TOKENS, ROW_PAGES, scale=0.15, dtype=dtype, device=device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "rotary", "normed"),
    [((8, 2, 128), True, True), ((7, 1, 24), True, False), ((2, 2, 64), False, False)],
)
def test_rope_and_the_cache_write_inside_the_kernel(planned, device, dtype, heads, rotary, normed):
    rows = Rows(spec_of(heads, dtype, device), [0, 15, 16, 64, 701])
    rows.check(planned(rows, 5, fused_rope.FusedRopeDecode), rotary=rotary, normed=normed)


@pytest.mark.parametrize("new_heads", [1, 0], ids=["K is V", "another layer's cache"])
def test_projections_without_values_or_keys(planned, device, new_heads):
    rows = Rows(spec_of((8, 1, 512), torch.float16, device), [0, 70])
    rows.check(planned(rows, 2, fused_rope.FusedRopeDecode), new_heads=new_heads)


@pytest.mark.parametrize(
    ("kind", "graph_rows", "window"),
    [
        (decode.Decode, None, None),  # the last split merges
        (decode.Decode, 3, None),  # a second kernel does
        (fused_rope.FusedRopeDecode, 3, None),
        (fused_rope.FusedRopeDecode, 3, 128),
    ],
)
def test_sinks_count_once(planned, device, kind, graph_rows, window):
    spec = replace(spec_of((3, 1, 64), torch.float16, device), has_sinks=True, window=window)
    group = SharedPrefix(np.array([1, 2]), 256)
    rows = Rows(spec, [0, 256, 400], [group])
    rows.check(planned(rows, graph_rows, kind))


@pytest.mark.parametrize("kind", [decode.Decode, fused_rope.FusedRopeDecode])
def test_a_chunk_starts_anew_under_one_plan(planned, device, kind):
    spec = replace(spec_of((2, 1, 128), torch.float16, device), window=200, chunked=True)
    rows = Rows(spec, [198, 399])
    attention, sequences = planned(rows, 2, kind), rows.sequences(device)
    attention.plan(sequences)
    for _ in range(3):
        rows.check(attention)
        rows.computed += 1
        sequences.computed_tokens.add_(1)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_prefix_is_shared_as_far_as_each_window_reaches(planned, device, chunked):
    """The rows have given up different pages of it, and the last has left it altogether."""
    spec = replace(spec_of((4, 2, 16), torch.float32, device), window=300, chunked=chunked)
    rows = Rows(spec, [590, 370, 352, 500, 700], [SharedPrefix(np.arange(5), 352)])
    attention = planned(rows, 8)
    rows.check(attention)
    # The row in the middle reads the prefix for all.
    sequences = rows.sequences(device)
    wrong_pages = sequences.page_table.clone()
    wrong_pages[rows.rows[[0, 1, 3]], : 352 // PAGE_TOKENS] = 0
    attention.plan(replace(sequences, page_table=wrong_pages))
    rows.check(attention)


@pytest.mark.parametrize("heads", [(16, 2, 256), (6, 2, 24)])
def test_the_output_gate_inside_the_kernel(planned, device, heads):
    rows = Rows(spec_of(heads, torch.float16, device), [3, 301])
    rows.check(planned(rows, 2, fused_rope.FusedRopeDecode), gated=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [1, 17, 200])
def test_a_window_moves_on_under_one_plan(planned, device, dtype, window):
    spec = replace(spec_of((2, 1, 80), dtype, device), window=window, softcap=2.0)
    rows = Rows(spec, [0, 15, 78, 198, 701])
    attention, sequences = planned(rows, 5, fused_rope.FusedRopeDecode), rows.sequences(device)
    attention.plan(sequences)
    for _ in range(3):
        rows.check(attention)
        rows.computed += 1
        sequences.computed_tokens.add_(1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("heads", [(8, 2, 128), (21, 1, 24)])
def test_several_groups_beside_unshared_rows(planned, device, dtype, heads):
    """With 21 heads a KV head, the larger group is more than one program can serve."""
    groups = [
        SharedPrefix(np.array([8, 0, 2, 3, 5, 6, 10]), 592),
        SharedPrefix(np.array([4, 9]), 48),
    ]
    computed = [592, 77, 593, 700, 48, 607, 608, 0, 660, 200, 600]
    rows = Rows(spec_of(heads, dtype, device), computed, groups)
    rows.check(planned(rows, graph_rows=16))


def test_a_shared_prefix_is_read_through_one_member_alone(planned, device):
    group = SharedPrefix(np.arange(3), 64)
    rows = Rows(spec_of((2, 1, 16), torch.float32, device), [70, 80, 90], [group])
    attention = planned(rows)
    sequences = rows.sequences(device)
    wrong_pages = sequences.page_table.clone()
    wrong_pages[rows.rows[1:], :4] = wrong_pages[0, -1].item()  # which holds NaN
    attention.plan(replace(sequences, page_table=wrong_pages))
    rows.check(attention)


def test_a_plan_holds_while_its_rows_grow(planned, device):
    rows = Rows(spec_of((2, 1, 16), torch.float32, device), [126, 14])
    attention, sequences = planned(rows, 2, fused_rope.FusedRopeDecode), rows.sequences(device)
    attention.plan(sequences)
    for _ in range(4):
        rows.check(attention)
        rows.computed += 1
        sequences.computed_tokens.add_(1)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    budget=st.builds(
        SplitBudget,
        *(st.integers(1, limit) for limit in (100, 300, 40, 300, 9)),
        st.integers(0, 5000),
    ),
    prefixes=st.lists(st.integers(1, 500), max_size=4),
    rows=st.lists(st.tuples(st.integers(0, 4), st.integers(1, 9000)), max_size=40),
    window=st.one_of(st.just(10**6), st.integers(1, 5000)),
)
def test_every_key_is_in_one_partial_of_its_sequence_and_the_splits_fit(
    budget, prefixes, rows, window
):
    group_of = np.array([group for group, _ in rows], np.int64)
    groups = [SharedPrefix((group_of == i).nonzero()[0], 16 * n) for i, n in enumerate(prefixes)]
    groups = [group for group in groups if len(group.members)]
    kv_counts = np.array([unique for _, unique in rows], np.int64)
    for members, token_count in groups:
        kv_counts[members] += token_count
    starts = np.maximum(kv_counts - window, 0)
    splits = plan_splits(starts, kv_counts, groups, budget)

    partials = [
        (partial, sequence, first + skipped, min(end + skipped, OPEN_END))
        for sequence, first, end, partial, *_, prefix in splits.unique.tolist()
        for skipped in [max(prefix, int(starts[sequence]))]
    ]
    for at, count, first, end, index, *_ in splits.shared.tolist():
        assert count <= budget.members_per_split
        partials += [
            (start + index, sequence, first, end) for sequence, start in splits.members[at:][:count]
        ]
    partials.sort()
    assert [partial for partial, *_ in partials] == list(range(len(partials)))
    assert set(splits.unique[:, 0]) == set(range(len(rows)))
    for sequence, _, _, _, first_partial, partial_count, unique_count, _ in splits.unique.tolist():
        _, owners, firsts, ends = zip(*partials[first_partial:][:partial_count], strict=True)
        assert set(owners) == {sequence}
        assert 0 <= firsts[0] <= starts[sequence]
        assert ends == (*firsts[1:], OPEN_END)
        assert splits.partials[sequence].tolist() == [first_partial, partial_count]
        assert firsts[-1] < kv_counts[sequence]
        assert unique_count == (splits.unique[:, 0] == sequence).sum()
    assert len(splits.unique) <= budget.max_unique_splits(len(rows))
    assert len(splits.shared) <= budget.max_shared_splits(len(rows))
    assert len(partials) <= budget.max_partials(len(rows))


def test_a_length_that_lags_may_end_within_the_shared_prefix(planned, device):
    groups = [SharedPrefix(np.arange(3), 64)]
    rows = Rows(spec_of((4, 2, 16), torch.float32, device), [64, 66, 70], groups)
    attention, sequences = planned(rows), rows.sequences(device)
    attention.plan(replace(sequences, kv_counts=sequences.kv_counts - 3))
    rows.check(attention)


@pytest.mark.parametrize(("members", "tokens", "shared"), [(64, 8192, True), (3, 256, False)])
def test_a_prefix_is_shared_only_where_that_pays(device, members, tokens, shared):
    budget = decode_tilings.budget_for(spec_of((32, 8, 128), torch.bfloat16, device), members)
    kv_counts, group = np.full(members, tokens + 64), SharedPrefix(np.arange(members), tokens)
    splits = plan_splits(0 * kv_counts, kv_counts, [group], budget)
    assert (len(splits.shared) > 0) == shared
