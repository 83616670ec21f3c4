"""Scheduling an encoder-decoder: its cross-attention pages, and its encoder's share of a step."""

import random

import pytest

from driving import FAST_DEVICE, Driver, cross_group, random_prompts
from encoder_decoders import FakeEncoderDecoder, expected_translation, text_input
from outrider_proto import generate_pb2 as pb
from outrider_router.engine.load_balancer import LoadBalancer
from outrider_router.kv_cache.radix_tree import pack
from outrider_router.scheduler.request import Request

PAGE_TOKENS = 4


def new_driver(page_count=64, cross_pages=64, **options):
    shard = FakeEncoderDecoder(page_count, PAGE_TOKENS, cross_pages)
    groups = [cross_group(cross_pages)]
    driver = Driver(
        shard.launch, page_count, page_tokens=PAGE_TOKENS, extra_groups=groups, **options
    )
    driver.shard = shard
    return driver


def add(driver, text, prompt=(0,), new_tokens=5, **options):
    request = driver.add(list(prompt), new_tokens, encoder_input=text_input(text), **options)
    request.sink.inputs = text
    return request


def assert_right(request, count=None):
    output = request.sink
    assert output.error is None
    count = count or request.max_total_tokens - request.prompt_tokens
    expected = expected_translation(output.inputs, output.prompt, count, request.sampling.seed)
    assert (output.token_ids, output.logprobs) == expected


def run(driver, *texts, **options):
    """Returns how many of them were encoded."""
    driver.steps.clear()
    requests = [add(driver, text, **options) for text in texts]
    driver.finish_all()
    for request in requests:
        assert_right(request)
    return sum(len(step.encoder_runs) for step in driver.steps)


def encoded_by_step(driver):
    return [[len(run.content) // 4 for run in s.encoder_runs] for s in driver.steps if s.new_rows]


def test_a_step_encodes_whole_inputs_within_its_budget_or_else_one():
    driver = new_driver(max_prefill_tokens=32)
    run(driver, *random_prompts([10, 9, 10, 50, 20, 20]))
    assert encoded_by_step(driver) == [[10, 9, 10], [50], [20], [20]]


def test_beside_running_streams_the_encoders_time_counts():
    costs = pb.StepCosts(pass_seconds=0.01, encoder_token_seconds=0.003)
    driver = new_driver(costs=costs)
    run(driver, *random_prompts([10] * 5))
    assert encoded_by_step(driver) == [[10] * 5]
    add(driver, [1], new_tokens=50)
    driver.schedule()
    run(driver, *random_prompts([10] * 5, seed=1))
    assert encoded_by_step(driver) == [[10, 10], [10, 10], [10]]


def test_an_input_is_encoded_once_for_all_requests_until_it_is_the_least_recently_used():
    driver, (a, b, c) = new_driver(cross_pages=6), random_prompts([12, 11, 10])
    assert run(driver, a, a, b) == 2
    assert run(driver, a, prompt=[0, 1, 2]) == 0
    assert run(driver, c) == 1
    assert [run(driver, text) for text in (a, c, b)] == [0, 0, 1]
    later = add(driver, b)
    driver.finish_all()
    assert later.sink.cached_tokens == len(b)


def test_the_decoders_prefix_is_shared_only_with_the_same_input():
    driver, (a, b), prompt = new_driver(), random_prompts([7, 7]), [1] * 9
    for text, cached in ((a, 0), (b, 0), (a, 8)):
        run(driver, text, prompt=prompt)
        assert driver.steps[0].new_rows[0].cached_tokens == cached


def test_cache_scopes_share_no_input():
    driver = new_driver()
    assert [run(driver, [5, 6], cache_scope=scope) for scope in (b"a", b"b", b"a")] == [1, 1, 0]


def test_without_prefix_caching_only_the_choices_of_a_request_share_an_input():
    driver = new_driver(prefix_caching=False)
    assert run(driver, [5, 6], [5, 6]) == 2
    assert [run(driver, [5, 6], [5, 6], group="one") for _ in range(2)] == [1, 1]


def test_a_request_waits_for_cross_pages_and_preempts_none():
    driver = new_driver(cross_pages=5)
    assert run(driver, *random_prompts([12, 12, 20])) == 3
    assert encoded_by_step(driver) == [[12], [12], [20]]
    assert driver.scheduler.stats.preemptions == 0


def test_the_replica_that_has_an_input_gets_its_next_request():
    drivers, texts = [new_driver(), new_driver()], random_prompts([100, 100])
    for driver, text in zip(drivers, texts, strict=True):
        run(driver, text)
    schedulers, balancer = [driver.scheduler for driver in drivers], LoadBalancer()
    for index in (1, 1, 0):
        request = Request(pack([0]), 5, pb.Sampling(), None, encoder_input=text_input(texts[index]))
        assert balancer.choose(request, schedulers) is schedulers[index]


@pytest.mark.parametrize("seed", range(30))
def test_outputs_are_right_and_no_page_is_lost_whatever_happens(seed):
    draw, cross_pages = random.Random(seed), 6 + seed % 3 * 5
    driver = new_driver(
        page_count := draw.choice([9, 16, 64]),
        cross_pages,
        max_rows=draw.choice([2, 8]),
        max_prefill_tokens=draw.choice([3, 16, 100]),
        prefix_caching=seed % 5 > 0,
        costs=draw.choice([None, FAST_DEVICE]),
    )
    texts, requests = random_prompts([draw.randint(1, 24) for _ in range(6)], seed), []
    cancelled, failures = set(), 2
    for _ in range(150):
        chance = draw.random()
        if chance < 0.15:
            text, prompt = draw.choice(texts), [1] * draw.randint(1, 14)
            choices = draw.choice([1, 1, 3]), draw.randint(1, 20)
            added = driver.add_choices([prompt], *choices, encoder_input=text_input(text))
            for request in added:
                request.sink.inputs = text
                request.sink.stop_after = draw.choice([None, 1 + choices[1] // 2])
            requests += added
        elif chance < 0.18 and requests:
            cancelled.add(request := draw.choice(requests))
            driver.scheduler.finish_request(request)
        elif chance < 0.19 and failures:
            driver.shard.fail_next, failures = True, failures - 1
        elif chance < 0.2 and failures:
            driver.scheduler.on_shards_lost("killed")
            driver.in_flight.clear()
            driver.kv_cache, failures = driver.new_kv_cache(page_count), failures - 1
            driver.scheduler.resume(driver.kv_cache, driver.scheduler.epoch)
        elif chance < 0.65 and len(driver.in_flight) < 3:
            driver.schedule()
        elif driver.in_flight:
            driver.update()
    driver.finish_all()
    assert requests
    for request in set(requests) - cancelled:
        assert_right(request, request.sink.stop_after)
    cross = driver.kv_cache.cross
    assert (cross.available, cross.attended_tokens) == (cross_pages, 0)
    assert driver.kv_cache.available_pages == page_count
