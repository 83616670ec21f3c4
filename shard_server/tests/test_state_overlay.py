"""Recurrent states lie in the KV cache's memory, and the model matches as the boundary moves."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints import save_random
from outrider_proto import generate_pb2 as pb
from outrider_runtime.config import OutriderConfig
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.kv_cache.overlay import StateOverlay, overlays_for
from outrider_shard.kv_cache.pool import KVCachePool
from outrider_shard.kv_cache.sizing import CacheSizer, page_bytes
from outrider_shard.layers.cache_spec import AttentionCacheSpec, LayerCache, StateCacheSpec
from outrider_shard.loader.model_loader import load_model
from outrider_shard.models.model import ModelTraits
from overlaying import (
    agreed_sizes,
    assert_match_as_the_memory_changes_sides,
    assert_match_on_two_shards,
    warmed_up_driver,
)
from tiny_configs import CONFIGS

FULL, STATE = AttentionCacheSpec(4, 2, 64, 0.125), StateCacheSpec(2, 4, 32, 32)
TRAITS, CPU = ModelTraits(9, 1 << 18, [STATE, FULL]), torch.device("cpu")


def kv(width, dtype=torch.bfloat16):
    return LayerCache(FULL, None, lambda pages: (2, pages, 16, width), dtype, CPU)


def state(size, dtype=torch.float32):
    return LayerCache(STATE, None, lambda slots: (slots, 2, size // 2), dtype, CPU)


def sizes_of(caches):
    return [sum(c.page_bytes for c in caches if c.spec == spec) for spec in (FULL, STATE)]


def sizes_on_ranks(ranks, **limits):
    return agreed_sizes(TRAITS, ranks, **limits)


def qwen_35b(blocks=10):
    return [*[state(32 * 17536)] * 3, kv(512)] * blocks


def test_either_kind_can_have_nearly_all_of_the_memory():
    budget, caches = 38 * 10**9, qwen_35b()
    pool = sizes_on_ranks([(budget, caches)])
    for count, size in zip(pool.page_counts, sizes_of(caches), strict=True):
        assert 0.98 * budget < count * size < budget
    assert pool.describe(TRAITS.cache_groups, sizes_of(caches)) == (
        "1832576 tokens or 558 recurrent states (35.3 GiB)"
    )


def test_ranks_of_different_sizes_agree_on_runs_that_fit_them_all():
    ranks = [
        (20 << 30, qwen_35b(5)[:-1]),
        (30 << 30, [kv(512), *qwen_35b(5)]),
        (9 << 30, [kv(512)]),
    ]
    pool = sizes_on_ranks(ranks)
    for budget, caches in ranks:
        assert pool.shared.groups[0].stride >= StateOverlay(caches, STATE).min_run_pages
        assert (pool.scratch_pages[0] + 1) * sizes_of(caches)[0] <= budget


def test_the_split_is_fixed_if_a_stage_has_only_states():
    assert sizes_on_ranks([(9 << 30, qwen_35b()), (9 << 30, [state(64)])]).shared is None


def test_a_cap_on_tokens_holds_and_leaves_the_rest_to_states():
    ample, short = (
        sizes_on_ranks([(gib << 30, qwen_35b())], max_cache_tokens=16_000) for gib in (200, 20)
    )
    assert (ample.page_counts, ample.shared) == ([1000, 768], None)
    assert short.page_counts[0] == 1000
    assert short.page_counts[1] > 300


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    pages=st.lists(
        st.builds(kv, st.sampled_from([8, 24]), st.sampled_from([torch.float8_e4m3fn, torch.half])),
        min_size=1,
        max_size=3,
    ),
    states=st.lists(
        st.builds(
            state, st.sampled_from([6, 200, 1000]), st.sampled_from([torch.half, torch.float])
        ),
        max_size=7,
    ),
    more_pages=st.integers(0, 3),
)
def test_no_byte_is_in_two_states_or_in_a_page_of_another_run(pages, states, more_pages):
    indexer = LayerCache(FULL, None, lambda count: (count, 20, 8), torch.half, CPU)
    caches, runs = [*states, *pages, indexer], 3
    run_pages = StateOverlay(caches, STATE).min_run_pages + more_pages
    counts = [runs * run_pages - 1, 2 * runs - 1]
    shared = pb.SharedPool(groups=[pb.RunLayout(stride=run_pages)])
    pool = KVCachePool(caches, TRAITS.cache_group_ids, counts, shared)
    assert [layer.shape for layer in pool.layers[: len(states)]] == [s.shape(6) for s in states]
    page_blocks, state_blocks = pool.blocks
    for run in range(runs):
        for block in page_blocks:
            block.zero_()
        for block in state_blocks:
            block[:, run] += 1
            block[:, run + runs] += 1
        by_page = sum((block == 1).sum((0, 2)) for block in page_blocks)
        assert by_page[run * run_pages :][: run_pages - 1].sum() == 2 * sizes_of(caches)[1]


@pytest.mark.parametrize(
    ("name", "host_cache_gib"),
    [
        ("tiny-qwen3.5", 0.01),
        pytest.param("tiny-qwen3.5", None, marks=pytest.mark.slow),
        pytest.param("tiny-qwen4", 0.01, marks=pytest.mark.slow),
    ],
)
def test_a_hybrid_matches_while_the_memory_changes_sides(
    checkpoint, device, monkeypatch, name, host_cache_gib
):
    folder = checkpoint(name)
    config = OutriderConfig.of(dtype="float32", cuda_graphs=(2, 4), host_cache_gib=host_cache_gib)
    model = load_model(folder, config, ParallelState(), device)
    (overlay,) = overlays_for(model.decoder.caches, model.traits.cache_group_ids).values()
    run_pages = overlay.min_run_pages = max(overlay.min_run_pages, 10)  # as for another rank
    budget = 11 * run_pages * page_bytes(model)[0]
    pool_sizes = CacheSizer.pool_sizes
    monkeypatch.setattr(
        CacheSizer, "pool_sizes", lambda self, *_: pool_sizes(self, budget, {1: overlay}, int)
    )
    driver = warmed_up_driver(model, config)
    assert_match_as_the_memory_changes_sides(folder, driver)
    assert bool(driver.loaded_pages) == bool(host_cache_gib)


@pytest.mark.slow
@pytest.mark.parametrize("stages", [1, 2])
def test_it_matches_on_two_shards_of_different_sizes(tmp_path, monkeypatch, stages):
    layers = ["linear_attention"] * 4 + ["full_attention"] * 3 + ["linear_attention"] * 2
    changes = {"layer_types": layers, "num_hidden_layers": len(layers)}
    monkeypatch.setitem(CONFIGS, "uneven", CONFIGS["tiny-qwen3.5"] | changes)
    folder = save_random("uneven", tmp_path / "model")
    assert_match_on_two_shards(folder, stages)
