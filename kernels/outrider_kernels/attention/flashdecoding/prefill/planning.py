"""Plans a prefill's work on the host: blocks of query rows, and KV splits if those are too few.

A query row is one query head of one token. A task is one block of a sequence's rows with one split
of its keys. It has a run for each KV head, or two if each sums half of the values' columns. A split
task leaves a partial, which is merged later. Splits are fractions of the keys, whose number the
kernels read on the device.
"""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from outrider_kernels.attention.base import AttentionSpec, Ints
from outrider_kernels.attention.flashdecoding import segments

HEADER_FIELDS = 2  # the number of tasks, and of merges
TASK_FIELDS = 5  # sequence, first query row, split, number of splits, partial

_MAX_SPLITS = 32
_MIN_SPLIT_KEYS = 512
_MAX_UNSPLIT_WINDOW = 2048  # splits would save less than their merge kernel costs every graph
# Overheads, in keys that would take as long.
_TASK_COST, _PARTIAL_COST, _MERGE_COST = 128, 128, 256


class PrefillPlan(NamedTuple):
    """The table that the kernels read: its header, the tasks, and each split block's first task."""

    table: npt.NDArray[np.int32]
    task_count: int
    partial_count: int


class PrefillPlanner:
    """Orders tasks longest first, and splits them where that shortens the busiest program."""

    def __init__(self, spec: AttentionSpec, block_m: int, runs: int, programs: int) -> None:
        """Each task is run `runs` times, and `programs` run at once."""
        self._spec = spec
        self._group = spec.query_heads // spec.kv_heads
        self._block_m = block_m
        self._runs = runs
        self._programs = programs
        is_short = spec.window is not None and spec.window <= _MAX_UNSPLIT_WINDOW
        self.max_partials = 0 if is_short else self._split_waves() * programs // runs

    def max_table_size(self, tokens: int) -> int:
        blocks = tokens * self._group // self._block_m + tokens  # a sequence may end a block early
        return HEADER_FIELDS + TASK_FIELDS * (blocks + self.max_partials)

    def plan(self, query_counts: Ints, kv_counts: Ints) -> PrefillPlan:
        sequences, blocks = _enumerate(-(-query_counts * self._group // self._block_m))
        first_rows, computed = blocks * self._block_m, (kv_counts - query_counts)[sequences]
        first_keys = self._spec.first_visible(computed + first_rows // self._group)
        ends = computed - (-(first_rows + self._block_m) // self._group)
        # At least one, since in cross-attention a sequence may have more queries than keys.
        keys = np.maximum(np.minimum(ends, kv_counts[sequences]) - first_keys, 1)
        splits = self._choose_splits(keys)

        of_block, split = _enumerate(splits)
        is_partial = splits[of_block] > 1
        columns = (sequences[of_block], first_rows[of_block], split, splits[of_block])
        tasks = np.stack([*columns, is_partial.cumsum() - 1], 1)
        merges = tasks[is_partial & (split == 0)]
        # Stable, so that neighbours, which read the same keys, stay together.
        tasks = tasks[np.argsort(-self._task_keys(keys, splits), kind="stable")]
        table = np.concatenate([[len(tasks), len(merges)], tasks.ravel(), merges.ravel()])
        return PrefillPlan(table.astype(np.int32), len(tasks), int(is_partial.sum()))

    def _choose_splits(self, keys: Ints) -> Ints:
        best = np.ones_like(keys)
        if not self.max_partials or keys.max(initial=0) < 2 * _MIN_SPLIT_KEYS:
            return best
        share = int((keys + _TASK_COST).sum()) * self._runs // self._programs + 1
        least = self._duration(keys, best)
        if least < 1.1 * share + _MERGE_COST:
            return best
        # Either cut long blocks down to a program's share, or spread out the last, partial wave.
        in_full_waves = len(keys) * self._runs // self._programs * self._programs // self._runs
        is_last = np.argsort(np.argsort(-keys, kind="stable")) >= in_full_waves
        cuts = [(keys + _TASK_COST) * parts // share for parts in (1, 2)]
        for wanted in (*cuts, *(is_last * count for count in (2, 3, 4))):
            splits = self._splits_for(keys, wanted)
            if 0 < splits[splits > 1].sum() <= self.max_partials:
                duration = self._duration(keys, splits) + _MERGE_COST
                if duration < least:
                    best, least = splits, duration
        return best

    def _duration(self, keys: Ints, splits: Ints) -> int:
        """Of the busiest program, when tasks are dealt out back and forth, longest first."""
        overheads = _TASK_COST + _PARTIAL_COST * (splits > 1)
        costs = self._task_keys(keys, splits) + overheads.repeat(splits)
        costs = np.sort(costs)[::-1].repeat(self._runs)
        rounds = np.zeros((len(costs) // (2 * self._programs) + 1, 2, self._programs), np.int64)
        rounds.ravel()[: len(costs)] = costs
        forth, back = rounds.sum(0)
        return int((forth + back[::-1]).max())

    def _split_waves(self) -> int:
        """How many split tasks a program may get. Such splits would break batch invariance."""
        return 0 if self._spec.invariant else 2

    def _splits_for(self, keys: Ints, parts: Ints) -> Ints:
        """So that no task has much more than one of so many `parts` of its block's keys."""
        return np.minimum(parts, keys // _MIN_SPLIT_KEYS).clip(1, _MAX_SPLITS)

    def _task_keys(self, keys: Ints, splits: Ints) -> Ints:
        return (keys // splits).repeat(splits)


class SegmentPlanner(PrefillPlanner):
    """Batch-invariant: a block's last segments are a task each, and split 0 has all before them."""

    def _split_waves(self) -> int:
        return 8

    def _splits_for(self, keys: Ints, parts: Ints) -> Ints:
        trailing = (keys - keys // np.maximum(parts, 1)) // segments.SEGMENT_KEYS
        most = self.max_partials // max(int(np.count_nonzero(trailing)), 1)
        splits: Ints = np.minimum(1 + trailing, max(most, 1))
        return splits

    def _task_keys(self, keys: Ints, splits: Ints) -> Ints:
        task_keys = np.full(splits.sum(), segments.SEGMENT_KEYS)
        task_keys[splits.cumsum() - splits] = keys - (splits - 1) * segments.SEGMENT_KEYS
        return task_keys


def _enumerate(counts: Ints) -> tuple[Ints, Ints]:
    """Every pair (i, j) with j < counts[i], as two arrays."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
