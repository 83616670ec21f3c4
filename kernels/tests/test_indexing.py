"""The index arithmetic around a pass: the reference by example, and each kernel against it."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from outrider_kernels.indexing import FixedLength, HeadState, RowState, reference
from outrider_kernels.paged_tokens import PagedTokens

fused = pytest.importorskip("outrider_kernels.indexing.fused")
PADDING = 6
ROWS = torch.tensor([9, 4, 0, 5, 2, 1, PADDING, PADDING])[1:]  # a slice, as a graph's are


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def row_state():
    return RowState(torch.randint(250_000, (7,)), torch.tensor([1, 16, 17, 3, 40, 32, 0]))


def head_state(ring, size, dtype=torch.float16):
    return HeadState(torch.randn(7, ring, size).to(dtype), torch.tensor([0, 16, 16, 0, 0, 32, 0]))


def run_both(name, device, *arguments):
    """Checks that they return the same. Gives the arguments as each left them."""
    on_cpu = tree_map_only(torch.Tensor, lambda x: x.to("cpu", copy=True), arguments)
    on_device = tree_map_only(torch.Tensor, lambda x: x.to(device), arguments)
    expected, actual = getattr(reference, name)(*on_cpu), getattr(fused, name)(*on_device)
    assert_same(actual, expected)
    return on_device, on_cpu


def assert_same(actual, expected):
    for one, other in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=0, check_device=False)


def drafts_view(drafts, device):
    """As a part of `InputBatch.drafts`."""
    whole = torch.full((9, 15), 77, device=device)
    return whole[: len(drafts), : drafts.shape[1]].copy_(drafts)


@pytest.mark.parametrize("count", [1, 16, 700])
def test_slots(device, count):
    table = torch.randint(2**30, (7, 5), dtype=torch.int32)
    tokens = PagedTokens(table, torch.randint(7, (count,)), torch.randint(80, (count,)), 16)
    run_both("slots", device, tokens)


@pytest.mark.parametrize(("rows", "count", "size"), [(1, 1, 24), (7, 2, 600), (4, 15, 0)])
def test_draft_inputs(device, rows, count, size):
    arguments = row_state(), head_state(1 + count, size), ROWS[:rows], count
    on_device, _ = run_both("draft_inputs", device, *arguments)
    inputs = fused.draft_inputs(*on_device)
    for positions in (*inputs.positions, *inputs.step_positions):
        assert positions.is_contiguous() and positions.data_ptr() % 16 == 0


@pytest.mark.parametrize("count", [1, 2, 15])
def test_tokens_to_verify(device, count):
    drafts = drafts_view(torch.randint(250_000, (len(ROWS), count)), device)
    run_both("tokens_to_verify", device, row_state(), ROWS, drafts)


@pytest.mark.parametrize(("ring", "size"), [(2, 24), (3, 600), (5, 512)])
@pytest.mark.parametrize(
    "runs",
    [[(4, 40, 1)], [(2, 17, 3), (1, 16, 3), (0, 0, 9), (5, 32, 2), (6, 0, 3), (6, 0, 1)]],
    ids=["one token", "drafts, chunks and padding"],
)
def test_a_heads_features(device, ring, size, runs):
    tokens = [(row, first + i) for row, first, count in runs for i in range(count)]
    rows, positions = torch.tensor(tokens).T
    head = head_state(ring, size, torch.bfloat16 if device.type == "cuda" else torch.float16)
    features = torch.randn(len(rows), size).to(head.features.dtype)
    run_both("previous_features", device, head, features, rows, positions)
    (actual, *_), (expected, *_) = run_both(
        "keep_features", device, head, features, rows, positions
    )
    assert_same(actual.features[:PADDING], expected.features[:PADDING])


def test_tokens_are_kept_up_to_the_first_wrong_draft():
    state, rows = row_state(), torch.tensor([3, 1, 0, PADDING])
    ids, drafts = torch.tensor([[5, 6, 7]] * 4), torch.tensor([[5, 6], [5, 0], [0, 6], [5, 6]])
    sampled, advances = (ids, -ids.float()), (rows != PADDING).long()
    counts, kept = reference.accept(state, rows, advances, drafts, sampled, None)
    assert counts.tolist() == [3, 2, 1, 0]
    assert kept[..., 0].tolist() == [[5, 6, 7], [5, 6, -1], [5, -1, -1], [-1, -1, -1]]
    assert state.last_tokens[rows[:3]].tolist() == [7, 6, 5]


@pytest.mark.parametrize("fixed_drafts", [None, 1.3, 2.0])
@pytest.mark.parametrize("count", [1, 2, 15])
def test_accept(device, count, fixed_drafts):
    ids, logprobs = torch.randint(250_000, (7, 1 + count)), -torch.rand(7, 1 + count)
    first_wrong = torch.tensor([0, count, count - 1, count // 2, count, 0, count])
    drafts = ids[:, :-1] + (torch.arange(count) == first_wrong[:, None])
    fixed = None
    if fixed_drafts:
        fractions = torch.tensor([0, 0.7, 0.69, 0.5, 0.9, 0.7 - 1e-12, 0], dtype=torch.float64)
        fixed = FixedLength(fractions.new_tensor([fixed_drafts]), fractions, torch.arange(7) == 3)
    arguments = (
        ROWS,
        (ROWS != PADDING).long(),
        drafts_view(drafts, device),
        (ids, logprobs),
        fixed,
    )
    on_device, on_cpu = run_both("accept", device, row_state(), *arguments)
    assert_same(on_device[0].last_tokens[:PADDING], on_cpu[0].last_tokens[:PADDING])
    if fixed:
        assert_same(on_device[-1].fractions[:PADDING], on_cpu[-1].fractions[:PADDING])
