from outrider_router.kv_cache.manager import KVCacheManager
from outrider_router.kv_cache.radix_tree import pack


def cache(pool, tokens):
    pool.release(pool.allocation(pack(tokens)), pack(tokens), len(tokens))


def test_leased_pages_are_never_evicted():
    pool = KVCacheManager(page_count=2, page_tokens=2)
    tokens = pack([1, 2, 3, 4])
    held = pool.allocation(tokens)
    pool.share(held, tokens, 4)
    assert pool.allocation(pack([7, 8])) is None

    pool.release(held, tokens, 4)
    assert pool.allocation(pack([7, 8])) is not None


def test_only_whole_pages_of_a_common_beginning_are_shared():
    pool = KVCacheManager(page_count=16, page_tokens=2)
    cache(pool, list(range(15)))
    for common in range(16):
        assert pool.cached_tokens(pack([*range(common), 99, 99])) == min(common // 2 * 2, 14)
    assert pool.cached_tokens(pack(list(range(2, 15)))) == 0


def test_eviction_takes_the_end_of_the_least_recently_used_run():
    pool = KVCacheManager(page_count=6, page_tokens=1)
    cache(pool, [1, 2, 3])
    cache(pool, [4, 5])
    cache(pool, [1, 2, 3])
    cache(pool, [7, 8])
    assert [pool.cached_tokens(pack(run)) for run in ([1, 2, 3], [4, 5], [7, 8])] == [3, 1, 2]


def test_a_common_beginning_outlives_its_branches():
    pool = KVCacheManager(page_count=4, page_tokens=1)
    cache(pool, [1, 2, 3])
    cache(pool, [1, 2, 4])
    cache(pool, [8, 9])
    assert [pool.cached_tokens(pack(run)) for run in ([1, 2, 3], [1, 2, 4])] == [2, 2]


def test_a_refused_lease_holds_nothing():
    pool = KVCacheManager(page_count=4, page_tokens=1)
    cache(pool, [1, 2, 3])
    assert pool.allocation(pack([1, 2, 5, 6]), spare_pages=1) is None
    assert pool.available_pages == 4
    assert pool.cached_tokens(pack([1, 2, 3])) == 3
