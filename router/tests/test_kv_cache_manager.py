"""The KV cache manager on its own: prefix caching, eviction, and allocation in several groups."""

import pytest

from driving import Driver, state_group, window_group
from outrider_router.kv_cache.radix_tree import pack


def new_manager(page_count, page_tokens, *extra_groups):
    return Driver(None, page_count, page_tokens=page_tokens, extra_groups=extra_groups).kv_cache


def available(manager):
    return [manager.available_pages, *(pool.available for pool in manager.bounded_pools)]


def cache(manager, tokens):
    manager.free(manager.allocate(pack(tokens)), pack(tokens), len(tokens))


def test_allocated_pages_are_never_evicted():
    manager = new_manager(page_count=2, page_tokens=2)
    tokens = pack([1, 2, 3, 4])
    held = manager.allocate(tokens)
    manager.cache(held, tokens, 4)
    assert manager.allocate(pack([7, 8])) is None

    manager.free(held, tokens, 4)
    assert manager.allocate(pack([7, 8])) is not None


def test_only_whole_pages_of_a_common_beginning_are_shared():
    manager = new_manager(page_count=16, page_tokens=2)
    cache(manager, list(range(15)))
    for common in range(16):
        assert manager.cached_tokens(pack([*range(common), 99, 99])) == min(common // 2 * 2, 14)
    assert manager.cached_tokens(pack(list(range(2, 15)))) == 0


def test_eviction_takes_the_end_of_the_least_recently_used_run():
    manager = new_manager(page_count=6, page_tokens=1)
    cache(manager, [1, 2, 3])
    cache(manager, [4, 5])
    cache(manager, [1, 2, 3])
    cache(manager, [7, 8])
    assert [manager.cached_tokens(pack(run)) for run in ([1, 2, 3], [4, 5], [7, 8])] == [3, 1, 2]


def test_a_common_beginning_outlives_its_branches():
    manager = new_manager(page_count=4, page_tokens=1)
    cache(manager, [1, 2, 3])
    cache(manager, [1, 2, 4])
    cache(manager, [8, 9])
    assert [manager.cached_tokens(pack(run)) for run in ([1, 2, 3], [1, 2, 4])] == [2, 2]


def test_a_refused_allocation_holds_nothing():
    manager = new_manager(page_count=4, page_tokens=1)
    cache(manager, [1, 2, 3])
    assert manager.allocate(pack([1, 2, 5, 6]), spare_pages=1) is None
    assert manager.available_pages == 4
    assert manager.cached_tokens(pack([1, 2, 3])) == 3


@pytest.mark.parametrize("smallest", range(4))
def test_an_allocation_that_fails_in_one_group_takes_nothing_in_the_others(smallest):
    full, narrow, state, wide = (1 if group == smallest else 9 for group in range(4))
    manager = new_manager(
        full, 2, window_group(2, narrow), state_group(state), window_group(4, wide)
    )
    assert manager.allocate(pack([1, 2])) is not None
    before = available(manager)
    assert manager.allocate(pack([3, 4])) is None
    assert available(manager) == before


@pytest.mark.parametrize("smallest", range(3))
def test_so_does_a_page_that_cannot_be_appended(smallest):
    full, narrow, wide = (1 if group == smallest else 9 for group in range(3))
    manager = new_manager(full, 2, window_group(4, narrow), window_group(6, wide))
    allocation = manager.allocate(pack([1, 2]))
    before = available(manager)
    assert not manager.append_page(allocation, 2)
    assert available(manager) == before


def test_a_chunk_ends_where_the_smallest_group_does_and_no_group_takes_more():
    manager = new_manager(20, 2, window_group(4, 9), window_group(4, 3))
    allocation = manager.allocate(pack(list(range(20))))
    assert manager.extend(allocation, 0, 20) == 6
    assert available(manager) == [10, 6, 0]
