"""The kernels of penalties, masks, top-k, top-p and min-p, against their references."""

import math

import pytest
import torch

from outrider_kernels.sampling import NO_MASK, PenaltySettings, TruncationSettings, reference

pytest.importorskip("triton")

from outrider_kernels.sampling import masks, penalties, truncation

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, of infinities

TRUNCATIONS = [
    TruncationSettings(0, 3, 0.1),
    TruncationSettings(0.7, 20, 0.8),
    TruncationSettings(1, 1),
    TruncationSettings(1, 400),  # a small vocabulary has fewer groups
    TruncationSettings(0.6, top_p=0.9),
    TruncationSettings(1.5, top_p=0.3),
    TruncationSettings(1, top_p=0),
    TruncationSettings(1e-5, top_p=0.5),
    TruncationSettings(1e9, top_p=0.37),
    TruncationSettings(0.7, min_gap=0.7 * math.log(0.1)),
    TruncationSettings(1, 50, 0.95, math.log(0.4)),
]
SHAPES = {
    "peaked": lambda scores: scores * 4,
    "flat": lambda scores: scores * 0.02 - 30,
    "tied": lambda scores: (scores * 2).round(),
    "masked": lambda scores: scores.masked_fill(torch.rand(scores.shape) < 0.98, -torch.inf),
    "suppressed": lambda scores: scores.index_fill(1, torch.tensor([2, 7]), -1e30),
}
VOCAB_SIZES = [
    pytest.param(9001, marks=pytest.mark.slow),
    pytest.param(248_320, marks=pytest.mark.gpu),
]


def truncated(logits, settings, device):
    """The table's rows are in another order than the logits'."""
    table, rows = torch.tensor(settings[::-1], dtype=torch.float32), torch.arange(len(settings))
    logits = logits.to(device, copy=True)
    truncation.truncate(logits, rows.flip(0).to(device), table.to(device))
    return logits.cpu()


def check_truncation(device, vocab_size, shape):
    """Rounding may move the cutoff as far as a change of top-p by a millionth does."""
    torch.manual_seed(0)
    logits = SHAPES[shape](torch.randn(len(TRUNCATIONS), vocab_size))
    fewest, most = logits.double(), logits.double()
    for expected, change in ((fewest, -1e-6), (most, 1e-6)):
        table = torch.tensor(TRUNCATIONS, dtype=torch.float64)
        table[table[:, 2] < 1, 2] += change
        reference.truncate(expected, torch.arange(len(table)), table)
    actual = truncated(logits, TRUNCATIONS, device).double()
    assert (fewest <= actual).all(1).tolist() == [True] * len(logits)
    assert (actual <= most).all(1).tolist() == [True] * len(logits)


def test_truncation_keeps_what_a_sort_does(device):
    check_truncation(device, 509, "tied")


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("vocab_size", VOCAB_SIZES)
def test_truncation_keeps_what_a_sort_does_in_a_vocabulary_that_is_split(device, vocab_size, shape):
    check_truncation(device, vocab_size, shape)


@pytest.mark.slow
def test_truncation_leaves_nan_and_equal_or_impossible_tokens_as_they_are(device):
    values = (torch.nan, -torch.inf, -1e30, 0)
    logits = torch.tensor(values).repeat_interleave(2)[:, None].repeat(1, 70)
    logits[-2:, 5] = torch.nan
    actual = truncated(logits, [TRUNCATIONS[1], TRUNCATIONS[4]] * len(values), device)
    torch.testing.assert_close(actual, logits, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("longest", [700, pytest.param(20_000, marks=pytest.mark.slow)])
def test_the_penalties_equal_the_reference(device, longest):
    torch.manual_seed(0)
    settings = [
        PenaltySettings(0, 0, 0, 0, 0, 0),
        PenaltySettings(1.3, 0, 0, 0, 0, 40),
        PenaltySettings(1, 0, 0.01, -1.5, 0, 40),
        PenaltySettings(0.8, 2, 0.02, 0.5, 30, 30),
    ]
    rows, lengths = torch.tensor([3, 3, 0, 1, 2, 2]), torch.tensor([longest, 31, 50, 90, 40, 600])
    history = (torch.rand(len(settings), longest + 3) ** 3 * 5003).int()
    expected, inputs = (
        torch.randn(len(rows), 5003),
        (rows, lengths, history, torch.tensor(settings)),
    )
    actual = expected.to(device, copy=True)
    penalties.penalize(actual, *(one.to(device) for one in inputs))
    reference.penalize(expected, *inputs)
    torch.testing.assert_close(actual.cpu(), expected)


@pytest.mark.parametrize("is_reference", [True, False], ids=["torch", "triton"])
@pytest.mark.parametrize("vocab_size", [64, 30, 4099, pytest.param(151_936, marks=pytest.mark.gpu)])
def test_a_mask_keeps_the_logits_of_its_set_bits(device, vocab_size, is_reference):
    """The tokenizer has more tokens than the model."""
    torch.manual_seed(0)
    words = torch.randint(-(2**31), 2**31, (3, vocab_size // 32 + 2), dtype=torch.int32)
    slots, ids = torch.tensor([2, NO_MASK, 0, 2, 1]), torch.arange(vocab_size)
    logits = torch.randn(len(slots), vocab_size)
    is_kept = (words[slots][:, ids // 32] >> ids % 32 & 1).bool() | (slots == NO_MASK)[:, None]
    is_kept[-1] = True  # it is not among the lines
    expected = logits.where(is_kept, -torch.inf)
    module, where = (reference, "cpu") if is_reference else (masks, device)
    logits = logits.to(where)
    module.apply_masks(logits[:-1], slots.to(where), words.to(where))
    assert torch.equal(logits.cpu(), expected)


def test_one_rows_positions_may_name_it_by_an_expanded_view(device):
    rows = torch.tensor([1, 0], device=device)[:1].expand(2)
    history = torch.tensor([[0, 0], [3, 2]], dtype=torch.int32, device=device)
    logits = torch.arange(4.0, device=device).repeat(2, 1)

    def table(second):
        return torch.tensor([[0] * len(second), second], dtype=torch.float32, device=device)

    presence = table(PenaltySettings(1, 0, 0, 9, 0, 0))
    penalties.penalize(logits, rows, torch.tensor([1, 2], device=device), history, presence)
    truncation.truncate(logits, rows, table(TruncationSettings(1, top_k=1)))
    assert logits.isfinite().nonzero().tolist() == [[0, 2], [1, 1]]


@pytest.mark.gpu
def test_a_row_is_truncated_alike_in_any_batch_and_on_every_replay(device):
    torch.manual_seed(0)
    table = torch.tensor(TRUNCATIONS, dtype=torch.float32, device=device)
    rows = torch.arange(66, device=device) % len(table)
    logits = torch.randn(len(rows), 248_320, device=device)
    alone, together, graph = logits.clone(), logits.clone(), torch.cuda.CUDAGraph()
    for line in range(len(rows)):
        truncation.truncate(alone[line : line + 1], rows[line : line + 1], table)
    with torch.cuda.graph(graph):
        truncation.truncate(together, rows, table)
    for _ in range(5):
        together.copy_(logits)
        graph.replay()
        assert torch.equal(together, alone)
