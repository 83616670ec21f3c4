"""Cuts a decode step's keys into pieces of about equal work, with no loop over sequences.

A shared prefix is cut into pieces that serve many sequences at once, and each sequence's other
keys into pieces of its own. A piece yields a part for each sequence that it serves. A sequence's
parts lie side by side, the shared ones first, and whichever own piece ends last merges them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from outrider_kernels.attention.base import Ints, SharedPrefix

OPEN_END = 2**31 - 1  # a sequence's last piece goes as far as the device says
PIECE_FIELDS = 8
KEY_STEP = 64  # pieces start a multiple of this apart


@dataclass(frozen=True)
class Budget:
    """What the device can do at once, and what is too small to be worth its overhead."""

    own_pieces: int
    least_own_keys: int
    shared_pieces: int
    least_shared_keys: int
    members_per_piece: int
    least_saved_keys: int

    def most_own_pieces(self, sequences: int) -> int:
        return sequences + self.own_pieces

    def most_shared_pieces(self, sequences: int) -> int:
        return sequences + self.shared_pieces

    def most_parts(self, sequences: int) -> int:
        members = min(sequences, self.members_per_piece)
        return self.most_own_pieces(sequences) + sequences + self.shared_pieces * members


class Pieces(NamedTuple):
    # Longest first: sequence, first key, end, its part, the sequence's first part, the sequence's
    # parts, and how many of those are its own.
    own: Ints
    # First member, members, first key, end, and which of each member's parts it yields.
    shared: Ints
    members: Ints  # sequence, and its first part


def cut(kv_counts: Ints, groups: Sequence[SharedPrefix], budget: Budget) -> Pieces:
    shared, members = _cut_shared(groups, budget)
    skipped_keys, shared_parts = np.zeros((2, len(kv_counts)), np.int64)
    skipped_keys[members[:, 0]], shared_parts[members[:, 0]] = members[:, 1:].T

    lengths = kv_counts - skipped_keys
    counts, owners, indices, firsts, ends = _cut_evenly(
        lengths, budget.own_pieces, budget.least_own_keys
    )
    part_counts = shared_parts + counts
    first_parts = part_counts.cumsum() - part_counts
    own = _table(
        owners,
        skipped_keys[owners] + firsts,
        np.where(indices == counts[owners] - 1, OPEN_END, skipped_keys[owners] + ends),
        (first_parts + shared_parts)[owners] + indices,
        first_parts[owners],
        part_counts[owners],
        counts[owners],
    )
    longest_first = np.argsort((firsts - ends) // KEY_STEP, kind="stable")
    return Pieces(
        own[longest_first], shared, np.column_stack([members[:, 0], first_parts[members[:, 0]]])
    )


def _cut_shared(groups: Sequence[SharedPrefix], budget: Budget) -> tuple[Ints, Ints]:
    """The pieces, and each member's sequence, shared keys and shared parts."""
    sizes = np.array([len(group.members) for group in groups], np.int64)
    lengths = np.array([group.token_count for group in groups], np.int64)
    # A crew is as many of a group's members as one program can serve.
    crew_counts = -(-sizes // budget.members_per_piece)
    if not groups or ((sizes - crew_counts) * lengths).sum() < budget.least_saved_keys:
        return np.empty((0, PIECE_FIELDS), np.int64), np.empty((0, 3), np.int64)
    crew_groups, crew_indices = _spread(crew_counts)
    crew_sizes = np.minimum(
        sizes[crew_groups] - crew_indices * budget.members_per_piece, budget.members_per_piece
    )
    crew_lengths = lengths[crew_groups]
    counts, crews, indices, firsts, ends = _cut_evenly(
        crew_lengths, budget.shared_pieces, budget.least_shared_keys
    )
    first_members = crew_sizes.cumsum() - crew_sizes
    sequences = np.concatenate([group.members for group in groups])
    return (
        _table(first_members[crews], crew_sizes[crews], firsts, ends, indices),
        np.column_stack([sequences, crew_lengths.repeat(crew_sizes), counts.repeat(crew_sizes)]),
    )


def _cut_evenly(lengths: Ints, pieces: int, least_keys: int) -> tuple[Ints, Ints, Ints, Ints, Ints]:
    """Each run's number of pieces; then each piece's run, index in it, first key and end.

    There are at most `pieces` more pieces than runs.
    """
    shares = lengths * pieces // max(int(lengths.sum()), 1)
    wanted = np.maximum(np.minimum(shares, -(-lengths // least_keys)), 1)
    sizes = -(-lengths // (wanted * KEY_STEP)) * KEY_STEP
    counts = -(-lengths // sizes)
    runs, indices = _spread(counts)
    firsts = indices * sizes[runs]
    return counts, runs, indices, firsts, np.minimum(firsts + sizes[runs], lengths[runs])


def _spread(counts: Ints) -> tuple[Ints, Ints]:
    """For each of the counted items, its owner and its index within that."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _table(*columns: Ints) -> Ints:
    table = np.zeros((len(columns[0]), PIECE_FIELDS), np.int64)
    table[:, : len(columns)] = np.column_stack(columns)
    return table
