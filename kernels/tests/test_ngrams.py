"""N-gram lookup: the reference by example, and each kernel against it."""

import pytest
import torch

from outrider_kernels.ngrams import ngram_lookup_for, reference


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([5], [5, 5, 5, 5]),
        ([1, 2, 3], [3, 3, 3, 3]),
        ([1, 2, 3, 1], [2, 3, 1, 2]),
        ([1, 7, 8, 1, 9, 6, 5, 1], [9, 6, 5, 1]),
        ([4, 1, 7, 8, 2, 1, 9, 4, 1], [7, 8, 2, 1]),
    ],
    ids=["lone", "no match", "goes on with itself", "the latest", "the longest"],
)
def test_the_proposed_drafts(tokens, expected):
    history = torch.tensor([[*tokens, 99]], dtype=torch.int32)
    lasts, rows = torch.tensor([len(tokens) - 1]), torch.tensor([0])
    assert reference.ngram_lookup(history, lasts, rows, 4).tolist() == [expected]


def assert_equals_the_reference(ngram_lookup, device):
    torch.manual_seed(0)
    lasts = torch.tensor([0, 1, 2, 15, 16, 17, 40, 300, 2047, 2048, 2500])
    rows = torch.randperm(len(lasts))
    for vocab_size, count in [(2, 5), (3, 15), (5000, 1)]:
        history = torch.randint(vocab_size, (len(lasts), 2510), dtype=torch.int32)
        history[-1, 2400:2501] = history[-1, 100:201] = history[-1, 700:801]
        expected = reference.ngram_lookup(history, lasts, rows, count)
        actual = ngram_lookup(*(tensor.to(device) for tensor in (history, lasts, rows)), count)
        assert torch.equal(actual.cpu(), expected)


def test_the_triton_kernel(device):
    fused = pytest.importorskip("outrider_kernels.ngrams.fused")
    assert_equals_the_reference(fused.ngram_lookup, device)


def test_the_cpu_kernel(instructions):
    cpu = torch.device("cpu")
    assert_equals_the_reference(ngram_lookup_for(cpu, frozenset({instructions})), cpu)
