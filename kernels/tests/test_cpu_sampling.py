"""The CPU's sampling kernels against their references."""

import pytest
import torch

from outrider_kernels.sampling import SamplingInputs, cutoff, noise_key, reference, sample_for


@pytest.fixture
def sample(instructions, three_threads):
    return sample_for(torch.device("cpu"), frozenset({instructions}))


def inputs_of(temperatures):
    keys = [noise_key(seed, 0) for seed in range(len(temperatures))]
    positions = torch.arange(len(temperatures)) * 977
    return SamplingInputs(
        torch.tensor(temperatures, dtype=torch.float32), torch.tensor(keys), positions
    )


@pytest.mark.parametrize("vocab_size", [3, 509, 5003])
@pytest.mark.parametrize(("spread", "filtered"), [(0.1, False), (2, False), (40, False), (2, True)])
def test_the_sampler_equals_the_reference(sample, vocab_size, spread, filtered):
    torch.manual_seed(0)
    inputs = inputs_of([0, 1, 0.6, 1e-5, 1e9, 2, 0, 1] * 20)
    logits = torch.randn(len(inputs.keys), vocab_size) * spread
    if filtered:
        logits[logits < logits.topk(2).values[:, 1:]] = -torch.inf
    tokens, logprobs = sample(logits, inputs)
    expected_tokens, expected_logprobs = reference.sample(logits, inputs)
    assert tokens.tolist() == expected_tokens.tolist()
    torch.testing.assert_close(logprobs, expected_logprobs)


def test_greedy_takes_the_first_of_tied_tokens(sample):
    logits = torch.zeros(1, 5003)
    logits[0, [2100, 2101, 4500]] = 1
    assert sample(logits, inputs_of([0]))[0].tolist() == [2100]


def test_nan_gives_a_valid_token_and_a_nan_logprob_to_its_row_alone(sample):
    logits = torch.zeros(5, 5003)
    logits[:2] = logits[2:4, 7] = torch.nan
    tokens, logprobs = sample(logits, inputs_of([0, 1, 0, 1, 1]))
    assert all(0 <= token < 5003 for token in tokens.tolist())
    assert logprobs.isnan().tolist() == [True, True, True, True, False]


@pytest.mark.parametrize("vocab_size", [7, 509, 9001])
def test_the_search_finds_the_cutoff_that_a_sort_does(instructions, vocab_size):
    """The weights are whole numbers, so their sums are exact in any order."""
    torch.manual_seed(0)
    scores = torch.randn(7, vocab_size) * 3
    scores[1] = scores[1].round() + 0.0  # ties
    scores[2, 5:] = -torch.inf
    scores[3] -= 100
    weights = torch.randint(1, 9, scores.shape) * scores.isfinite().float()
    limits = weights.sum(1, keepdim=True) * torch.tensor([[0.5, 0.3, 0.99, 0.9, 1e-9, 0, 1]]).T
    found = cutoff(scores, weights, limits, frozenset({instructions}))
    assert torch.equal(found, reference.cutoff(scores, weights, limits))


def test_a_limit_that_is_never_reached_cuts_nothing_off(instructions):
    scores = torch.randn(1, 50)
    found = cutoff(scores, torch.full_like(scores, 0.01), torch.ones(1, 1), {instructions})
    assert found <= scores.min()
