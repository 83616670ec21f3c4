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


@pytest.mark.parametrize("count", [1, 2, 15])
def test_only_rows_that_are_copying_lose_their_drafts(device, count):
    fused = pytest.importorskip("outrider_kernels.ngrams.fused")
    text = list(range(100, 140))
    texts = [
        text + text[:9],
        text + text[:8],  # a token too few
        text + text[:12] + [7],  # its last token differs
        text + text[:5] + [7] + text[6:12],
        [1, 2, 3] * 4,  # the prediction wraps around
        [4] * 9,
        [4] * 8,
        [0],  # as the padding row
    ]
    history = torch.full((len(texts), 60), -5, dtype=torch.int32)
    for row, tokens in enumerate(texts):
        history[row, : len(tokens) - 1] = torch.tensor(tokens[:-1])
    lasts, last_tokens = torch.tensor([(len(one) - 1, one[-1]) for one in texts]).T.contiguous()
    rows, drafts = torch.tensor([5, 4, 0, 1, 2, 3, 6, 7, 7]), torch.arange(9 * count).view(9, -1)
    copied = [[4] * count, ([1, 2, 3] * 5)[:count], text[9:][:count]]
    for module, where in ((reference, "cpu"), (fused, device)):
        inputs = [x.to(where, copy=True) for x in (history, lasts, last_tokens, rows, drafts)]
        out = torch.zeros(9, 16, dtype=torch.int64, device=where)
        module.replace_long_matches(*inputs, out[:, :count])
        assert out[:, :count].tolist() == copied + drafts[3:].tolist()
        assert not out[:, count:].any()
        assert inputs[0].tolist() == [one + [-5] * (60 - len(one)) for one in texts]
