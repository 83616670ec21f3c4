"""Each back end against the equations, with scattered pages and NaN in every unwritten slot."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from outrider_kernels.attention import (
    AttentionSpec,
    BackendUnavailableError,
    SequenceBatch,
    choose_backend,
)
from outrider_kernels.fast_paths import choose_fast_paths
from pictures import last_seen

PAGE_TOKENS = 16
BACKENDS = [
    ("paged", torch.float32),
    ("flashdecoding", torch.float32),
    ("flashdecoding", torch.float16),
    pytest.param("flashdecoding", torch.bfloat16, marks=pytest.mark.gpu),
    pytest.param("flashinfer", torch.bfloat16, marks=pytest.mark.gpu),
]
HEADS = [(8, 2, 128), (7, 1, 64), (2, 2, 24)]


def create(name, spec, fast_paths):
    if name == "flashdecoding":  # also without a GPU, under the interpreter
        module = pytest.importorskip("outrider_kernels.attention.flashdecoding")
        return module.FlashDecodingBackend(spec, fast_paths)
    if name == "flashinfer" and spec.head_dim == 24:
        pytest.skip("flashinfer lacks this head size")
    return choose_backend(spec, name)[0]  # with no fast path, all its kernels are its own


def spec_of(heads, dtype, device):
    return AttentionSpec(
        *heads, PAGE_TOKENS, max_row_pages=64, scale=0.15, dtype=dtype, device=device
    )


def check(attention, spec, lengths, images=()):
    """`lengths` has each sequence's computed tokens and its queries. `images` are as for
    `last_seen`, and the same in every sequence.
    """
    torch.manual_seed(0)
    heads, kv_heads, dim = (spec.query_heads, spec.kv_heads, spec.head_dim)
    rows = torch.randperm(len(lengths) + 2)[: len(lengths)]
    page_table = torch.randperm((len(rows) + 2) * spec.max_row_pages).view(len(rows) + 2, -1)
    cache = torch.full((2, page_table.numel(), PAGE_TOKENS, kv_heads, dim), torch.nan)
    computed = torch.zeros(len(page_table), dtype=torch.int64)
    counts = np.array([count for _, count in lengths])
    qkv = torch.randn(counts.sum(), heads + 2, dim).to(spec.dtype)

    sinks = 2 + 3 * torch.randn(heads)

    expected, seen = [], []
    for row, (past, count), queries in zip(rows, lengths, qkv.split(counts.tolist()), strict=True):
        computed[row] = past
        positions = torch.arange(past + count)
        kv = torch.randn(2, len(positions), kv_heads, dim).to(spec.dtype).float()
        cache[:, page_table[row, positions // PAGE_TOKENS], positions % PAGE_TOKENS] = kv
        window = spec.window or len(positions)
        cache[:, page_table[row, : max(past - window + 1, 0) // PAGE_TOKENS]] = torch.nan
        keys, values = kv.double().repeat_interleave(heads // kv_heads, dim=2)
        scores = torch.einsum("qhd,khd->hqk", queries[:, :heads].double(), keys) * spec.scale
        if spec.softcap:
            scores = spec.softcap * torch.tanh(scores / spec.softcap)
        ages = positions[past:, None] - positions
        seen.append(last_seen(past, count, images))
        scores.masked_fill_((positions > seen[-1][:, None]) | (ages >= window), -torch.inf)
        if spec.chunked:
            other_chunk = positions[past:, None] // window != positions // window
            scores.masked_fill_(other_chunk, -torch.inf)
            cache[:, page_table[row, : past // window * window // PAGE_TOKENS]] = torch.nan
        weights = scores.softmax(-1)
        if spec.has_sinks:
            weights *= torch.sigmoid(scores.logsumexp(-1) - sinks[:, None])[..., None]
        expected.append(torch.einsum("hqk,khd->qhd", weights, values))

    starts = torch.tensor([0, *counts.cumsum()])
    tensors = (t.to(spec.device) for t in (page_table.int(), computed, rows, starts))
    ahead = torch.cat(seen).to(spec.device) if images else None
    attention.plan(SequenceBatch(*tensors, counts, np.sum(lengths, 1), last_seen=ahead))
    queries = qkv.to(spec.device)[:, :heads]  # not contiguous, as in the model
    out = queries.new_full(queries.shape, torch.nan)
    given_sinks = sinks.to(spec.device) if spec.has_sinks else None
    attention.run(queries, cache.to(spec.device, spec.dtype), out, given_sinks)
    # Values are about 1, and both the softmax weights and the result are rounded.
    tolerance = max(2 * torch.finfo(spec.dtype).eps, 1e-5)
    torch.testing.assert_close(
        out.cpu().double(), torch.cat(expected), rtol=tolerance, atol=tolerance
    )


@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize(("name", "dtype"), BACKENDS)
def test_prefill(name, dtype, heads, device, fast_paths):
    spec = spec_of(heads, dtype, device)
    check(create(name, spec, fast_paths).prefill(), spec, [(0, 1), (0, 70), (16, 1), (133, 37)])


@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize(("name", "dtype"), BACKENDS)
def test_decode(name, dtype, heads, device, fast_paths):
    spec = spec_of(heads, dtype, device)
    check(create(name, spec, fast_paths).decode(), spec, [(0, 1), (16, 1), (300, 1)])


@pytest.mark.parametrize(("heads", "queries"), list(zip(HEADS, (5, 16, 2), strict=True)))
@pytest.mark.parametrize(("name", "dtype"), BACKENDS)
def test_decode_with_drafts(name, dtype, heads, queries, device, fast_paths):
    spec = spec_of(heads, dtype, device)
    attention = create(name, spec, fast_paths).decode(queries=queries)
    check(attention, spec, [(past, queries) for past in (0, 14, 62, 255)])


@pytest.mark.parametrize(
    ("heads", "window", "softcap"),
    [((4, 2, 80), 1, None), ((2, 2, 96), 45, 2.0), ((2, 1, 256), 130, None), ((2, 1, 64), None, 2)],
)
@pytest.mark.parametrize(("name", "dtype"), BACKENDS)
def test_windows_and_soft_caps(name, dtype, heads, window, softcap, device, fast_paths):
    """Pages that have left the window hold NaN too."""
    spec = replace(spec_of(heads, dtype, device), window=window, softcap=softcap)
    backend = create(name, spec, fast_paths)
    check(backend.prefill(), spec, [(0, 70), (16, 1), (233, 37)])
    check(backend.decode(), spec, [(0, 1), (45, 1), (60, 1), (300, 1)])
    check(backend.decode(queries=5), spec, [(0, 5), (42, 5), (254, 5)])


@pytest.mark.parametrize(
    "settings",
    [
        {"has_sinks": True},
        {"has_sinks": True, "window": 45, "invariant": True},
        {"window": 100, "chunked": True},
    ],
    ids=["sinks", "sinks in a window", "chunks"],
)
@pytest.mark.parametrize(("name", "dtype"), [BACKENDS[0], *BACKENDS[2:]])
def test_sinks_and_chunks(name, dtype, settings, device, fast_paths):
    spec = replace(spec_of((6, 2, 128), dtype, device), **settings)
    spec = replace(spec, invariant=spec.invariant and name == "flashdecoding")
    backend = create(name, spec, fast_paths)
    check(backend.prefill(), spec, [(0, 20), (16, 1), (183, 37)])
    check(backend.decode(), spec, [(0, 1), (99, 1), (200, 1)])
    check(backend.decode(queries=5), spec, [(0, 5), (197, 5)])


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize(("name", "dtype"), BACKENDS)
def test_an_images_tokens_see_each_other(name, dtype, window, device, fast_paths):
    spec = replace(spec_of(HEADS[0], dtype, device), window=window)
    prefill = create(name, spec, fast_paths).prefill()
    check(prefill, spec, [(0, 170), (3, 2), (9, 141)], images=[(9, 12), (12, 150)])


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize("window", [None, 66])
def test_triton_decode_does_with_lengths_that_lag(queries, window, device, fast_paths):
    spec = replace(spec_of(HEADS[0], torch.float16, device), window=window)
    attention = create("flashdecoding", spec, fast_paths).decode(queries=queries)
    plan = attention.plan
    attention.plan = lambda given: plan(replace(given, kv_counts=given.kv_counts - 15))
    check(attention, spec, [(past, queries) for past in (15, 70, 200)])


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
)
def test_the_invariant_kernels(dtype, device, fast_paths):
    spec = replace(spec_of(HEADS[1], dtype, device), invariant=True)
    backend = create("flashdecoding", spec, fast_paths)
    check(backend.prefill(), spec, [(0, 20), (133, 7)])
    check(backend.decode(), spec, [(0, 1), (300, 1)])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["flashdecoding", "flashinfer"])
@pytest.mark.parametrize("rows", [1, 40, 300])
def test_decode_at_every_degree_of_splitting(name, rows, device, fast_paths):
    spec = spec_of(HEADS[0], torch.bfloat16, device)
    check(create(name, spec, fast_paths).decode(), spec, [(1000 - 3 * i, 1) for i in range(rows)])


@pytest.mark.gpu
@pytest.mark.parametrize("heads", HEADS[:2])
def test_long_chunks_on_the_fast_paths(heads, device, fast_paths):
    """On Hopper these go to fa3."""
    spec = spec_of(heads, torch.bfloat16, device)
    prefill = choose_backend(spec, "flashinfer", fast_paths)[0].prefill()
    check(prefill, spec, [(0, 901), (37, 1), (133, 517), (640, 131)])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "settings"),
    [
        ((16, 2, 64), {"has_sinks": True}),
        ((16, 2, 64), {"has_sinks": True, "window": 128}),
        ((4, 2, 256), {"window": 1024, "softcap": 5.0}),
        ((8, 1, 512), {}),
        ((10, 2, 128), {"window": 2560, "chunked": True}),
    ],
)
def test_long_prefills_of_each_geometry(heads, settings, device, fast_paths):
    """On Hopper these go to its own kernel, which the interpreter cannot run."""
    spec = replace(spec_of(heads, torch.bfloat16, device), max_row_pages=320, **settings)
    backend = create("flashdecoding", spec, fast_paths)
    check(backend.prefill(), spec, [(0, 1100), (37, 1), (2433, 237)])
    check(backend.prefill(64), spec, [(5003, 37), (0, 0), (0, 5)])


def test_a_cpu_gets_paged_and_cannot_be_forced_to_a_gpu_back_end():
    spec = spec_of(HEADS[0], torch.float32, torch.device("cpu"))
    assert choose_backend(spec)[0].name == "paged"
    with pytest.raises(BackendUnavailableError, match="needs a CUDA device"):
        choose_backend(spec, "flashinfer")


@pytest.mark.gpu
def test_a_gpu_gets_flashinfer_unless_it_is_hopper_or_cannot_serve(device):
    spec = spec_of(HEADS[0], torch.bfloat16, device)
    assert choose_backend(spec, None, choose_fast_paths((9, 0), 1))[0].name == "flashdecoding"
    assert choose_backend(spec)[0].name == "flashinfer"
    backend, reason = choose_backend(replace(spec, head_dim=80))
    assert (backend.name, reason) == ("flashdecoding", "flashinfer has no head size 80")


def test_pages_are_packed_end_to_end(device):
    page_lists = pytest.importorskip("outrider_kernels.attention.page_lists")
    table = torch.arange(3 * 400, dtype=torch.int32, device=device).view(3, 400)
    out = torch.full((302,), -1, dtype=torch.int32, device=device)
    rows, starts = torch.tensor([2, 0], device=device), out.new_tensor([0, 300, 301])
    page_lists.pack_pages(table, rows, starts, out)
    assert out.tolist() == [*range(800, 1100), 0, -1]
