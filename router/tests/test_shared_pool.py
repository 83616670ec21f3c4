"""Full pages, sliding windows and recurrent states share the memory by need."""

import random

import pytest

from driving import (
    ALWAYS_DRAFTS,
    FAST_DEVICE,
    FULL_GROUP,
    random_prompts,
    state_group,
    window_group,
)
from histories import run_history
from shared_pools import large_driver, shared_rig

KINDS = ["state", "window", "chunked", "state+full+state", "window+state+full+chunked"]


def moved_groups(rig):
    return {moves.group for step in rig.steps for one in step.resizes for moves in one.moves}


def random_group(name, draw):
    if name in ("window", "chunked"):
        size, run_pages = draw.randint(1, 20), draw.choice([1, 2, 5])
        return window_group(size, run_pages, is_chunked=name == "chunked")
    return state_group(2) if name == "state" else FULL_GROUP


def random_history(kind, seed):
    draw = random.Random(seed)
    groups = [random_group(name, draw) for name in kind.split("+")]
    run_pages, on_host = draw.choice([1, 3, 8]), draw.randint(4, 60)
    host_counts = [on_host, *(draw.randint(1, 24) if pages else on_host for _, pages in groups)]
    rig = shared_rig(
        -(-24 // run_pages) + draw.choice([0, 2, 30]),
        run_pages,
        groups,
        max_pages=draw.choice([2**30, 2**30, 25]),
        max_prefill_tokens=draw.choice([3, 16, 64]),
        host_page_counts=draw.choice([(), host_counts]),
        prefix_caching=draw.random() < 0.9,
        **draw.choice([ALWAYS_DRAFTS, {"costs": FAST_DEVICE}, {"stage_count": 2}]),
    )
    run_history(rig, draw, 25, draw.randint(1, 4), draw.choice([0, 0, 0.01]))
    return rig


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 30), marks=pytest.mark.slow)])
def test_no_memory_has_two_owners_and_nothing_leaks_or_starves(kind, seeds):
    assert set().union(*(moved_groups(random_history(kind, seed)) for seed in seeds)) >= {0, 1}


def hybrid_driver(runs=64, run_pages=32):
    return large_driver(runs - 2, run_pages, [state_group(2)])


def most_rows(steps):
    return max(len(step.decode.rows) for step in steps)


def test_many_short_requests_and_a_few_long_ones_get_nearly_all_in_turn():
    driver = hybrid_driver()  # 128 states, or 32,768 tokens
    for turn, lengths in enumerate([[20] * 100, [10_000] * 3, [20] * 100, [31_000]]):
        driver.steps.clear()
        driver.generate(random_prompts(lengths, turn), 40)
        assert most_rows(driver.steps) == len(lengths)
    assert driver.scheduler.stats.preemptions == 0


def test_growing_requests_take_the_memory_of_cached_states():
    driver = hybrid_driver(runs=16, run_pages=8)
    driver.generate(random_prompts([40] * 30), 2)
    driver.generate(random_prompts([10, 10], 1), 850)
    assert driver.scheduler.stats.preemptions == 0


def test_a_long_request_is_not_starved_by_a_stream_of_short_ones():
    driver, prompts = hybrid_driver(), iter(random_prompts([20] * 400))
    for _ in range(80):
        driver.add(next(prompts), 10)
    long = driver.add(random_prompts([30_000], 1)[0], 2)
    while not long.finished:
        driver.add(next(prompts), 10)
        driver.top_up(2)
        driver.update()


@pytest.mark.parametrize(("count", "length"), [(36, 50), (3, 8000)])
def test_the_memory_goes_to_the_kind_of_cache_in_recent_use(count, length):
    """Either kind of prompt needs more than half of it to stay cached."""
    driver = hybrid_driver()
    for prompt in random_prompts([8000] * 5 if count > 3 else [50] * 150, 1):
        driver.generate([prompt], 2)
    prompts = random_prompts([length] * count)
    for _ in range(2):
        outputs = [driver.generate([prompt], 2)[0] for prompt in prompts]
    assert all(output.cached_tokens >= length - 32 for output in outputs)


def test_making_room_for_a_prompt_spares_the_state_that_it_resumes_from():
    driver = hybrid_driver()
    (first,), (more,) = random_prompts([60]), random_prompts([31_000], 1)
    for prompt in [first, *random_prompts([50] * 30, 2)]:
        driver.generate([prompt], 2)
    assert driver.generate([first + more], 2)[0].cached_tokens >= 32


def test_the_metrics_count_states_as_the_pages_that_they_displace():
    driver = hybrid_driver()
    driver.add([5] * 10, 5)
    driver.schedule()
    stats = driver.scheduler.stats
    assert (stats.held_pages, stats.cached_pages, stats.free_pages) == (17, 0, 64 * 32 - 17)
