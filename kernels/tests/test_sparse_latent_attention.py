"""The Triton kernels of sparse attention over a latent cache, against their reference."""

import pytest
import torch

from outrider_kernels.latent_attention import LatentAttentionSpec, LatentWeights
from outrider_kernels.paged_tokens import PagedTokens
from outrider_kernels.sparse_attention import IndexerSpec
from outrider_kernels.sparse_attention.latent import (
    IndexerInputs,
    KeyNorm,
    TorchSparseLatentAttention,
)

pytest.importorskip("triton")
from outrider_kernels.sparse_attention import selection
from outrider_kernels.sparse_attention.latent import fused

PAGES = 24


@pytest.fixture
def make(device, fast_paths):
    """The reference and the kernels."""

    def both(top, heads=3, invariant=False):
        torch.manual_seed(0)
        spec = LatentAttentionSpec(
            heads, 40, 20, 8, 24, 16, 12, 0.1, torch.float32, device, invariant
        )
        indexer = IndexerSpec(heads=5, head_dim=24, rotary_dim=8, block_tokens=1, top_blocks=top)
        kernels = fused.FusedSparseLatentAttention(spec, indexer, fast_paths)
        return TorchSparseLatentAttention(spec, indexer), kernels

    with device:
        yield both


def tokens_at(*spans):
    """On shuffled pages."""
    rows = torch.tensor([row for row, span in enumerate(spans) for _ in span])
    positions = torch.tensor([at for span in spans for at in span])
    return PagedTokens(torch.randperm(PAGES).int().view(2, -1), rows, positions, 16)


def test_keys_are_normed_rotated_and_cached(make):
    implementations, found = make(8), []
    queries, norm = torch.randn(3, 5, 24), KeyNorm(torch.randn(24), torch.randn(24), 1e-6)
    rest = torch.randn(3, 29)[:, :24] + 1, torch.randn(3, 8), torch.tensor([17, 3, 4])
    for one in implementations:
        found.append((queries.clone(), torch.zeros(2, 16, 24)))
        one.rope_and_cache(IndexerInputs(found[-1][0], *rest), norm, found[-1][1])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("top", "has_ties"),
    [(11, True), *(pytest.param(top, False, marks=pytest.mark.slow) for top in (11, 40))],
)
def test_the_same_tokens_are_selected(make, monkeypatch, top, has_ties):
    """With scores of both signs, in turns, and over many tiles, which `top` may exceed."""
    monkeypatch.setattr(selection, "MAX_SCORES", 1)
    monkeypatch.setattr(selection, "SELECT_TILE", 32)
    plain, kernels = make(top)
    tokens = tokens_at(range(top - 14 + 3, top + 3), range(150, 154))
    inputs = [torch.randn(18, 5, 24), torch.randn(18, 29)[:, 24:], torch.randn(PAGES, 16, 24)]
    inputs[1][-1] = -inputs[1][-1].abs()
    if has_ties:  # small whole numbers, so that scores are exact
        inputs = [(one * 0.7).round() for one in inputs]
    ours, expected = (one.select(*inputs, tokens, 160)[:, :top] for one in (kernels, plain))
    is_used = torch.arange(top) <= tokens.positions[:, None]
    assert torch.equal(ours[is_used], expected[is_used])


@pytest.mark.parametrize(
    ("positions", "heads", "invariant"),
    [
        ([5, 150], 3, False),
        pytest.param([150], 35, True, marks=pytest.mark.slow),
        pytest.param(range(60, 78), 3, False, marks=pytest.mark.slow),
    ],
)
def test_only_the_selected_latents_are_read(make, monkeypatch, positions, heads, invariant):
    monkeypatch.setattr(fused, "MAX_QUERY_ROWS", 1)
    implementations, count = make(70, heads, invariant), len(positions)
    positions, cache = torch.tensor(positions), torch.full((PAGES, 16, 48), torch.nan)
    selected = torch.rand(count, PAGES * 16 - 1).argsort()[:, :71].int() + 1
    selected.masked_fill_(torch.arange(71) > positions[:, None].clamp(max=69), 0)
    written = selected.unique()[1:]
    cache.flatten(0, 1)[written] = torch.randn(len(written), 48)
    weights = LatentWeights(None, torch.randn(heads, 44, 40) / 4)
    queries, outs = torch.randn(count, heads + 1, 28)[:, 1:], torch.empty(2, count, heads, 24)
    for one, out in zip(implementations, outs, strict=True):
        one.attend(queries, weights, cache, selected, positions, out)
    torch.testing.assert_close(*outs)
