"""How a budget is shared out among the cache groups."""

from operator import mul

from hypothesis import given, settings
from hypothesis import strategies as st

from outrider_proto import generate_pb2 as pb
from outrider_shard.kv_cache.sizing import CacheSizer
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
    asked = pb.WarmupRequest(max_rows=8, max_total_tokens=longest, max_cache_tokens=cap)
    sizer = CacheSizer(traits, sizes, asked)
    full, side = counts = sizer.page_counts(budget)
    if min(counts) >= 1:
        assert sum(map(mul, counts, sizes)) <= budget
        assert full <= pages_for(cap or 2**32)
        assert side >= (min(pages_for(window) + 3, full) if window else 3)
    full, side = sizer.page_counts(sizer.cpu_budget())
    assert side >= 1
    assert full >= pages_for(cap or longest)


def test_the_longest_row_gets_its_pages_from_up_to_half_of_the_budget():
    """Gemma 3 27B: 10 layers see all tokens, and 52 a window."""
    traits, sizes = (
        ModelTraits(9, 1 << 17, [FULL._replace(window=1024), FULL]),
        (10 << 17, 52 << 17),
    )
    asked = pb.WarmupRequest(max_rows=8, max_total_tokens=1 << 17)
    assert CacheSizer(traits, sizes, asked).page_counts(20 << 30)[0] == pages_for(1 << 17)
    assert CacheSizer(traits, sizes, asked).page_counts(10 << 30)[0] == pages_for(1 << 16)
