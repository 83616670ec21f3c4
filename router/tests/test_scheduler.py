"""The scheduler's policy, and its rules for running ahead."""

import random
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from driving import ALWAYS_DRAFTS, DRAFTS_THAT_MUST_PAY, FAST_DEVICE
from fake_shard import POISON, expected_output
from histories import Rig, assert_right, run_history
from outrider_proto import generate_pb2 as pb
from outrider_router.scheduler.admission_order import MAX_OVERTAKEN
from outrider_router.scheduler.crash_isolation import MAX_FAILED_STEPS, CrashIsolator

# A step has time for three rows.
SLOW_CPU = pb.StepCosts(pass_seconds=0.01, score_token_seconds=0.025, shares_cores=True)


@pytest.fixture(scope="module", autouse=True)
def every_common_page_is_a_shared_prefix():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("outrider_router.kv_cache.shared_prefixes.MIN_SHARED_TOKENS", 1)
        yield


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**32),
    page_tokens=st.sampled_from([1, 2, 4, 16]),
    pool_tokens=st.sampled_from([48, 64, 160]),
    max_rows=st.integers(1, 8),
    max_prefill_tokens=st.integers(1, 24),
    depth=st.integers(1, 5),
    stage_count=st.sampled_from([1, 1, 2, 3]),
    prefix_caching=st.sampled_from([True, True, True, False]),
    costs=st.sampled_from([None, FAST_DEVICE, pb.StepCosts(pass_seconds=1e-4), SLOW_CPU]),
    failure_rate=st.sampled_from([0, 0, 0.02]),
    drafts=st.sampled_from([{}, ALWAYS_DRAFTS, DRAFTS_THAT_MUST_PAY]),
    host_page_counts=st.sampled_from([(), (), [0], [3], [20], [200]]),
)
def test_any_history_gives_right_outputs_and_leaks_nothing(
    seed, page_tokens, pool_tokens, depth, failure_rate, drafts, **options
):
    rig = Rig(pool_tokens // page_tokens, page_tokens, **drafts, **options)
    run_history(rig, random.Random(seed), 25, depth, failure_rate)


@pytest.mark.parametrize("page_tokens", [1, 4, 16])
@pytest.mark.parametrize("costs", [None, FAST_DEVICE])
def test_two_hundred_overlapping_prompts_in_a_tiny_pool(page_tokens, costs):
    rig = Rig(64 // page_tokens, page_tokens, max_prefill_tokens=5, costs=costs)
    requests = run_history(rig, random.Random(page_tokens), 200, depth=3, failure_rate=0)
    assert rig.resumptions > 0
    assert any(request.sink.cached_tokens for request in requests)
    if page_tokens < 16:  # or the pool has too few pages for a common one
        assert any(step.decode.shared_prefixes for step in rig.steps)
    assert any(step.decode.extra_passes for step in rig.steps) == (costs is not None)


@pytest.mark.parametrize("page_tokens", [1, 2, 4])
@pytest.mark.parametrize("depth", [1, 3])
def test_a_rejected_draft_never_enters_the_tree(page_tokens, depth):
    """Later prompts begin with earlier outputs, so they read the pages that those have left."""
    rig = Rig(160 // page_tokens, page_tokens, max_rows=3, **ALWAYS_DRAFTS)
    requests = run_history(rig, random.Random(page_tokens), 200, depth, failure_rate=0)
    outputs = [request.sink for request in requests]
    assert 100 < sum(o.accepted for o in outputs) < sum(o.drafted for o in outputs) - 100
    assert sum(output.cached_tokens or 0 for output in outputs) > 200


def test_drafts_stay_within_the_rows_length_and_preempt_nobody():
    rig = Rig(page_count=20, max_row_tokens=20, **ALWAYS_DRAFTS)
    for request in [rig.add([token], 19) for token in (0, 1)]:
        rig.finish_all()
        assert_right(request, 19)
    assert max(index for step in rig.steps for index in step.new_pages[0].indices) == 9
    assert any(step.decode.draft_tokens for step in rig.steps)
    assert rig.resumptions == 0


def test_a_late_result_goes_to_its_own_request_not_to_the_rows_new_owner():
    rig = Rig(max_rows=1)
    first = rig.add([0, 1, 2], 9)
    rig.schedule(), rig.schedule()
    rig.scheduler.finish_request(first)
    second = rig.add([2, 2], 6)
    assert rig.schedule().new_rows[0].row == rig.steps[0].new_rows[0].row
    rig.finish_all()
    assert_right(first, 0)
    assert_right(second, 6)


def test_a_preempted_request_returns_only_after_its_steps_in_flight():
    rig = Rig(page_count=4)
    old, young = rig.add([0, 1], 6), rig.add([1, 2], 6)
    while not rig.schedule().released_rows:
        pass
    rig.scheduler.finish_request(old)  # there is room again, but `young` has tokens in flight
    assert rig.schedule() is None
    rig.finish_all()
    assert rig.resumptions == 1
    assert_right(young, 6)


def test_the_last_sampled_token_has_no_kv_to_share():
    rig = Rig()
    first = rig.add([0, 1, 2], 3)  # ends exactly on a page
    rig.finish_all()
    next_turn = rig.add([*first.tokens, 1], 4)
    rig.finish_all()
    assert next_turn.sink.cached_tokens == 4
    assert_right(next_turn, 4)


def test_pages_of_surplus_tokens_are_not_shared():
    rig = Rig()
    first = rig.add([0, 1], 20, stop_after=2)
    rig.finish_all(depth=6)
    assert len(rig.steps) == 7
    assert_right(first, 2)
    next_turn = rig.add([0, 1, *expected_output([0, 1], 7)], 4)
    rig.finish_all()
    assert next_turn.sink.cached_tokens == 4
    assert_right(next_turn, 4)
    rig.assert_no_page_leaked()


def test_a_failed_step_voids_all_in_flight_and_empties_the_tree():
    rig = Rig()
    running = rig.add([2, 1], 12)
    rig.schedule(), rig.update()
    newcomer = rig.add([0, 1, 2, 0, 1, 2, 0], 8)
    rig.shard.fail_next = True  # the tree already names the pages that this step never writes
    rig.finish_all()
    assert rig.steps[-1].epoch == rig.steps[0].epoch + 1
    assert_right(running, 12)
    assert_right(newcomer, 8)
    rig.assert_no_page_leaked()


def test_a_request_that_fails_every_step_fails_alone():
    rig = Rig(max_prefill_tokens=3)
    others = [rig.add([token, 1], 12) for token in range(3)]
    for _ in range(4):
        rig.schedule(), rig.update()
    culprit = rig.add([POISON, 0, 1, 2, 0], 4)
    others.append(rig.add([2, 2], 5))
    rig.finish_all()
    assert (culprit.sink.error, culprit.crash_record.solo_failures) == ("boom", MAX_FAILED_STEPS)
    for request in others:
        assert_right(request, request.max_total_tokens - 2)
    rig.assert_no_page_leaked()


def test_failures_with_progress_between_them_never_add_up():
    rig = Rig()
    request = rig.add([0], 4 * MAX_FAILED_STEPS)
    while not request.finished:
        rig.shard.fail_next = len(rig.steps) % 3 == 0
        rig.schedule(), rig.update()
    assert_right(request, 4 * MAX_FAILED_STEPS)


@pytest.mark.parametrize("deadly", ["prefill", "decode"])
@pytest.mark.parametrize("depth", [1, 4])
def test_a_request_that_keeps_crashing_the_shard_fails_alone(deadly, depth):
    rig = Rig(max_prefill_tokens=3)
    others = [rig.add([token, 1], 12) for token in range(3)]
    culprit = rig.add([2, 2, 2, 2, 2], 20)
    others.append(rig.add([2, 0], 5))
    crashes = 0
    while rig.top_up(depth):
        (scheduled, _), *_ = rig.in_flight
        work = [request for request, _ in scheduled]
        prefilled = len(scheduled.step.prefill.rows)
        if culprit in (work[:prefilled] if deadly == "prefill" else work[prefilled:]):
            rig.crash()
            crashes += 1
        else:
            rig.update()
    assert (culprit.sink.error, crashes) == ("crash", 1 + MAX_FAILED_STEPS)
    for request in others:
        assert_right(request, request.max_total_tokens - 2)
    rig.assert_no_page_leaked()


@pytest.mark.slow
def test_a_batch_that_fails_by_its_size_shrinks_until_it_runs_and_later_grows():
    rig = Rig(page_count=2048)
    requests = [rig.add([token % 3, 1], 40) for token in range(14)]
    crashes = 0
    while rig.top_up(2):
        if len(list(rig.in_flight[0][0])) >= 4:
            rig.crash()
            crashes += 1
        else:
            rig.update()
    assert crashes <= 4
    for request in requests:
        assert_right(request, 40)
    for _ in range(12 * 2048):
        rig.add([0], 1), rig.finish_all()
    rig.generate([[0]] * 14, 2)
    assert len(rig.steps[-1].decode.rows) == 14


def test_steps_go_through_crash_isolation_only_while_a_request_is_isolated(monkeypatch):
    rig, build = Rig(page_count=64), Mock(side_effect=CrashIsolator.build)
    monkeypatch.setattr(CrashIsolator, "build", lambda *arguments: build(*arguments))
    request, cancelled = rig.add([0, 1], 30), rig.add([1, 2], 30)
    rig.top_up(3)
    assert not build.called
    rig.crash()
    rig.scheduler.finish_request(cancelled)
    while len(request.sink.token_ids) < 4:
        rig.top_up(1), rig.update()
    assert build.called
    build.reset_mock()
    rig.finish_all()
    assert not build.called
    assert_right(request, 30)


def test_one_crash_does_not_shrink_the_batch():
    rig = Rig(page_count=64)
    for token in range(6):
        rig.add([token % 3], 9)
    rig.top_up(2), rig.crash()
    rig.finish_all()
    assert len(rig.steps[-1].decode.rows) == 6


def test_shards_that_crash_on_everything_get_no_request_blamed():
    rig = Rig()
    request = rig.add([0, 1], 6)
    for _ in range(10):
        rig.top_up(4), rig.crash()
    rig.finish_all()
    assert_right(request, 6)


def test_only_a_request_that_outgrows_a_smaller_cache_fails():
    rig = Rig()
    long, short = rig.add([0, 1], 40), rig.add([1, 2], 8)
    rig.top_up(4), rig.crash(page_count=5)
    rig.finish_all(depth=1)
    assert "outgrown the KV cache of 10 tokens" in long.sink.error
    assert_right(long, 9)
    assert_right(short, 8)
    rig.assert_no_page_leaked()


def test_a_preempted_request_returns_before_newer_ones_and_keeps_its_first_count():
    rig = Rig(page_count=6, max_rows=2)
    rig.add([0, 1], 6)
    preempted, _ = rig.add([1, 2], 9), rig.add([2], 1)
    rig.finish_all(depth=1)
    rows = [row for step in rig.steps for row in step.new_rows]
    assert [row.token_ids[0] for row in rows] == [0, 1, 1, 2]
    assert rows[2].cached_tokens > preempted.sink.cached_tokens == 0


def test_admission_leaves_a_page_for_each_running_request():
    rig = Rig(page_count=3)
    rig.add([0, 1], 2), rig.add([1, 2, 0], 1)
    assert len(rig.schedule().new_rows) == 1


def test_pages_are_shared_only_within_a_scope():
    rig = Rig()
    requests = [rig.add([0, 1, 2, 0, 1], 3, cache_scope=scope) for scope in (b"", b"a", b"b", b"a")]
    rig.finish_all()
    assert [request.sink.cached_tokens for request in requests] == [0, 0, 0, 4]
    rig.assert_no_page_leaked()


def test_a_prompt_to_be_scored_is_computed_whole_if_its_cached_pages_have_no_scores():
    rig = Rig()
    rig.generate([[0, 1, 2, 0, 1]], 1)
    request = rig.add([0, 1, 2, 0, 1], 3, score_prompt=True)
    (row,) = rig.schedule().new_rows
    assert (row.cached_tokens, row.score_prompt) == (0, True)
    rig.finish_all()
    assert_right(request, 3)
    rig.assert_no_page_leaked()


def test_a_lower_priority_value_is_admitted_sooner():
    rig = Rig(max_rows=1)
    for token, priority in enumerate([1, 0, -5]):
        rig.add([token], 1, priority=priority)
    rig.finish_all()
    assert [step.new_rows[0].token_ids[0] for step in rig.steps] == [2, 1, 0]


def test_steps_are_scheduled_without_results_and_never_past_the_length_limit():
    rig = Rig()
    request = rig.add([0, 1, 2], 5)
    while rig.schedule():
        pass
    assert len(rig.steps) == 5
    rig.finish_all()
    assert_right(request, 5)


def test_a_long_prompt_is_chunked_and_running_rows_decode_beside_it():
    rig = Rig(max_prefill_tokens=4)
    rig.add([0], 20)
    rig.schedule()
    rig.add([1] * 10, 1)
    steps = [rig.schedule() for _ in range(3)]
    assert [list(step.prefill.token_counts) for step in steps] == [[4], [4], [2]]
    assert all(step.decode.rows == [0] for step in steps)


def test_only_changes_travel():
    rig = Rig(page_tokens=4)
    rig.add([0, 1, 2], 6)
    rig.finish_all()
    assert [len(step.new_rows) for step in rig.steps] == [1, 0, 0, 0, 0, 0]
    assert [list(step.new_pages[0].indices) for step in rig.steps] == [[0], [], [1], [], [], []]


def test_simultaneous_requests_compute_a_common_prefix_once():
    rig = Rig()
    requests = [rig.add([0, 1, 2, 0, 1, 2, own], 3) for own in range(3)]
    assert list(rig.schedule().prefill.token_counts) == [7, 1, 1]
    rig.finish_all()
    for request in requests:
        assert_right(request, 3)


@pytest.mark.parametrize("length", [1, 16, 32])
@pytest.mark.parametrize("at_once", [False, True])
def test_a_full_hit_still_computes_its_last_token(length, at_once):
    rig = Rig(page_tokens=16)
    prompt = [i % 3 for i in range(length)]
    first = rig.add(prompt, 20)
    if not at_once:
        rig.finish_all()
    second = rig.add(prompt, 20)
    rig.finish_all()
    assert second.sink.cached_tokens == (length - 1) // 16 * 16
    assert_right(first, 20)
    assert_right(second, 20)
    rig.assert_no_page_leaked()


def test_nothing_is_cached_with_prefix_caching_off():
    rig = Rig(prefix_caching=False)
    outputs = rig.generate([[0, 1, 2, 0, 1]] * 2, 2) + rig.generate([[0, 1, 2, 0, 1]], 2)
    assert [output.cached_tokens for output in outputs] == [0, 0, 0]


def test_pages_are_not_reserved_for_output_that_may_never_come():
    rig = Rig(page_count=16)
    for token in range(3):
        rig.add([token], 31)
    assert len(rig.schedule().new_rows) == 3


def test_a_cached_prompt_goes_first_but_cannot_starve_others():
    rig = Rig(max_rows=1)
    popular = [0, 1] * 10
    rig.generate([popular], 1)
    uncached = rig.add([2], 1)
    for _ in range(3 * MAX_OVERTAKEN):
        rig.add([*popular, 0], 1)
    rig.finish_all()
    order = [list(row.token_ids) for step in rig.steps[1:] for row in step.new_rows]
    assert 0 < order.index(uncached.sink.prompt) <= MAX_OVERTAKEN


def test_a_request_cancelled_in_the_queue_never_runs():
    rig = Rig()
    rig.scheduler.finish_request(rig.add([0], 4))
    assert rig.schedule() is None


@pytest.mark.parametrize("length", [1, 31, 32, 4095, 4096, 1 << 19])
def test_a_new_row_has_the_prompts_ids_at_each_width_of_their_length(length):
    rig, prompt = Rig(1 << 16, 16, max_row_tokens=1 << 20), list(range(70_000, 70_000 + length))
    rig.add(prompt, 1)
    (new_row,) = rig.scheduler.schedule().step.new_rows
    assert pb.NewRow.FromString(new_row.SerializeToString()).token_ids[:] == prompt
