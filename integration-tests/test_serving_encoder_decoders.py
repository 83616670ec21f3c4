"""Encoder-decoders under a real launcher: limits, reuse, kills, shards and replicas."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from checkpoints import HUB_IDS
from collector import PROMPT_EXPORT, Collector
from crashing import Streams
from driving import random_prompts
from encoder_decoders import complete_all
from matching import Reference, assert_greedy_match
from recordings import encode, speak, words
from servers import launched, wait_until

pytestmark = pytest.mark.slow
EXACT = ("--dtype", "float32")


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def replicas(checkpoint, collector):
    flags = (*EXACT, "--num-replicas", 2, "--http-workers", 2, "--max-restarts", 0)
    flags += ("--otlp-endpoint", collector.grpc_url)
    with launched(checkpoint("tiny-bart"), *flags, env=PROMPT_EXPORT) as client:
        yield client


def test_an_input_is_encoded_once_on_one_replica(replicas):
    (prompt,) = random_prompts([200], seed=1)
    before = replicas.metrics()["outrider_encoder_runs_total"]
    for cached in (0, len(prompt)):
        found = replicas.ok("/v1/completions", prompt=prompt, n=3, max_tokens=4)
        assert found["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
        assert replicas.metrics()["outrider_encoder_runs_total"] == before + 1


def test_spans_and_metrics_count_the_encoders_tokens(replicas, collector):
    (prompt,), before = random_prompts([37], seed=2), replicas.metrics()
    body = {"prompt": prompt, "max_tokens": 5, "ignore_eos": True}
    headers = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    assert replicas.post("/v1/completions", json=body, headers=headers).status_code == 200
    spans = collector.trace("ab" * 16, "completions", "prefill", "decode", "generate_token")
    (attributes,) = (span.attributes for span in spans if span.name == "completions")
    assert [attributes[f"gen_ai.usage.{kind}_tokens"] for kind in ("input", "output")] == [37, 5]
    grown = {name: value - before.get(name, 0) for name, value in replicas.metrics().items()}
    assert grown["outrider_prompt_tokens_total"] == grown["tgi_request_input_length_sum"] == 37


def test_the_prompt_and_the_output_may_each_fill_the_context(replicas, checkpoint):
    info = replicas.get("/info").json()
    context = info["max_input_tokens"]
    assert (info["tier"], info["max_total_tokens"]) == ("native", 2 * context)
    (prompt,) = random_prompts([context])
    outputs = complete_all(replicas, [prompt], context - 1)
    assert_greedy_match(Reference(checkpoint("tiny-bart")), outputs)
    refused = replicas.post("/v1/completions", json={"prompt": [*prompt, 5]})
    assert refused.status_code == 400
    assert f"has {context + 1} tokens, and the limit is {context}" in refused.text
    body = {"inputs": "A", "parameters": {"max_new_tokens": context}}
    assert f"decoder's limit of {context - 1}" in replicas.post("/generate", json=body).text


def test_two_replicas_match_and_lose_no_token_to_a_kill(replicas, checkpoint):
    outputs = complete_all(replicas, random_prompts(range(1, 90, 11)), 20)
    assert_greedy_match(Reference(checkpoint("tiny-bart")), outputs)
    with Streams(replicas, 100) as streams:
        streams.wait_until_all_advance()
        replicas.process.components("shard")[0].kill()
        wait_until(lambda: replicas.metrics()["outrider_moved_requests_total"])
        streams.wait_until_all_advance()


def test_t5_on_two_shards_matches_when_preempted(checkpoint):
    flags = (*EXACT, "--num-shard", 2, "--max-batch-total-tokens", 256)
    with launched(checkpoint("tiny-t5"), *flags) as client:
        outputs = complete_all(client, random_prompts(range(1, 30, 4)), 90)
        assert client.metrics()["outrider_preemptions_total"]
    assert_greedy_match(Reference(checkpoint("tiny-t5")), outputs)


def test_clips_from_workers_reach_two_shards_and_are_sent_again_after_a_kill():
    texts = ["Please open the window.", "What time is it now?"]

    def transcribe(text, salt="a"):
        form = {"files": {"file": encode(speak(text))}, "data": {"cache_salt": salt}}
        return client.post("/v1/audio/transcriptions", **form).json()["text"]

    flags = (*EXACT, "--num-shard", 2, "--http-workers", 2)
    with launched(HUB_IDS["whisper"], *flags) as client, ThreadPoolExecutor(3) as pool:
        shards = client.process.components("shard")
        shards[1].suspend()
        heard = pool.map(transcribe, texts)
        wait_until(lambda: client.metrics()["outrider_encoder_runs_total"])
        shards[1].kill()
        heard = list(heard)
        metrics = client.metrics()
        assert metrics['outrider_restarts_total{component="shards"}'] == 1
        assert metrics["outrider_encoder_runs_total"] > len(texts)
        assert heard == [transcribe(text, "b") for text in texts]
    assert words(heard[1]) == words(texts[1]) != words(heard[0])
