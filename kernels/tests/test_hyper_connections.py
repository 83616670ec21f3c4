"""The hyper-connections' Triton kernels against their reference."""

import pytest
import torch

from outrider_kernels.hyper_connections import MixWeights, Streams, TorchHyperConnections

pytest.importorskip("triton")
from outrider_kernels.hyper_connections.fused import FusedHyperConnections


def inputs(tokens, device, count=3, hidden=40, rank=24):
    torch.manual_seed(0)
    width = count * hidden
    shapes = [(count, hidden), (rank + count, width), (width, rank)]
    norm, down, up = (torch.randn(shape, device=device) for shape in shapes)
    shapes = [(tokens, count, hidden), (tokens, hidden), (tokens, count)]
    streams = Streams(*(torch.randn(shape, device=device) for shape in shapes))
    return streams, MixWeights(norm, down * 0.3, up * 0.3, 1e-6)


@pytest.mark.parametrize(("tokens", "has_output"), [(1, False), (3, True), (5, False), (9, True)])
def test_mixing_matches_the_reference(device, fast_paths, tokens, has_output):
    streams, weights = inputs(tokens, device)
    streams = streams if has_output else Streams(streams.values)
    expected = TorchHyperConnections().mix(streams, weights)
    torch.testing.assert_close(
        FusedHyperConnections(fast_paths).mix(streams, weights), expected, atol=1e-4, rtol=1e-4
    )


def test_injecting_matches_the_reference(device, fast_paths):
    streams, _ = inputs(2, device)
    expected = TorchHyperConnections().inject(streams)
    torch.testing.assert_close(FusedHyperConnections(fast_paths).inject(streams), expected)
