"""A prompt is scored once for all its choices, and reuses the scores of cached pages."""

import pytest

from driving import FULL_GROUP, random_prompts, state_group, window_group
from histories import Rig, assert_right
from outrider_proto import generate_pb2 as pb
from outrider_router.kv_cache.score_cache import ScoreCache

PAGE = 4
PREAMBLE, *ENDINGS = random_prompts([10 * PAGE, *[6] * 5])
CACHES = {
    "full": [],
    "window": [window_group(7, 64)],
    "state": [state_group(16)],
    "all": [window_group(7, 64), FULL_GROUP, state_group(16), window_group(13, 64)],
}


def add(rig, prompt, top_count=2, **options):
    return rig.add(prompt, 1, pb.Sampling(top_logprobs=top_count), score_prompt=True, **options)


def cached_when_scored(rig, prompt, top_count=2, **options):
    request = add(rig, prompt, top_count, **options)
    rig.finish_all()
    assert_right(request, 1)
    return request.sink.cached_tokens


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_a_prompt_is_scored_once_however_many_choices_it_has(prefix_caching):
    rig = Rig(128, PAGE, prefix_caching=prefix_caching, max_prefill_tokens=16)
    choices = rig.add_choices([PREAMBLE], 8, 2, score_prompt=True)
    rig.finish_all()
    assert rig.shard.scored_tokens == len(PREAMBLE) - 1
    for request in choices:
        assert_right(request, 2)


@pytest.mark.parametrize("cache", CACHES)
def test_prompts_with_one_preamble_reuse_all_but_its_last_page(cache):
    rig = Rig(128, PAGE, extra_groups=CACHES[cache])
    cached = [cached_when_scored(rig, PREAMBLE + ending) for ending in ENDINGS]
    # The first saves a state at every eighth page, and the second where it parts from the first.
    assert cached == [0, 8 * PAGE if cache in ("state", "all") else 9 * PAGE, *[9 * PAGE] * 3]
    rig.assert_no_page_leaked()


@pytest.mark.parametrize("length", range(1, 3 * PAGE + 2))
def test_scores_are_right_wherever_a_prompt_ends_or_parts(length):
    rig = Rig(128, PAGE)
    for prompt in (PREAMBLE[:length], PREAMBLE, PREAMBLE[:length], [*PREAMBLE[:length], 1, 1]):
        cached = cached_when_scored(rig, prompt)
    assert cached == max(length // PAGE - 1, 0) * PAGE


@pytest.mark.parametrize("max_prefill_tokens", [7, 512])
@pytest.mark.parametrize("first_leaves", [False, True])
def test_simultaneous_prompts_share_scores_that_are_still_in_flight(
    max_prefill_tokens, first_leaves
):
    rig = Rig(128, PAGE, max_prefill_tokens=max_prefill_tokens)
    first, *others = [add(rig, PREAMBLE + ending) for ending in ENDINGS]
    while rig.schedule():
        pass
    if first_leaves:
        rig.scheduler.finish_request(first)
    rig.finish_all()
    for request in others:
        assert request.sink.cached_tokens == 9 * PAGE
        assert_right(request, 1)


def test_more_top_tokens_than_were_kept_are_computed_and_fewer_are_not():
    rig = Rig(128, PAGE)
    cached = [cached_when_scored(rig, [*PREAMBLE, 1], count) for count in (1, 3, 3, 0, 2)]
    assert cached == [0, 0, *[9 * PAGE] * 3]


def test_pages_that_were_cached_without_scores_get_them():
    rig = Rig(128, PAGE)
    rig.generate([[*PREAMBLE, 1]], 1)
    assert [cached_when_scored(rig, [*PREAMBLE, 2]) for _ in range(2)] == [0, 9 * PAGE]


@pytest.mark.parametrize("apart", [{"cache_scope": b"salt"}, {"adapter": "digest"}])
def test_scores_are_kept_apart_as_pages_are(apart):
    rig = Rig(128, PAGE, adapter_slots=1)
    cached_when_scored(rig, [*PREAMBLE, 1])
    assert [cached_when_scored(rig, [*PREAMBLE, 1], **apart) for _ in range(2)] == [0, 9 * PAGE]


def test_scores_go_with_their_pages():
    rig = Rig(12, PAGE)
    cached_when_scored(rig, [*PREAMBLE, 1])
    assert rig.kv_cache.full.scores.used_bytes
    (other,) = random_prompts([12 * PAGE - 1], seed=1)
    rig.generate([other], 1)
    assert rig.kv_cache.full.scores.used_bytes == 0
    assert cached_when_scored(rig, other) == 0


def test_past_their_limit_the_scores_of_a_prompts_end_go_first():
    rig = Rig(128, PAGE)
    rig.kv_cache.full.scores = ScoreCache(PAGE, capacity_bytes=2000)
    cached = [cached_when_scored(rig, PREAMBLE + ending) for ending in ENDINGS]
    assert all(0 < count < 9 * PAGE for count in cached[1:])
    assert rig.kv_cache.full.scores.used_bytes <= 2000


@pytest.mark.parametrize("fault", ["error", "crash"])
def test_scores_of_a_failed_step_reach_nobody(fault):
    rig = Rig(128, PAGE)
    requests = [add(rig, PREAMBLE + ending) for ending in ENDINGS]
    rig.shard.fail_next = True
    rig.schedule()
    rig.crash() if fault == "crash" else rig.update()
    rig.finish_all()
    for request in requests:
        assert_right(request, 1)
