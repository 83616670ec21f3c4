"""Cuts a decode step's keys into KV splits of about equal work, with no loop over sequences.

A shared prefix is cut into splits that serve many sequences at once (cascade attention), and each
sequence's unique keys into splits of its own. A split yields a partial result for each sequence
that it serves. A sequence's partials are adjacent, the shared ones first.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from outrider_kernels.attention.base import Ints, SharedPrefix

OPEN_END = 2**31 - 1  # a sequence's last split ends at the length that the device holds
SPLIT_FIELDS = 8
KEY_STEP = 64  # splits start a multiple of this apart


@dataclass(frozen=True)
class SplitBudget:
    """How many splits fill the device, and how small a split is not worth its overhead."""

    unique_splits: int
    min_unique_keys: int
    shared_splits: int
    min_shared_keys: int
    members_per_split: int
    min_saved_keys: int

    def max_unique_splits(self, sequences: int) -> int:
        return sequences + self.unique_splits

    def max_shared_splits(self, sequences: int) -> int:
        return sequences + self.shared_splits

    def max_partials(self, sequences: int) -> int:
        members = min(sequences, self.members_per_split)
        return self.max_unique_splits(sequences) + sequences + self.shared_splits * members


class KVSplits(NamedTuple):
    """A step's plan, as the tables that the kernels read."""

    # Longest first: sequence, first key, end, its partial, the sequence's first partial, its number
    # of partials, how many of those are unique, and the end of its shared prefix. The keys count
    # from that end or from the start of the window, whichever the device finds to be later.
    unique: Ints
    # First member, members, first key, end, and which of each member's partials it yields.
    shared: Ints
    members: Ints  # sequence, and its first partial
    partials: Ints  # each sequence's first, and their number


def plan_splits(
    starts: Ints, kv_counts: Ints, groups: Sequence[SharedPrefix], budget: SplitBudget
) -> KVSplits:
    """For each sequence's keys from its entry in `starts`, which is 0 without a window."""
    shared, members = _split_shared(starts, groups, budget)
    skipped_keys, shared_partials = np.zeros((2, len(kv_counts)), np.int64)
    skipped_keys[members[:, 0]], shared_partials[members[:, 0]] = members[:, 1:].T

    # A count that lags may end within the shared prefix, and the row still needs its last split.
    lengths = np.maximum(kv_counts - np.maximum(starts, skipped_keys), 1)
    counts, owners, indices, firsts, ends = _split_evenly(
        lengths, budget.unique_splits, budget.min_unique_keys
    )
    partial_counts = shared_partials + counts
    first_partials = partial_counts.cumsum() - partial_counts
    unique = as_table(
        owners,
        firsts,
        np.where(indices == counts[owners] - 1, OPEN_END, ends),
        (first_partials + shared_partials)[owners] + indices,
        first_partials[owners],
        partial_counts[owners],
        counts[owners],
        skipped_keys[owners],
    )
    longest_first = np.argsort((firsts - ends) // KEY_STEP, kind="stable")
    return KVSplits(
        unique[longest_first],
        shared,
        np.column_stack([members[:, 0], first_partials[members[:, 0]]]),
        np.column_stack([first_partials, partial_counts]),
    )


def _split_shared(
    starts: Ints, groups: Sequence[SharedPrefix], budget: SplitBudget
) -> tuple[Ints, Ints]:
    """The splits, and each member's sequence, prefix length and shared partials."""
    groups = [SharedPrefix(members[starts[members] < end], end) for members, end in groups]
    groups = [group for group in groups if len(group.members)]
    sizes = np.array([len(group.members) for group in groups], np.int64)
    prefixes = np.array([group.token_count for group in groups], np.int64)
    lengths = prefixes - np.array([starts[group.members].min() for group in groups], np.int64)
    # A batch is as many of a group's members as one program can serve.
    batch_counts = -(-sizes // budget.members_per_split)
    if not groups or ((sizes - batch_counts) * lengths).sum() < budget.min_saved_keys:
        return np.empty((0, SPLIT_FIELDS), np.int64), np.empty((0, 3), np.int64)
    batch_groups, batch_indices = spread(batch_counts)
    batch_sizes = np.minimum(
        sizes[batch_groups] - batch_indices * budget.members_per_split, budget.members_per_split
    )
    batch_prefixes, batch_lengths = prefixes[batch_groups], lengths[batch_groups]
    counts, batches, indices, firsts, ends = _split_evenly(
        batch_lengths, budget.shared_splits, budget.min_shared_keys
    )
    skipped = (batch_prefixes - batch_lengths)[batches]
    first_members = batch_sizes.cumsum() - batch_sizes
    sequences = np.concatenate([group.members for group in groups])
    return (
        as_table(
            first_members[batches], batch_sizes[batches], skipped + firsts, skipped + ends, indices
        ),
        np.column_stack(
            [sequences, batch_prefixes.repeat(batch_sizes), counts.repeat(batch_sizes)]
        ),
    )


def _split_evenly(lengths: Ints, splits: int, min_keys: int) -> tuple[Ints, Ints, Ints, Ints, Ints]:
    """Each run's number of splits; then each split's run, index in it, first key and end.

    There are at most `splits` more splits than runs.
    """
    shares = lengths * splits // max(int(lengths.sum()), 1)
    wanted = np.maximum(np.minimum(shares, -(-lengths // min_keys)), 1)
    sizes = -(-lengths // (wanted * KEY_STEP)) * KEY_STEP
    counts = -(-lengths // sizes)
    runs, indices = spread(counts)
    firsts = indices * sizes[runs]
    return counts, runs, indices, firsts, np.minimum(firsts + sizes[runs], lengths[runs])


def spread(counts: Ints) -> tuple[Ints, Ints]:
    """For each of the counted items, its owner and its index within that."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def as_table(*columns: Ints) -> Ints:
    table = np.zeros((len(columns[0]), SPLIT_FIELDS), np.int64)
    table[:, : len(columns)] = np.column_stack(columns)
    return table
