"""The n-gram embedding's Triton kernels against their reference."""

import pytest
import torch

from outrider_kernels.ngram_embedding import GateWeights, NGramSpec, NGramTable, TorchNGramEmbedding
from outrider_kernels.paged_tokens import PagedTokens

pytest.importorskip("triton")
from outrider_kernels.ngram_embedding.fused import FusedNGramEmbedding

SPEC = NGramSpec(max_order=3, heads_per_order=3, eos_id=1, channels=2 * 24, conv_taps=4)


@pytest.mark.parametrize("in_bytes", [False, True])
def test_chunks_and_saved_states_match_the_reference(device, fast_paths, in_bytes):
    """States start as NaN, and row 0 leaves one behind in the middle of a short chunk."""
    torch.manual_seed(0)
    plain = TorchNGramEmbedding(SPEC, torch.float32)
    kernels = FusedNGramEmbedding(SPEC, torch.float32, fast_paths)

    def random(*shape):
        return torch.randn(shape, device=device)

    def ints(values):
        return torch.tensor(values, device=device)

    rows = torch.randint(256, (40, 12)).byte() if in_bytes else torch.randn(40, 12)
    table = NGramTable(
        rows.pin_memory() if device.type == "cuda" else rows,
        torch.linspace(0, 1, 256, device=device) if in_bytes else None,
        range(10, 50),
        ints([2**58 + 12345, 2**57 + 777, 2**56 + 99]),
        ints([7, 11, 13, 7, 11, 13]),
        ints([0, 7, 18, 31, 38, 49]),
    )
    weights = GateWeights(random(2, 24), random(2, 24), random(2, 24), random(4, 48), 1e-6)
    states = torch.full((4, 2, *SPEC.cache_shape(1)[1:]), torch.nan, device=device)
    page_table, ours, theirs = ints([[2, 0], [1, 3]]).int(), states[:, 0], states[:, 1]
    passes = [(range(13), range(1)), (range(13, 18), range(1, 3)), (range(18, 19), range(3, 4))]
    # Row 1 verifies 15 drafts, and keeps none.
    passes += [(range(19, 20), range(4, 20)), (range(20, 21), range(5, 6))]
    for spans in passes:
        positions = ints([at for span in spans for at in span])
        of_rows = ints([row for row, span in enumerate(spans) for _ in span])
        tokens, count = PagedTokens(page_table, of_rows, positions, 16), len(positions)
        ids, streams = torch.randint(6, (count,), device=device), random(count, 2, 24)
        found = kernels.look_up(ids, table, ours, tokens)
        torch.testing.assert_close(found, plain.look_up(ids, table, theirs, tokens))
        expected, projected = streams.clone(), random(count, 3, 24)
        kernels.add(streams, projected, weights, ids, ours, tokens)
        plain.add(expected, projected, weights, ids, theirs, tokens)
        torch.testing.assert_close(streams, expected, atol=1e-4, rtol=1e-4)
    saved = (torch.cat([one[0], one[2, :16]])[:, : SPEC.channels + 1] for one in (ours, theirs))
    torch.testing.assert_close(*saved, atol=1e-4, rtol=1e-4)
