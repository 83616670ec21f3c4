"""Windows, recurrent states and changing RoPE, on shards that check every slot that they read."""

import random
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from driving import ALWAYS_DRAFTS, FAST_DEVICE
from histories import Rig, assert_right, run_history
from outrider_proto import generate_pb2 as pb
from outrider_router.kv_cache import side_cache
from outrider_router.kv_cache.side_cache import SlidingWindowManager, StateManager
from side_shards import RopeShard, StateShard, WindowShard


@pytest.fixture(scope="module", autouse=True)
def states_are_saved_often():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(side_cache, "_TOKENS_BETWEEN_STATES", 4)
        yield


def rig_for(kind, size, room, page_tokens, pool_tokens=96, host_pages=0, **options):
    """`size` is the window or the switch. `room` is how many side pages there are to spare."""
    options["host_page_counts"] = [host_pages] * 2 * bool(host_pages)
    if kind == "window":
        side = SlidingWindowManager(-(-size // page_tokens) + 3 + room, page_tokens, size)
        options |= {"side": side, "new_shard": partial(WindowShard, size)}
    elif kind == "state":
        options.pop("draft_costs", None)
        options |= {"side": StateManager(3 + room, page_tokens), "new_shard": StateShard}
    else:
        switch = pb.RopeSwitch(tokens=size, by_prompt=kind == "dynamic")
        options |= {"rope_switch": switch, "new_shard": partial(RopeShard, switch)}
    return Rig(pool_tokens // page_tokens, page_tokens, **options)


KINDS = pytest.mark.parametrize("kind", ["window", "state", "longrope", "dynamic"])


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
def test_any_history_gives_right_outputs_and_leaks_nothing(
    kind, seed, depth, failure_rate, drafts, **options
):
    run_history(rig_for(kind, **drafts, **options), random.Random(seed), 25, depth, failure_rate)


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
