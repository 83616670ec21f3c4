"""Sliding windows lie in the full layers' memory, and the model matches as runs change hands."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from checkpoints import save_random
from outrider_runtime.config import OutriderConfig
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.kv_cache.pool import KVCachePool
from outrider_shard.kv_cache.sizing import CacheSizer, page_bytes
from outrider_shard.layers.cache_spec import AttentionCacheSpec, LayerCache, StateCacheSpec
from outrider_shard.loader.model_loader import load_model
from outrider_shard.models.model import ModelTraits
from overlaying import (
    agreed_sizes,
    assert_match_as_the_memory_changes_sides,
    assert_match_on_two_shards,
    page_sizes,
    warmed_up_driver,
)
from tiny_configs import CONFIGS

FULL, STATE = AttentionCacheSpec(4, 2, 64, 0.125), StateCacheSpec(2, 4, 32, 32)
WINDOW, NARROW, CPU = FULL._replace(window=1024), FULL._replace(window=20), torch.device("cpu")
TRAITS = ModelTraits(9, 1 << 18, [WINDOW, FULL])


def kv(spec, width, dtype=torch.bfloat16):
    return LayerCache(spec, None, lambda pages: (2, pages, 16, width), dtype, CPU)


def gemma_26b(blocks=5):
    return [*[kv(WINDOW, 2048)] * 5, kv(FULL, 1024)] * blocks


@pytest.mark.parametrize("caches", [gemma_26b(), [kv(WINDOW, 512), kv(FULL, 512)] * 18])
def test_either_kind_can_have_nearly_all_of_the_memory(caches):
    budget = 22 * 10**9
    pool = agreed_sizes(TRAITS, [(budget, caches)])
    for count, size in zip(pool.page_counts, page_sizes(TRAITS, caches), strict=True):
        assert 0.98 * budget < count * size < budget


def test_stages_of_different_sizes_agree_on_runs_that_fit_them_all():
    ranks = [(9 << 30, gemma_26b(2)), (14 << 30, gemma_26b(4)[:-5]), (5 << 30, gemma_26b(1)[-1:])]
    full, window = agreed_sizes(TRAITS, ranks).shared.groups
    assert 2 * window.stride == full.stride
    assert 6 * len(window.first_pages) == window.stride  # 16 layers lie in 3


@pytest.mark.parametrize(
    "other",
    [
        [kv(WINDOW, 2048)],  # nothing to lie in
        [kv(WINDOW, 1024), kv(FULL, 1024)],  # another proportion
        [*gemma_26b(), kv(WINDOW, 2048, torch.float8_e4m3fn)],
    ],
)
def test_the_split_is_fixed_if_one_rank_cannot_share(other):
    assert agreed_sizes(TRAITS, [(9 << 30, gemma_26b()), (9 << 30, other)]).shared is None


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(
    layers=st.lists(
        st.tuples(st.integers(1, 5), st.sampled_from([2, 4, 6])), min_size=3, max_size=3
    ),
    states=st.integers(0, 2),
)
def test_no_byte_is_in_two_runs_or_twice_in_a_group(layers, states):
    specs = [FULL, NARROW, NARROW._replace(window=3)]
    caches = [kv(spec, w) for spec, (n, w) in zip(specs, layers, strict=True) for _ in range(n)]
    caches += [LayerCache(STATE, None, lambda slots: (slots, 2, 40), torch.float, CPU)] * states
    traits = ModelTraits(9, 1 << 18, [cache.spec for cache in caches])
    sizes = page_sizes(traits, caches)
    pool = agreed_sizes(traits, [(400 * sizes[0], caches)])
    assume(pool.shared)
    memory = KVCachePool(caches, traits.cache_group_ids, pool.scratch_pages, pool.shared)
    (whole,), full = memory.blocks[0], pool.shared.groups[0]
    for group, layout in enumerate(pool.shared.groups):
        own = [
            c
            for c, one in zip(memory.layers, caches, strict=True)
            if traits.cache_group_ids[one.spec] == group
        ]
        for run in (0, 1, pool.shared.run_count - 1):
            pages = [page + run * layout.stride for page in layout.first_pages]
            whole.zero_()
            for cache in own:
                by_page = cache if cache.dtype == torch.float else cache.transpose(0, 1)
                by_page.view(torch.uint8)[pages] = 1
            assert whole.count_nonzero() == len(pages) * sizes[group]
            assert (
                whole[:, run * full.stride :][:, : full.stride].count_nonzero()
                == whole.count_nonzero()
            )
            assert (
                sum(block[:, pages].count_nonzero() for block in memory.blocks[group])
                == whole.count_nonzero()
            )
    whole.zero_()
    for blocks, scratch in zip(memory.blocks, pool.scratch_pages, strict=True):
        for block in blocks:
            block[:, scratch] = 1
    assert whole[:, pool.shared.run_count * full.stride :].count_nonzero() == sum(sizes)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("uneven", {"host_cache_gib": 0.01}),
        pytest.param("uneven", {"speculate": 2}, marks=pytest.mark.slow),
        pytest.param("tiny-gemma4-small", {}, marks=pytest.mark.slow),
        pytest.param("tiny-gpt-oss", {}, marks=pytest.mark.slow),
        pytest.param("tiny-llama4", {}, marks=pytest.mark.slow),
    ],
)
def test_a_model_matches_while_the_memory_changes_sides(
    tmp_path, device, monkeypatch, name, options
):
    layers = [f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "full")]
    changes = {"layer_types": layers, "num_hidden_layers": len(layers)}
    monkeypatch.setitem(CONFIGS, "uneven", CONFIGS["tiny-cohere2"] | changes)
    folder = save_random(name, tmp_path / "model")
    config = OutriderConfig.of(**{"dtype": "float32", "cuda_graphs": (2, 4)} | options)
    model = load_model(folder, config, ParallelState(), device)
    full, window, *_ = page_bytes(model)
    budget, pool_sizes = 24 * full * (1 + -(-window // full)), CacheSizer.pool_sizes
    monkeypatch.setattr(
        CacheSizer, "pool_sizes", lambda self, _, *more: pool_sizes(self, budget, *more)
    )
    driver = warmed_up_driver(model, config)
    assert_match_as_the_memory_changes_sides(folder, driver)
    assert bool(driver.loaded_pages) == ("host_cache_gib" in options)


@pytest.mark.slow
@pytest.mark.parametrize("stages", [1, 2])
def test_it_matches_on_two_shards(tmp_path, monkeypatch, stages):
    layers = [f"{kind}_attention" for kind in ("sliding", "full", "sliding") * 2]
    changes = {"layer_types": layers, "num_hidden_layers": len(layers)}
    monkeypatch.setitem(CONFIGS, "deeper", CONFIGS["tiny-cohere2"] | changes)
    folder = save_random("deeper", tmp_path / "model")
    assert_match_on_two_shards(folder, stages, runs=24, run_pages=3, min_runs=3)
