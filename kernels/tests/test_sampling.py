"""The Triton sampling kernels against their references, and the sampled distribution."""

import pytest
import torch

from outrider_kernels.sampling import SamplingInputs, noise_key, reference

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from outrider_kernels.sampling import fused, search  # noqa: E402

both = pytest.mark.parametrize("sample", [reference.sample, fused.sample], ids=["torch", "triton"])


def inputs_of(temperatures, device):
    keys = [noise_key(seed, 0) for seed in range(len(temperatures))]
    return SamplingInputs(
        torch.tensor(temperatures, dtype=torch.float32, device=device),
        torch.tensor(keys, device=device),
        torch.arange(len(temperatures), device=device) * 977,
    )


@pytest.mark.parametrize("vocab_size", [509, 5003])
@pytest.mark.parametrize("filtered", [False, True])
def test_the_fused_sampler_equals_the_reference(device, vocab_size, filtered):
    torch.manual_seed(0)
    temperatures = [0, 1, 0.6, 1e-5, 1e9, 2, 0, 1] * 2
    logits = (torch.randn(len(temperatures), vocab_size) * 2).to(device)
    if filtered:
        logits[logits < logits.topk(2).values[:, 1:]] = -torch.inf
    inputs = inputs_of(temperatures, device)
    tokens, logprobs = fused.sample(logits, inputs)
    expected_tokens, expected_logprobs = reference.sample(logits, inputs)
    assert tokens.tolist() == expected_tokens.tolist()
    torch.testing.assert_close(logprobs, expected_logprobs)


@both
def test_greedy_takes_the_first_of_tied_tokens(sample, device):
    logits = torch.zeros(1, 5003, device=device)
    logits[0, [2100, 2101, 4500]] = 1
    assert sample(logits, inputs_of([0], device))[0].tolist() == [2100]


@both
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_gives_a_valid_token_and_a_nan_logprob_to_its_row_alone(sample, device):
    logits = torch.zeros(4, 5003, device=device)
    logits[:2] = logits[2, 7] = torch.nan
    tokens, logprobs = sample(logits, inputs_of([0, 1, 0, 1], device))
    assert all(0 <= token < 5003 for token in tokens.tolist())
    assert logprobs.isnan().tolist() == [True, True, True, False]


@triton.jit
def _noise(bits_ptr, out_ptr, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    tl.store(out_ptr + at, fused.gumbel_from_bits(tl.load(bits_ptr + at).to(tl.uint32)))


def test_the_noise_is_finite_and_the_same_in_both_for_extreme_hashes(device):
    bits = [2**power - 1 for power in range(32)] + [2**32 - 2**power for power in range(32)]
    bits = torch.tensor(bits, device=device)
    expected = reference.gumbel_from_bits(bits)
    actual = torch.empty_like(expected)
    _noise[(1,)](bits, actual, len(bits))
    assert expected.isfinite().all()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("varying", ["seed", "choice", "position"])
def test_frequencies_fit_the_distribution(varying):
    draws = 20_000
    logits = torch.linspace(0, 2.5, 16)
    keys = [noise_key(i * (varying == "seed"), i * (varying == "choice")) for i in range(draws)]
    positions = torch.arange(draws) * (varying == "position")
    inputs = SamplingInputs(torch.full((draws,), 0.7), torch.tensor(keys), positions)
    counts = reference.sample(logits.expand(draws, -1), inputs)[0].bincount(minlength=16)
    expected = (logits / 0.7).softmax(0) * draws
    assert ((counts - expected) ** 2 / expected).sum() < 37.7  # chi-squared, 15 df, p = 0.001


@pytest.mark.parametrize("vocab_size", [509, 9001, pytest.param(128_256, marks=pytest.mark.gpu)])
def test_the_search_finds_the_cutoff_that_a_sort_does(device, vocab_size):
    """The weights are whole numbers, so their sums are exact in any order."""
    torch.manual_seed(0)
    scores = torch.randn(7, vocab_size) * 3
    scores[1] = scores[1].round() + 0.0  # ties
    scores[2, 5:] = -torch.inf
    scores[3] -= 100
    weights = torch.randint(1, 9, scores.shape) * scores.isfinite().float()
    limits = weights.sum(1, keepdim=True) * torch.tensor([[0.5, 0.3, 0.99, 0.9, 1e-9, 0, 1]]).T
    found = search.cutoff(scores.to(device), weights.to(device), limits.to(device))
    assert torch.equal(found.cpu(), reference.cutoff(scores, weights, limits))


def test_a_limit_that_is_never_reached_cuts_nothing_off(device):
    scores, limit = torch.randn(1, 50, device=device), torch.ones(1, 1, device=device)
    assert search.cutoff(scores, torch.full_like(scores, 0.01), limit) <= scores.min()
