"""The CPU's attention against the equations, with scattered pages and NaN in unwritten slots."""

import numpy as np
import pytest
import torch

from outrider_kernels.attention import AttentionSpec, SequenceBatch, choose_backend, cpu
from outrider_kernels.ops import ops_for
from pictures import last_seen

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])

CPU = torch.device("cpu")
ROW_PAGES = 80
HEADS = [(8, 2, 128), (7, 1, 64), (2, 2, 24), (9, 3, 80), (50, 1, 6)]


class Case:
    """Sequences of these lengths, whose keys and values are all in the cache."""

    def __init__(self, instructions, heads, dtype, lengths, **settings):
        torch.manual_seed(0)
        query_heads, kv_heads, dim = heads
        fast_paths = frozenset({instructions})
        ops = ops_for(CPU, fast_paths)
        self.spec = AttentionSpec(*heads, 16, ROW_PAGES, 0.15, dtype, CPU, **settings)
        self.backend, _ = choose_backend(self.spec, None, fast_paths)
        assert isinstance(self.backend, cpu.CpuBackend)
        self.rows = torch.randperm(len(lengths) + 2)[: len(lengths)]
        self.table = torch.randperm((len(lengths) + 2) * ROW_PAGES).view(-1, ROW_PAGES).int()
        shape = ops.cache_shape(self.table.numel(), 16, kv_heads, dim)
        self.cache = torch.full(shape, torch.nan, dtype=dtype)
        self.sinks = 2 + 3 * torch.randn(query_heads) if self.spec.has_sinks else None
        self.parts = []
        for row, length in zip(self.rows, lengths, strict=True):
            qkv = torch.randn(length, query_heads + 2 * kv_heads, dim).to(dtype)
            positions = torch.arange(length)
            slots = self.table[row, positions // 16] * 16 + positions % 16
            ops.rope_and_cache(qkv, self.cache, slots, None, None)
            self.parts.append(qkv.split([query_heads, kv_heads, kv_heads], dim=1))

    def run(self, attention, chunks, images=()):
        """`chunks` has each sequence's computed tokens and its queries."""
        pasts, counts = np.array(chunks).T
        computed = torch.zeros(len(self.table), dtype=torch.int64)
        computed[self.rows] = torch.from_numpy(pasts)
        starts = torch.tensor([0, *counts.cumsum()])
        seen = torch.cat([last_seen(*chunk, images) for chunk in chunks]) if images else None
        on_host = (counts, pasts + counts)
        attention.plan(
            SequenceBatch(self.table, computed, self.rows, starts, *on_host, last_seen=seen)
        )
        query_chunks = [
            q[at : at + n] for (q, _, _), (at, n) in zip(self.parts, chunks, strict=True)
        ]
        queries = torch.cat(query_chunks).repeat(1, 2, 1).chunk(2, 1)[0]  # strided, as in the model
        out = queries.new_full(queries.shape, torch.nan)
        cache = self.cache.clone()
        for row, past in zip(self.rows, pasts, strict=True):
            left = self.spec.first_visible(past)
            cache[:, self.table[row, : left // 16]] = torch.nan
        attention.run(queries, cache, out, self.sinks)
        return out

    def check(self, attention, chunks, images=()):
        expected = []
        for (queries, *kv), (past, count) in zip(self.parts, chunks, strict=True):
            keys, values = (
                t.double().repeat_interleave(queries.shape[1] // t.shape[1], 1) for t in kv
            )
            scores = torch.einsum("qhd,khd->hqk", queries[past:].double(), keys) * 0.15
            if cap := self.spec.softcap:
                scores = cap * torch.tanh(scores / cap)
            ages = torch.arange(past, len(keys))[:, None] - torch.arange(len(keys))
            window = self.spec.window or len(keys)
            unseen = torch.arange(len(keys)) > last_seen(past, count, images)[:, None]
            scores.masked_fill_(unseen | (ages >= window), -torch.inf)
            if self.spec.chunked:
                starts = torch.arange(past, len(keys))[:, None] // window * window
                scores.masked_fill_(torch.arange(len(keys)) < starts, -torch.inf)
            weights = scores.softmax(-1)
            if self.sinks is not None:
                weights *= torch.sigmoid(scores.logsumexp(-1) - self.sinks[:, None])[..., None]
            expected.append(torch.einsum("hqk,khd->qhd", weights, values))
        # Values are about 1, and both the softmax weights and the result are rounded.
        tolerance = max(2 * torch.finfo(self.cache.dtype).eps, 1e-5)
        actual = self.run(attention, chunks, images).double()
        torch.testing.assert_close(actual, torch.cat(expected), rtol=tolerance, atol=tolerance)


@pytest.fixture(params=["whole rows", "shared keys"])
def split(request, monkeypatch, three_threads):
    monkeypatch.setattr(cpu, "_TASKS_PER_THREAD", 0 if request.param == "whole rows" else 10**6)


@pytest.mark.parametrize("heads", HEADS)
def test_prefill(instructions, dtype, heads, split):
    chunks = [(0, 1), (0, 70), (16, 1), (113, 37), (1015, 20)]
    case = Case(instructions, heads, dtype, [sum(chunk) for chunk in chunks])
    case.check(case.backend.prefill(), chunks)


@pytest.mark.parametrize("heads", HEADS)
def test_decode(instructions, dtype, heads, split):
    lengths = [1, 2, 16, 17, 128, 129, 301, 1025, 16 * ROW_PAGES]
    case = Case(instructions, heads, dtype, lengths)
    case.check(case.backend.decode(), [(length - 1, 1) for length in lengths])


@pytest.mark.parametrize(
    ("heads", "settings"),
    [
        ((6, 2, 24), {"has_sinks": True}),
        ((6, 2, 24), {"has_sinks": True, "window": 9}),
        ((6, 2, 24), {"window": 100, "chunked": True}),
        ((2, 1, 512), {"window": 128, "chunked": True}),
    ],
)
def test_sinks_and_chunks(instructions, dtype, heads, settings, split):
    case = Case(instructions, heads, dtype, [20, 201, 520], **settings)
    case.check(case.backend.prefill(), [(0, 20), (200, 1), (483, 37)])
    case.check(case.backend.decode(), [(19, 1), (200, 1), (519, 1)])


def test_decode_with_drafts(instructions, dtype, split):
    lengths = [5, 18, 130, 1026]
    case = Case(instructions, (9, 3, 64), dtype, lengths)
    case.check(case.backend.decode(queries=5), [(length - 5, 5) for length in lengths])


@pytest.mark.parametrize(
    ("heads", "window", "softcap"),
    [((4, 2, 80), 1, None), ((2, 2, 96), 45, 2.0), ((2, 1, 256), 530, None), ((2, 1, 8), None, 2)],
)
def test_windows_and_soft_caps(instructions, dtype, heads, window, softcap, split):
    """Pages that have left the window hold NaN too."""
    lengths = [45, 46, 61, 301, 1100]
    case = Case(instructions, heads, dtype, lengths, window=window, softcap=softcap)
    case.check(case.backend.prefill(), [(0, 45), (16, 30), (60, 1), (100, 201), (1063, 37)])
    case.check(case.backend.decode(), [(length - 1, 1) for length in lengths])


@pytest.mark.parametrize("window", [None, 20])
def test_an_images_tokens_see_each_other(instructions, dtype, window, split):
    case = Case(instructions, (9, 3, 64), dtype, [320, 5, 300], window=window)
    case.check(case.backend.prefill(), [(0, 320), (3, 2), (9, 291)], [(9, 12), (12, 300)])


@pytest.mark.parametrize(
    "settings", [{}, {"window": 77}, {"window": 128, "chunked": True, "has_sinks": True}]
)
def test_a_token_is_the_same_to_the_bit_however_the_work_is_cut(
    instructions, dtype, settings, monkeypatch
):
    case = Case(instructions, (9, 3, 64), dtype, [1200], **settings)
    whole = case.run(case.backend.prefill(), [(0, 1200)])
    for tasks in (0, 10**6):
        monkeypatch.setattr(cpu, "_TASKS_PER_THREAD", tasks)
        for past, count in [(0, 5), (120, 31), (1019, 18)]:
            chunk = case.run(case.backend.prefill(), [(past, count)])
            assert torch.equal(chunk, whole[past : past + count])
            assert torch.equal(case.run(case.backend.decode(), [(past, 1)])[0], whole[past])


def test_a_page_outside_the_cache_or_the_table_is_refused(instructions, dtype):
    case = Case(instructions, (2, 1, 16), dtype, [40])
    case.table[case.rows[0], 1] = case.table.numel()
    with pytest.raises(IndexError, match="page is outside the cache"):
        case.run(case.backend.decode(), [(39, 1)])
    case.table = case.table[:, :2].contiguous()
    with pytest.raises(IndexError, match="longer than its page table"):
        case.run(case.backend.decode(), [(39, 1)])
