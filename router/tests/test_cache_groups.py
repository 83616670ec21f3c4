"""Any number of cache groups, and changing RoPE, on shards that check every slot they read."""

import random
from contextlib import nullcontext
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from driving import ALWAYS_DRAFTS, FAST_DEVICE, FULL_GROUP, state_group, window_group
from histories import Rig, assert_right, run_history
from multi_group_shard import RopeShard
from outrider_proto import generate_pb2 as pb
from outrider_router.shard_client.limits import warmup_request
from outrider_runtime.config import OutriderConfig
from outrider_runtime.errors import StartupError


def rig_for(kind, size, room, page_tokens, pool_tokens=96, host_pages=0, **options):
    """`kind` names the extra groups, or a RoPE. `size` is the first window, or the RoPE's switch.

    `room` is how many pages the first extra group has to spare; later ones have a few more.
    """
    groups = options["extra_groups"] = []
    for index, name in enumerate(kind.split("+")):
        if name == "window":
            window = size + 5 * index
            groups.append(window_group(window, -(-window // page_tokens) + 3 + room + index % 2))
        elif name == "state":
            groups.append(state_group(3 + room + index))
        elif name == "full":
            groups.append(FULL_GROUP)
    options["host_page_counts"] = [host_pages] * (1 + len(groups)) * bool(host_pages)
    if not groups:
        switch = pb.RopeSwitch(tokens=size, by_prompt=kind == "dynamic")
        options |= {"rope_switch": switch, "new_shard": partial(RopeShard, switch)}
    return Rig(pool_tokens // page_tokens, page_tokens, **options)


SEVERAL = ["window+full+window", "state+window+full+state"]
KINDS = pytest.mark.parametrize("kind", ["window", "state", *SEVERAL, "longrope", "dynamic"])


@KINDS
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**32),
    size=st.integers(1, 20),
    room=st.sampled_from([0, 1, 5, 40]),
    page_tokens=st.sampled_from([1, 2, 4]),
    pool_tokens=st.sampled_from([48, 160]),
    max_rows=st.integers(1, 8),
    max_prefill_tokens=st.integers(1, 24),
    depth=st.integers(1, 5),
    stage_count=st.sampled_from([1, 1, 2, 3]),
    prefix_caching=st.sampled_from([True, True, True, False]),
    costs=st.sampled_from([None, FAST_DEVICE]),
    failure_rate=st.sampled_from([0, 0, 0.02]),
    drafts=st.sampled_from([{}, ALWAYS_DRAFTS]),
    host_pages=st.sampled_from([0, 0, 3, 20, 200]),
)
@pytest.mark.slow
def test_any_history_gives_right_outputs_and_leaks_nothing(
    kind, seed, depth, failure_rate, drafts, **options
):
    run_history(rig_for(kind, **drafts, **options), random.Random(seed), 25, depth, failure_rate)


@pytest.mark.parametrize("kind", ["state", "state+window+full+state"])
@pytest.mark.parametrize("seed", range(5))
def test_a_state_never_holds_a_rejected_draft_or_a_surplus_token(kind, seed):
    draw = random.Random(seed)
    rig = rig_for(
        kind,
        size=5,
        room=draw.choice([1, 5, 40]),
        page_tokens=draw.choice([2, 4]),
        host_pages=draw.choice([0, 20]),
        costs=draw.choice([None, FAST_DEVICE]),
        **ALWAYS_DRAFTS,
    )
    outputs = [r.sink for r in run_history(rig, draw, 40, 2 + seed % 3, failure_rate=0.01)]
    assert 0 < sum(o.accepted for o in outputs) < sum(o.drafted for o in outputs)


@KINDS
def test_prefixes_are_found_again(kind):
    rig = rig_for(kind, size=9, room=40, page_tokens=2, pool_tokens=320)
    requests = run_history(rig, random.Random(0), 200, depth=3, failure_rate=0)
    assert sum(request.sink.cached_tokens or 0 for request in requests) > 100


@KINDS
def test_a_prefix_comes_back_from_host_memory(kind):
    rig = rig_for(kind, size=9, room=4, page_tokens=2, pool_tokens=40, host_pages=100)
    for start, cached in zip([0, 1, 2, 0, 1], [0, 0, 0, 28, 28], strict=True):
        request = rig.add([start] * 30, 3)
        rig.finish_all()
        assert_right(request, 3)
        assert request.sink.cached_tokens == cached


def test_a_prefix_whose_window_was_evicted_is_computed_again_and_then_found():
    rig = rig_for("window", size=5, room=2, page_tokens=2)
    start = [0, 1, 2] * 4
    for ending, cached in (([0] * 20, 0), ([1] * 2, 0), ([2] * 2, 12)):
        request = rig.add(start + ending, 1)
        rig.finish_all()
        assert_right(request, 1)
        assert request.sink.cached_tokens == cached


def test_a_state_is_saved_where_two_prompts_part():
    rig = rig_for("state", size=0, room=9, page_tokens=2)
    for token_id, cached in enumerate([0, 0, 12]):
        request = rig.add([0, 1, 2] * 4 + [token_id] * 9, 1)
        rig.finish_all()
        assert_right(request, 1)
        assert request.sink.cached_tokens == cached


def test_a_waiting_request_starts_once_a_long_prompts_pages_have_left_the_window():
    rig = rig_for("window", size=4, room=8, page_tokens=2, pool_tokens=160)
    long, short = rig.add([0] * 26, 30), rig.add([1] * 4, 2)
    while not short.finished:
        rig.top_up(1), rig.update()
    assert not long.finished


def cached_tokens_of(rig, prompts):
    requests = []
    for prompt in prompts:
        requests.append(rig.add(prompt, 1))
        rig.finish_all()
        assert_right(requests[-1], 1)
    return [request.sink.cached_tokens for request in requests]


@pytest.mark.parametrize("order", [1, -1])
def test_the_hit_is_the_longest_that_every_group_can_resume_from(order):
    prompts = [[0, 1, 2] * 4 + [0] * 9, [0, 1, 2] * 4 + [0] * 5 + [1], [0, 1, 2] * 4 + [1] * 9]
    prompts += [[0, 1, 2] * 4 + [0] * 3 + [2] * 4]
    window, state = window_group(5, 40), state_group(20)
    assert cached_tokens_of(Rig(64, extra_groups=[window]), prompts) == [0, 16, 12, 14]
    both = Rig(64, extra_groups=[window, state][::order])
    assert cached_tokens_of(both, prompts) == [0, 16, 0, 12]


@pytest.mark.parametrize("order", [1, -1])
def test_one_evicted_window_ends_the_hit_for_all_groups(order):
    rig = Rig(64, extra_groups=[window_group(9, 64), window_group(5, 8)][::order])
    start = [0, 1, 2] * 4
    assert cached_tokens_of(rig, [start + [0] * 20, start + [1] * 2, start + [2] * 2]) == [0, 0, 12]


def test_every_group_is_offloaded_and_all_loads_are_awaited():
    rig = rig_for("window+full+state", 9, room=4, page_tokens=2, pool_tokens=40, host_pages=100)
    assert cached_tokens_of(rig, [[start] * 30 for start in (0, 1, 2, 0)]) == [0, 0, 0, 28]
    loads = [t for step in rig.steps for t in step.transfers if not t.to_host]
    assert {transfer.group for transfer in loads} >= {0, 1, 2}
    assert rig.kv_cache.host.requested_pages == rig.loaded_pages


@pytest.mark.parametrize(
    ("groups", "is_valid"),
    [
        ([("FULL", 16), ("WINDOW", 16), ("STATE", 16), ("FULL", 16)], True),
        ([("PRIVATE", 16), ("WINDOW", 16)], True),
        ([], False),
        ([("WINDOW", 16), ("FULL", 16)], False),
        ([("FULL", 16), ("UNSPECIFIED", 16)], False),
        ([("FULL", 16), ("WINDOW", 32)], False),
    ],
)
def test_groups_outside_the_contract_are_refused_at_startup(groups, is_valid):
    groups = [pb.CacheGroup(kind=f"KIND_{kind}", page_tokens=size) for kind, size in groups]
    info = pb.InfoResponse(max_positions=64, cache_groups=groups)
    with nullcontext() if is_valid else pytest.raises(StartupError, match="kind of cache"):
        assert warmup_request(OutriderConfig(), info, 64).max_total_tokens == 64
