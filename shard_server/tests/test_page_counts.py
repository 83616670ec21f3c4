"""How a budget is divided among the cache groups."""

from operator import mul

from hypothesis import given, settings
from hypothesis import strategies as st

from outrider_proto import generate_pb2 as pb
from outrider_shard.kv_cache.sizing import CacheSizer, host_page_counts
from outrider_shard.layers.cache_spec import AttentionCacheSpec, StateCacheSpec, pages_for
from outrider_shard.models.model import ModelTraits

BYTES = st.integers(1, 1 << 26)
FULL, STATE = AttentionCacheSpec(4, 2, 64, 0.125), StateCacheSpec(2, 4, 32, 32)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    budget=st.integers(-1 << 30, 1 << 36),
    sizes=st.tuples(st.just(0) | BYTES, BYTES),
    window=st.none() | st.integers(1, 8192),
    longest=st.integers(2, 1 << 17),
    cap=st.none() | st.integers(1, 1 << 20),
)
def test_the_counts_fit_and_let_a_lone_row_run(budget, sizes, window, longest, cap):
    traits = ModelTraits(9, longest, [FULL, FULL._replace(window=window) if window else STATE])
    sizes = sizes if window else (sizes[0] or 1, sizes[1])
    limits = pb.WarmupRequest(max_rows=8, max_total_tokens=longest, max_cache_tokens=cap)
    sizer = CacheSizer(traits, sizes, limits)
    full, second = counts = sizer.page_counts(budget)
    if min(counts) >= 1:
        assert sum(map(mul, counts, sizes)) <= budget
        assert full <= pages_for(cap or 2**32)
        assert second >= (min(pages_for(window) + 3, full) if window else 3)
    full, second = sizer.page_counts(sizer.cpu_budget())
    assert second >= 1
    assert full >= pages_for(cap or longest)


def test_the_longest_row_gets_its_pages_from_up_to_half_of_the_budget():
    """Gemma 3 27B: 10 layers see all tokens, and 52 a window."""
    traits, sizes = (
        ModelTraits(9, 1 << 17, [FULL._replace(window=1024), FULL]),
        (10 << 17, 52 << 17),
    )
    limits = pb.WarmupRequest(max_rows=8, max_total_tokens=1 << 17)
    assert CacheSizer(traits, sizes, limits).page_counts(20 << 30)[0] == pages_for(1 << 17)
    assert CacheSizer(traits, sizes, limits).page_counts(10 << 30)[0] == pages_for(1 << 16)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    budget=st.integers(-1 << 30, 1 << 36),
    groups=st.lists(
        st.tuples(st.sampled_from(["full", "state"]) | st.integers(1, 8192), BYTES), max_size=5
    ),
    longest=st.integers(2, 1 << 17),
)
def test_any_groups_fit_and_let_a_lone_row_run(budget, groups, longest):
    """Each group is a full one, a state or a window's size, with the bytes of its page."""
    bytes_by_spec = {
        STATE._replace(key_dim=width)
        if kind == "state"
        else FULL._replace(head_dim=width, window=None if kind == "full" else kind): size
        for width, (kind, size) in enumerate(groups, 1)
    }
    traits = ModelTraits(9, longest, list(bytes_by_spec))
    sizes = [0] * len(traits.cache_groups)
    for spec, group in traits.cache_group_ids.items():
        sizes[group] = bytes_by_spec[spec]
    sizer = CacheSizer(traits, sizes, pb.WarmupRequest(max_rows=8, max_total_tokens=longest))
    assert min(on_cpu := sizer.page_counts(sizer.cpu_budget())) >= 1
    assert on_cpu[0] >= pages_for(longest)
    if min(counts := sizer.page_counts(budget)) < 1:
        return
    assert sum(map(mul, counts, sizes)) <= budget
    on_host = host_page_counts(1 << 30, traits.cache_groups, counts, sizes)
    assert sum(map(mul, on_host, sizes)) <= 1 << 30
    for group, count, host_count in zip(traits.cache_groups, counts, on_host, strict=True):
        if group.kind == group.KIND_FULL:
            assert (count, host_count) == (counts[0], on_host[0])
        elif group.kind == group.KIND_WINDOW:
            assert count >= min(pages_for(group.window_tokens) + 3, counts[0])
        else:
            assert count >= 3


def test_a_cap_on_tokens_leaves_half_of_the_host_cache_to_pages():
    traits, sizes = ModelTraits(9, 1024, [FULL, STATE]), [1 << 19, 1 << 25]
    limits = pb.WarmupRequest(max_rows=128, max_total_tokens=1024, max_cache_tokens=4096)
    counts = CacheSizer(traits, sizes, limits).page_counts(1 << 36)
    assert host_page_counts(1 << 34, traits.cache_groups, counts, sizes) == [1 << 14, 1 << 8]


def test_a_model_with_only_states_gets_no_more_pages_than_its_rows_can_use():
    limits = pb.WarmupRequest(max_rows=8, max_total_tokens=1024)
    sizer = CacheSizer(ModelTraits(9, 1024, [STATE]), [0, 1 << 20], limits)
    assert sizer.page_counts(8 << 30)[0] == 8 * pages_for(1024)


def test_a_model_with_only_states_has_the_whole_budget_for_them_and_few_page_ids():
    traits, sizes = ModelTraits(9, 1 << 17, [STATE]), [0, 1 << 27]
    limits = pb.WarmupRequest(max_rows=1024, max_total_tokens=1 << 17)
    counts = CacheSizer(traits, sizes, limits).page_counts(64 << 30)
    assert counts == [1 << 19, 511]
    assert host_page_counts(1 << 40, traits.cache_groups, counts, sizes) == [1 << 21, 1 << 13]
