"""Sparse attention's Triton kernels against their reference."""

import pytest
import torch

from outrider_kernels.attention import AttentionSpec
from outrider_kernels.paged_tokens import PagedTokens
from outrider_kernels.sparse_attention import IndexerSpec, IndexerWeights, TorchSparseAttention

pytest.importorskip("triton")
from outrider_kernels.sparse_attention import fused, selection

INDEXER = IndexerSpec(heads=3, head_dim=24, rotary_dim=8, block_tokens=4, top_blocks=5)
PAGES = 24


@pytest.mark.parametrize(("invariant", "has_ties"), [(False, False), (True, True)])
def test_chunks_and_decoding_rows_match_the_reference(
    device, fast_paths, monkeypatch, invariant, has_ties
):
    """Pages are shuffled and start as NaN, and chunks begin inside a block."""
    monkeypatch.setattr(selection, "MAX_SCORES", 1)
    monkeypatch.setattr(selection, "SELECT_TILE", 32)
    torch.manual_seed(0)
    spec = AttentionSpec(6, 2, 24, 16, 12, 0.3, torch.float32, device, invariant)
    plain = TorchSparseAttention(spec, INDEXER)
    kernels = fused.FusedSparseAttention(spec, INDEXER, fast_paths)

    def random(*shape):
        return torch.randn(shape, device=device)

    table = torch.randperm(PAGES, device=device).int().view(2, -1)
    cache, weights = random(2, PAGES, 16, 2, 24), IndexerWeights(random(24), random(24), 1e-6)
    index_cache = torch.full(INDEXER.cache_shape(PAGES, 16), torch.nan, device=device)

    def step(*spans):
        rows = torch.tensor([row for row, span in enumerate(spans) for _ in span], device=device)
        positions = torch.tensor([at for span in spans for at in span], device=device)
        inputs = (random(len(rows), 4, 24), weights, random(len(rows), 16), random(len(rows), 16))
        return inputs, PagedTokens(table, rows, positions, 16)

    inputs, tokens = step(range(150), range(17))
    plain.index(*inputs, index_cache, tokens)
    for spans in [(range(150, 159), range(17, 27)), (range(159, 160),)]:
        (inputs, tokens), ours = step(*spans), index_cache.clone()
        index_queries = plain.index(*inputs, index_cache, tokens)
        torch.testing.assert_close(kernels.index(*inputs, ours, tokens), index_queries)
        torch.testing.assert_close(ours, index_cache, equal_nan=True)
        if has_ties:  # small whole numbers, so that scores are exact
            index_queries, ours = (index_queries / 4).round(), (ours / 4).round()
        inputs = (random(len(tokens.rows), 10, 24)[:, :6], cache, index_queries, ours, tokens, 160)
        torch.testing.assert_close(kernels.attend(*inputs), plain.attend(*inputs))
