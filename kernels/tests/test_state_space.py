"""Mamba, Mamba2 and the short convolution on a CPU, against their equations."""

import pytest
import torch

from instruction_sets import require
from outrider_kernels.fast_paths import INSTRUCTION_SETS
from outrider_kernels.state_space import StateSpaceSpec, state_space_for
from state_space_cases import PAGE_TOKENS, Layer, Rows

CPU = torch.device("cpu")
MAMBA2 = StateSpaceSpec.mamba2(8, 10, 2, 21)
LAYERS = {
    "mamba2": (MAMBA2, 2),
    "no norm": (MAMBA2, 0),
    "mamba": (StateSpaceSpec.mamba(70, 16),),
    "short conv": (StateSpaceSpec.short_conv(270),),
}
SLOTS = [[3, 3, 1], [5, 2, 4], [3, 3, 0]]  # by row and page
# The last row resumes from the first one's checkpoint.
STEPS = [
    [(0, 0, 1), (1, 0, 15)],
    [(1, 15, 33), (0, 1, 3)],
    [(0, 3, 40)],
    [(2, 32, 35), (1, 33, 34)],
]


def outputs(name, fast_paths, steps, dtype=torch.float32, **options):
    spec, *settings = LAYERS[name]
    rows = Rows(Layer(spec, CPU, *settings), dtype, SLOTS)
    kernel = state_space_for(spec, PAGE_TOKENS, CPU, fast_paths, **options)
    return map(torch.cat, zip(*(rows.step(kernel, step) for step in steps), strict=True))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("invariant", [False, True])
def test_pytorch_matches_in_chunks_and_from_a_checkpoint(name, invariant):
    actual, expected = outputs(name, frozenset(), STEPS, invariant=invariant)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", LAYERS)
def test_the_kernels_match_in_chunks_and_from_a_checkpoint(name, instructions, three_threads):
    actual, expected = outputs(name, frozenset({instructions}), STEPS)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    actual, expected = outputs(name, frozenset({instructions}), STEPS, torch.bfloat16)
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.02


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("build", [None, *INSTRUCTION_SETS])
def test_chunking_changes_no_bit(name, build):
    fast_paths = frozenset({require(build)} if build else ())
    whole, _ = outputs(name, fast_paths, [[(0, 0, 40)]], invariant=True)
    steps = [[(1, 0, 1)], [(1, 1, 18)], [(1, 18, 40), (0, 0, 7)]]
    assert torch.equal(next(outputs(name, fast_paths, steps, invariant=True))[:40], whole)
