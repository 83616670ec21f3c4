"""Runs requests in every way that a model's caches can be used."""

from driving import random_prompts

LIMITS = {"page_count": 40, "max_prefill_tokens": 40}


def run_every_way(driver, caches_prefixes=True):
    """Batched, chunked beside decoding rows, from the cache and preempted, on `LIMITS`.

    The rows pass every tiny model's window, and the length at which its RoPE changes.
    """
    first = driver.generate(random_prompts([1, 16, 45, 90]), 24)
    assert any(step.prefill.rows and step.decode.rows for step in driver.steps)
    assert any(len(step.decode.rows) == 4 for step in driver.steps)

    short, long = first[2], first[3]
    next_turn = long.prompt + long.token_ids + [7, 8, 9]
    again = driver.generate([short.prompt, long.prompt, long.prompt[:70], next_turn], 6)
    assert [output.cached_tokens >= 16 for output in again[:2]] == [caches_prefixes] * 2

    crowded = driver.generate(random_prompts([90] * 5, seed=1), 42)
    assert driver.resumptions > 0
    return first + again + crowded
