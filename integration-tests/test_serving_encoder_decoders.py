"""Encoder-decoders under a real launcher: limits, reuse, kills, shards and replicas."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from crashing import Streams
from driving import Output, random_prompts
from matching import Reference, assert_greedy_match
from servers import launched, wait_until

pytestmark = pytest.mark.slow
EXACT = ("--dtype", "float32")


def complete_all(client, prompts, new_tokens):
    def complete(prompt):
        body = {"max_tokens": new_tokens, "temperature": 0, "ignore_eos": True, "logprobs": 0}
        found = client.ok("/v1/completions", prompt=prompt, return_token_ids=True, **body)
        (choice,) = found["choices"]
        assert found["usage"]["prompt_tokens"] == len(prompt)
        assert len(choice["token_ids"]) == new_tokens
        return Output(prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])

    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(complete, prompts))


def test_an_input_is_encoded_once_and_has_a_context_of_its_own(checkpoint):
    with launched(checkpoint("tiny-bart"), *EXACT) as client:
        info = client.get("/info").json()
        context = info["max_input_tokens"]
        assert (info["tier"], info["max_total_tokens"]) == ("native", 2 * context)
        (prompt,) = random_prompts([context])
        for cached in (0, context):
            found = client.ok("/v1/completions", prompt=prompt, n=3, max_tokens=4)
            assert found["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
            assert client.metrics()["outrider_encoder_runs_total"] == 1
        outputs = complete_all(client, [prompt, prompt[:1]], context - 1)
        refused = client.post("/v1/completions", json={"prompt": [*prompt, 5]})
        assert refused.status_code == 400
        assert f"has {context + 1} tokens, and the limit is {context}" in refused.text
        body = {"inputs": "A", "parameters": {"max_new_tokens": context}}
        assert f"decoder's limit of {context - 1}" in client.post("/generate", json=body).text
    assert_greedy_match(Reference(checkpoint("tiny-bart")), outputs)


def test_two_shards_match_when_preempted_and_go_on_after_a_kill(checkpoint):
    flags = (*EXACT, "--num-shard", 2, "--max-batch-total-tokens", 256, "--max-total-tokens", 256)
    with launched(checkpoint("tiny-t5"), *flags) as client:
        outputs = complete_all(client, random_prompts(range(1, 30, 4)), 50)
        assert client.metrics()["outrider_preemptions_total"]
        with Streams(client, 10) as streams:
            streams.wait_until_all_advance()
            client.process.components("shard")[1].kill()
            wait_until(lambda: client.metrics()['outrider_restarts_total{component="shards"}'])
            streams.wait_until_all_advance()
    assert_greedy_match(Reference(checkpoint("tiny-t5")), outputs)


def test_two_replicas_behind_workers_match_and_lose_no_token_to_a_kill(checkpoint):
    flags = (*EXACT, "--num-replicas", 2, "--http-workers", 2, "--max-restarts", 0)
    with launched(checkpoint("tiny-bart"), *flags) as client:
        outputs = complete_all(client, random_prompts(range(1, 90, 11)), 20)
        with Streams(client, 100) as streams:
            streams.wait_until_all_advance()
            client.process.components("shard")[0].kill()
            wait_until(lambda: client.metrics()["outrider_moved_requests_total"])
            streams.wait_until_all_advance()
    assert_greedy_match(Reference(checkpoint("tiny-bart")), outputs)
