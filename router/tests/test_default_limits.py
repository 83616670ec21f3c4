"""The limits that the shards are asked to warm up for."""

import pytest

from outrider_proto import generate_pb2 as pb
from outrider_router.shard_client.limits import final_limits, warmup_request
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


@pytest.mark.parametrize(("limit", "row_tokens"), [(100, 104), (254, 256), (None, 256)])
def test_rows_have_room_for_drafts_beyond_the_length_limit(limit, row_tokens):
    groups = [pb.CacheGroup(kind="KIND_FULL", page_tokens=16)]
    info = pb.InfoResponse(max_positions=256, cache_groups=groups, draft_tokens=4)
    config = OutriderConfig.of(max_total_tokens=limit)
    request = warmup_request(config, info, 2**60)
    limits = final_limits(config, info, request, pb.WarmupResponse(page_counts=[99]))
    assert (request.max_total_tokens, limits.max_total_tokens) == (row_tokens, limit or 256)
