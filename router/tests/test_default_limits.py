"""The limits that the shards are asked to warm up for."""

import pytest

from outrider_proto import generate_pb2 as pb
from outrider_router.shard_client.limits import warmup_request
from outrider_runtime.config import OutriderConfig, SchedulerConfig

SCOUT_CONTEXT = 10_485_760


@pytest.mark.parametrize(
    ("flags", "tokens", "rows"),
    [
        ({}, 1_048_576, 1024),
        ({"max_total_tokens": SCOUT_CONTEXT}, SCOUT_CONTEXT, 102),
        ({"max_total_tokens": SCOUT_CONTEXT, "max_batch_size": 200}, SCOUT_CONTEXT, 200),
    ],
)
def test_a_huge_context_does_not_take_the_memory_for_its_rows_buffers(flags, tokens, rows):
    groups = [pb.CacheGroup(kind="KIND_FULL", page_tokens=16)]
    info = pb.InfoResponse(max_positions=SCOUT_CONTEXT, cache_groups=groups)
    request = warmup_request(OutriderConfig(scheduler=SchedulerConfig(**flags)), info, 2**60)
    assert (request.max_total_tokens, request.max_rows) == (tokens, rows)
