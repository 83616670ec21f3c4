"""A prefill's tasks: their order, their KV splits, and the merged result."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from test_attention import check, spec_of

pytest.importorskip("triton")
from outrider_kernels.attention.flashdecoding import FlashDecodingBackend, prefill, tiles
from outrider_kernels.attention.flashdecoding.prefill import planning

SPEC = spec_of((32, 8, 128), torch.bfloat16, torch.device("cpu"))


def tasks_of(lengths, spec=SPEC, kind=planning.PrefillPlanner):
    """On an H100's 132 SMs. `lengths` has each sequence's computed tokens and its queries."""
    planner = kind(spec, 128, spec.kv_heads, 132)
    counts = np.array([count for _, count in lengths])
    plan = planner.plan(counts, np.sum(lengths, 1))
    assert plan.partial_count <= planner.max_partials
    assert len(plan.table) <= planner.max_table_size(counts.sum())
    return plan.table[planning.HEADER_FIELDS :].reshape(-1, planning.TASK_FIELDS)[: plan.task_count]


@pytest.mark.parametrize("kind", [planning.PrefillPlanner, planning.SegmentPlanner])
def test_every_block_has_all_its_splits_and_each_split_its_own_partial(kind):
    random = np.random.default_rng(0)
    for _ in range(200):
        size = (random.integers(1, 9), 2)
        lengths = (2 ** random.uniform(-1, (17, 11), size)).astype(int)
        lengths[0, 1] += 1
        tasks = tasks_of(lengths, kind=kind)
        blocks = {}
        for sequence, first_row, split, splits, partial in tasks.tolist():
            blocks.setdefault((sequence, first_row, splits, partial - split), []).append(split)
        assert all(sorted(seen) == list(range(block[2])) for block, seen in blocks.items())
        assert sorted(block[:2] for block in blocks) == [
            (sequence, first_row)
            for sequence, (_, count) in enumerate(lengths)
            for first_row in range(0, 4 * count, 128)
        ]
        partials = tasks[tasks[:, 3] > 1, 4]
        assert sorted(partials) == list(range(len(partials)))


def test_no_block_is_lost_with_more_queries_than_keys():
    spec = spec_of((20, 20, 64), torch.bfloat16, torch.device("cpu"))
    tasks = tasks_of([(2791, 151), (-1, 2), (-1415, 1418)], spec, planning.SegmentPlanner)
    assert (tasks[:, 2] == 0).sum() == 2 + 1 + 12


def test_the_longest_tasks_come_first():
    assert tasks_of([(0, 64), (500, 32)])[:, :2].tolist() == [[1, 0], [0, 128], [0, 0]]


def test_keys_are_split_only_where_that_fills_the_gpu():
    assert len(tasks_of([(30_000, 32)])) == 16
    assert len(tasks_of([(30_000, 32)], replace(SPEC, invariant=True))) == 1
    assert len(tasks_of([(30_000, 32)], kind=planning.SegmentPlanner)) > 50
    assert len(tasks_of([(30_000, 32)], replace(SPEC, window=1024))) == 1
    assert tasks_of([(0, 2048)] * 4)[:, 3].max() == 1


@pytest.mark.parametrize(
    "settings", [{"has_sinks": True}, {"window": 2100}, {"window": 2100, "chunked": True}]
)
@pytest.mark.parametrize("graph_tokens", [None, 32])
def test_splits_merge_to_the_same_result(settings, graph_tokens, device, fast_paths, monkeypatch):
    monkeypatch.setattr(tiles, "multiprocessors", lambda _: 8)
    spec = replace(spec_of((3, 1, 64), torch.float16, device), max_row_pages=140, **settings)
    attention = FlashDecodingBackend(spec, fast_paths).prefill(graph_tokens)
    merges, merge = [], prefill.merge_prefill.run
    monkeypatch.setattr(
        prefill.merge_prefill,
        "run",
        lambda plan, *args, **kwargs: merges.append(int(plan[1])) or merge(plan, *args, **kwargs),
    )
    check(attention, spec, [(0, 3), (2090, 20)])
    assert merges == [1]


def test_a_head_of_512_is_summed_in_two_halves(device):
    spec = spec_of((2, 1, 512), torch.float16, device)
    attention = prefill.Prefill(spec, None, tiles.AttentionTiling(64, 32, 4, 3))
    check(attention, spec, [(40, 5)])
