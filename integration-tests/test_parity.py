"""Greedy tokens in float32 match transformers', in every way that a request can be run.

The scheduler drives real shard processes from here, so that each test can see in the steps
that its case really arose.
"""

from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from matching import Reference, assert_greedy_match
from shard_group import shard_group

TEXT = (
    "The lighthouse keeper climbed the stairs each evening, counted the ships in the bay, and "
    "wrote their names in a green book. One night in November the fog came in early, and he "
    "heard a bell that he did not know. He lit the lamp, put on his coat, and went down to the "
    "rocks, where a small boat was turning slowly in the tide with nobody at the oars. Under "
    "the seat he found a basket, a map of an island, and a letter addressed to himself."
)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((name, size), marks=[pytest.mark.slow] * (size > 1))
        for name in ("smollm2", "gpt2")
        for size in (1, 2)
    ],
    ids=lambda param: f"{param[0]}-on-{param[1]}",
)
def model(request, checkpoint):
    name, size = request.param
    with shard_group(checkpoint(name), size) as group:
        ids = AutoTokenizer.from_pretrained(checkpoint(name))(TEXT)["input_ids"]
        yield SimpleNamespace(driver=group.driver, reference=Reference(checkpoint(name)), ids=ids)


def test_alone(model):
    with model.driver() as driver:
        assert_greedy_match(model.reference, driver.generate([model.ids[:21]], 16))


def test_batched(model):
    prompts = [model.ids[:1], model.ids[1:17], model.ids[20:53], model.ids[55:64]]
    with model.driver() as driver:
        assert_greedy_match(model.reference, driver.generate(prompts, 10))
    assert len(driver.steps[-1].decode.rows) == len(prompts)


def test_chunked_beside_decoding_rows(model):
    with model.driver(max_prefill_tokens=13) as driver:
        outputs = driver.generate([model.ids[70:75], model.ids[:70]], 8)
    assert sum(bool(step.prefill.rows and step.decode.rows) for step in driver.steps) == 5
    assert_greedy_match(model.reference, outputs)


def test_from_the_cache(model):
    with model.driver() as driver:
        first, twin = driver.generate([model.ids[:40], model.ids[:33]], 10)
        next_turn = first.prompt + first.token_ids + model.ids[60:65]
        later = driver.generate([next_turn, model.ids[:32], model.ids[:16]], 6)
    assert [output.cached_tokens for output in (first, twin, *later)] == [0, 32, 48, 16, 0]
    assert_greedy_match(model.reference, [first, twin, *later])


def test_preempted(model):
    prompts = [model.ids[start : start + 28] for start in (0, 20, 40)]
    with model.driver(page_count=8) as driver:
        outputs = driver.generate(prompts, 24)
    assert driver.resumptions > 0
    assert_greedy_match(model.reference, outputs)
