import pytest

from outrider_runtime.errors import StartupError
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.layers.attention import share_heads


@pytest.mark.parametrize(("query_heads", "kv_heads"), [(9, 3), (32, 8), (28, 4), (12, 12), (7, 1)])
def test_every_query_head_is_on_one_rank_together_with_its_kv_head(query_heads, kv_heads):
    for size in range(1, query_heads + 1):
        shares = [
            share_heads(query_heads, kv_heads, ParallelState(rank, size)) for rank in range(size)
        ]
        assert [head for share in shares for head in share.query] == list(range(query_heads))
        for query, kv in shares:
            local_group = len(query) // len(kv)
            paired = [kv[index // local_group] for index in range(len(query))]
            assert paired == [head // (query_heads // kv_heads) for head in query]


def test_more_ranks_than_heads_are_refused():
    with pytest.raises(StartupError, match="9 attention heads cannot be split 10 ways"):
        share_heads(9, 3, ParallelState(0, 10))
