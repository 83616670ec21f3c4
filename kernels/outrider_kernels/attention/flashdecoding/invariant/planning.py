"""Deals a decode step's segments out to tasks of about equal work. No plan changes a bit.

A sequence's partials are adjacent: one for each segment of its shared prefix, one for its leading
task, and one for each trailing segment. The leading task folds the shared partials, and then all
segments up to the trailing ones, which count back from the length that the device holds. So a plan
is right for any length.
"""

from collections.abc import Sequence

import numpy as np

from outrider_kernels.attention.base import Ints, SharedPrefix
from outrider_kernels.attention.flashdecoding.planning import (
    SplitBudget,
    as_table,
    spread,
)


def plan_segments(
    starts: Ints,
    kv_counts: Ints,
    groups: Sequence[SharedPrefix],
    budget: SplitBudget,
    segment_keys: int,
    spare_partials: int,
) -> tuple[Ints, Ints, Ints]:
    """The tables of unique tasks, members and shared tasks. The last two are as in `KVSplits`.

    A unique task has its sequence, its first trailing segment (-1 if it leads) and their end, and
    then the sequence's trailing segments, tasks, first partial, shared partials and end of the
    shared keys. Each sequence has one partial, and all together at most `spare_partials` more.
    """
    shared, members = _plan_shared(starts, groups, budget, segment_keys, spare_partials)
    skipped_keys, shared_partials = np.zeros((2, len(kv_counts)), np.int64)
    skipped_keys[members[:, 0]], shared_partials[members[:, 0]] = members[:, 1:].T

    firsts = np.maximum(starts, skipped_keys)
    lengths = np.maximum(kv_counts - firsts, 1)  # a count that lags may end within the prefix
    segments = -(-(firsts + lengths) // segment_keys) - firsts // segment_keys
    wanted = np.maximum(lengths * budget.unique_splits // max(int(lengths.sum()), 1), 1)
    sizes = -(-segments // wanted)
    trailing = segments - sizes
    if (spare := spare_partials - shared_partials.sum()) < trailing.sum():
        trailing = trailing * spare // trailing.sum()
    counts = 1 - (-trailing // sizes)

    owners, indices = spread(counts)
    ends = np.minimum(indices * sizes[owners], trailing[owners])
    begins = np.where(indices == 0, -1, (indices - 1) * sizes[owners])
    partial_counts = shared_partials + 1 + trailing
    first_partials = partial_counts.cumsum() - partial_counts
    of_sequence = (trailing, counts, first_partials, shared_partials, skipped_keys)
    unique = as_table(owners, begins, ends, *(column[owners] for column in of_sequence))

    # The keys of each task, which puts the longest first.
    origins = ((firsts // segment_keys + segments - trailing) * segment_keys)[owners]
    first_keys = np.where(indices == 0, firsts[owners], origins + begins * segment_keys)
    keys = np.minimum(origins + ends * segment_keys, (firsts + lengths)[owners]) - first_keys
    return (
        unique[np.argsort(-keys, kind="stable")],
        np.column_stack([members[:, 0], first_partials[members[:, 0]]]),
        shared,
    )


def _plan_shared(
    starts: Ints,
    groups: Sequence[SharedPrefix],
    budget: SplitBudget,
    segment_keys: int,
    max_partials: int,
) -> tuple[Ints, Ints]:
    """A task for each whole segment; and each member's sequence, shared keys' end and partials."""
    nothing = as_table(starts[:0]), np.empty((0, 3), np.int64)
    whole = [(members, end // segment_keys * segment_keys) for members, end in groups]
    groups = [SharedPrefix(members[starts[members] < end], end) for members, end in whole]
    if not (groups := [group for group in groups if len(group.members) > 1]):
        return nothing
    sizes = np.array([len(group.members) for group in groups])
    firsts = np.array([starts[group.members].min() for group in groups]) // segment_keys
    counts = np.array([group.token_count for group in groups]) // segment_keys - firsts
    if (partials := (sizes * counts).sum()) > max_partials:  # each member reads the rest itself
        counts = counts * max_partials // partials
    batch_counts = -(-sizes // budget.members_per_split)
    if ((sizes - batch_counts) * counts).sum() * segment_keys < budget.min_saved_keys:
        return nothing
    batch_groups, batch_indices = spread(batch_counts)
    batch_sizes = np.minimum(
        sizes[batch_groups] - batch_indices * budget.members_per_split, budget.members_per_split
    )
    batches, indices = spread(counts[batch_groups])
    first_keys = (firsts[batch_groups][batches] + indices) * segment_keys
    first_members = (batch_sizes.cumsum() - batch_sizes)[batches]
    sequences = np.concatenate([group.members for group in groups])
    ends = (firsts + counts) * segment_keys
    return (
        as_table(
            first_members, batch_sizes[batches], first_keys, first_keys + segment_keys, indices
        ),
        np.column_stack([sequences, ends.repeat(sizes), counts.repeat(sizes)]),
    )
