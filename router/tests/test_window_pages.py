"""Which sliding-window pages a request holds, and which the prefix cache keeps."""

import pytest

from driving import FAST_DEVICE, random_prompts, window_group
from outrider_router.kv_cache.checkpoints import MessageEnds
from outrider_router.kv_cache.radix_tree import pack
from shared_pools import large_driver


def gemma_driver(runs=200, **options):
    """A window of 16 pages, each as large as 10 full ones."""
    return large_driver(runs, 10, [window_group(256, 1)], **options)


def held_pages(driver):
    (pool,) = driver.kv_cache.bounded_pools
    return pool.page_count - pool.available


def run_all(driver, prompts, new_tokens=4, **options):
    outputs = [driver.add(prompt, new_tokens, **options).sink for prompt in prompts]
    driver.finish_all()
    return [output.cached_tokens for output in outputs]


def most_rows(driver):
    return max(len(step.decode.rows) for step in driver.steps)


def test_many_short_requests_and_one_long_one_get_nearly_all_in_turn():
    driver = gemma_driver()  # 219 window pages, or 32,000 tokens
    for turn, lengths in enumerate([[110] * 20, [30_000], [110] * 20, [7000] * 3]):
        driver.steps.clear()
        driver.generate(random_prompts(lengths, turn), 16 if len(lengths) > 3 else 60)
        assert most_rows(driver) == len(lengths)
    assert driver.scheduler.stats.preemptions == 0


def test_a_prompts_pages_are_freed_in_the_next_step():
    driver = gemma_driver()
    driver.add(random_prompts([1001])[0], 5)
    driver.schedule()
    assert held_pages(driver) == 63
    driver.schedule()
    assert held_pages(driver) == 17


def test_a_prompt_waits_until_its_whole_window_fits():
    driver = gemma_driver(runs=12)
    for prompt in random_prompts([300] * 2):
        driver.add(prompt, 100)
    for _ in range(20):
        driver.top_up(1), driver.update()
    assert driver.scheduler.stats[:2] == (1, 1)


@pytest.mark.parametrize("costs", [None, FAST_DEVICE])
def test_chunked_attention_holds_only_the_current_chunk(costs):
    driver = large_driver(200, 10, [window_group(256, 1, is_chunked=True)], costs=costs)
    request, held = driver.add(random_prompts([500])[0], 60), []
    while not request.finished:
        driver.top_up(1)
        held.append(held_pages(driver))
        driver.update()
    assert (held[1], held[-1]) == (16, 3)
    assert run_all(driver, [request.sink.prompt[:257]]) == [256]


def test_conversations_hit_at_every_turn_though_their_window_pages_fill_the_memory_many_times():
    driver, (system,) = gemma_driver(runs=400), random_prompts([512], 99)
    prompts = [system] * 6
    for turn in range(4):
        before = len(prompts[0])
        prompts = [a + b for a, b in zip(prompts, random_prompts([1000] * 6, turn), strict=True)]
        cached = [run_all(driver, [prompt])[0] for prompt in prompts]
        assert min(cached[turn == 0 :]) >= before - 16
    assert run_all(driver, [system + [1] * 50]) == [512]


def test_a_system_prompt_outlasts_the_rest_of_a_long_first_chat():
    driver, (system, long) = gemma_driver(max_prefill_tokens=512), random_prompts([512, 12_000])
    run_all(driver, [system + long], message_ends=MessageEnds((512, 12_500)))
    assert run_all(driver, [system + [1] * 50]) == [512]


@pytest.mark.parametrize("keeps_reply", [True, False])
def test_the_next_turn_resumes_after_a_long_reply_or_before_it(keeps_reply):
    driver, (prompt,) = gemma_driver(runs=80), random_prompts([800])
    (output,) = driver.generate([prompt], 2001)
    (cached,) = run_all(driver, [(output.text if keeps_reply else prompt) + [1] * 50])
    assert cached >= (2800 if keeps_reply else 784)


def test_runs_do_not_go_back_and_forth_while_the_rows_grow():
    driver = large_driver(256, 4, [window_group(32, 4)])
    driver.generate(random_prompts([100] * 24), 450)
    assert 0 < sum(len(step.resizes) for step in driver.steps) < 16


def test_a_partial_hit_that_was_given_up_holds_no_page_when_runs_move():
    driver, (prompt,) = gemma_driver(), random_prompts([100])
    run_all(driver, [prompt])
    kv_cache, tokens = driver.kv_cache, pack([*prompt[:40], 1, 1])
    kv_cache.begin_step()
    allocation = kv_cache.allocate(tokens, ends=[40])
    assert allocation.cached_tokens == 40
    kv_cache.free(allocation, tokens, 0)  # as when one of its images has been evicted
    kv_cache.rebalance([])
    assert held_pages(driver) == 0
