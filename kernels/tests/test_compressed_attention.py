"""The Triton kernels of compressed attention and constrained hyper-connections, against PyTorch."""

import pytest
import torch

from outrider_kernels.hyper_connections.constrained import (
    ConstrainedWeights,
    TorchConstrainedConnections,
)
from outrider_kernels.paged_tokens import PagedTokens
from outrider_kernels.sparse_attention import IndexerSpec
from outrider_kernels.sparse_attention.compressed import (
    CompressedAttentionSpec,
    CompressorWeights,
    PagedCache,
    TorchCompressedAttention,
)

pytest.importorskip("triton")
from outrider_kernels.hyper_connections.constrained.fused import FusedConstrainedConnections
from outrider_kernels.sparse_attention.compressed import fused

PAGES, DIM, WINDOW = 60, 40, 21


@pytest.fixture(autouse=True)
def on_the_device(device):
    torch.manual_seed(0)
    with device:
        yield


@pytest.fixture
def make(device, fast_paths):
    """The reference and the kernels."""

    def both(group=0, top=0, heads=3):
        indexer = IndexerSpec(5, DIM, 8, group, top) if top else None
        sizes = heads, DIM, 8, WINDOW, group, indexer, 1e-2, 16
        spec = CompressedAttentionSpec(*sizes, torch.float32, device)
        return TorchCompressedAttention(spec), fused.FusedCompressedAttention(spec, fast_paths)

    return both


def tokens_at(*spans):
    """On shuffled pages."""
    rows = torch.tensor([row for row, span in enumerate(spans) for _ in span])
    positions = torch.tensor([at for span in spans for at in span])
    return PagedTokens(torch.randperm(PAGES).int().view(2, -1), rows, positions, 16)


def filled(spans, width, *, lookback=10**6, group=1):
    """Random where a token or an entry within `lookback` of the spans lies, and NaN elsewhere."""
    tokens, cache = tokens_at(*spans), torch.full((PAGES, max(16 // group, 1), width), torch.nan)
    for row, span in enumerate(spans):
        at = torch.arange(max(span.start - lookback + 1, 0), span.stop)
        at = at[at % group == group - 1]
        cache[tokens.page_table[row, at // 16], at % 16 // group] = torch.randn(len(at), width)
    return PagedCache(cache, tokens)


@pytest.mark.parametrize(("has_norm", "inverse"), [(True, False), (False, True)])
def test_heads_are_normed_and_rotated_in_place(make, monkeypatch, has_norm, inverse):
    monkeypatch.setattr(fused, "_TILE_VALUES", 128)
    found = torch.randn(2, 4, DIM).repeat(2, 1, 1, 1)
    cos_sin, norm = torch.randn(2, DIM), torch.randn(DIM) if has_norm else None
    for one, x in zip(make(), found, strict=True):
        one.rotate(x[:, 1:], cos_sin, norm, inverse=inverse)
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(("group", "halves"), [(4, 2), (32, 1)])
def test_a_groups_last_token_caches_its_entry(make, monkeypatch, group, halves):
    monkeypatch.setattr(fused, "_TILE_VALUES", 256)
    spans, width = (range(group - 2, group + 1), range(63, 69)), halves * DIM
    pending = filled(spans, 2 * width, lookback=halves * group)
    weights = CompressorWeights(torch.randn(group, width), torch.randn(DIM))
    found, tokens = torch.zeros(2, PAGES, max(16 // group, 1), DIM), tokens_at(*spans)
    cos_sin = torch.randn(9, DIM)
    for one, cache in zip(make(group), found, strict=True):
        one.compress(pending, weights, cos_sin, PagedCache(cache, tokens))
    assert found[0].any(2).sum() == (3 if group == 4 else 2)
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("group", "top", "spans"),
    [
        (4, 70, (range(2, 3), range(401, 402))),  # so few tokens are split
        (32, 0, (range(30, 32), range(200, 201))),
        pytest.param(0, 0, (range(2), range(40, 42)), marks=pytest.mark.slow),
        pytest.param(4, 5, (range(18, 29), range(150, 154)), marks=pytest.mark.slow),
        pytest.param(2, 0, (range(300, 301),), marks=pytest.mark.slow),
    ],
)
def test_only_the_window_and_the_best_complete_entries_are_read(make, group, top, spans):
    window, found = filled(spans, DIM, lookback=WINDOW), []
    entries, count = filled(spans, DIM, group=group) if group else None, len(window.tokens.rows)
    queries, sinks = torch.randn(count, 3, DIM), torch.randn(3) + 3
    # Of one sign for a token, so that few scores are equal.
    indexed = torch.randn(count, 5, DIM), torch.rand(count, 5) * torch.randn(count, 1)
    for one in make(group, top):
        selected = one.select(*indexed, entries, 480) if top else None
        found.append(one.attend(queries, sinks, window, entries, selected))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(("count", "hidden"), [(3, 1100), (4, 48)])
def test_streams_are_collapsed_and_expanded(count, hidden):
    logits, found = (2 + count) * count, []
    streams, output = torch.randn(2, count, hidden), torch.randn(2, hidden)
    projected = torch.randn(2, 3, logits)[:, :2]
    weights = ConstrainedWeights(torch.randn(logits), torch.randn(logits), 1e-1, 1e-2, 3)
    for one in (TorchConstrainedConnections(), FusedConstrainedConnections()):
        collapsed, shares = one.collapse(streams, projected, weights)
        found.append((collapsed, *shares, one.expand(streams, output, shares)))
    torch.testing.assert_close(*found)
