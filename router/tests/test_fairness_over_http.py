"""Requests with many choices, through a real router: with HTTP workers and without."""

import asyncio
from contextlib import ExitStack

import pytest

from outrider_router.engine.request_limiter import RequestLimiter
from outrider_router.engine.request_output import OutputQueue, PromptLogprobs
from outrider_router.errors import InvalidRequestError, OverloadedError
from outrider_router.telemetry.request_context import RequestContext
from servers import open_request, wait_until

ECHO = {"echo": True, "logprobs": 2, "max_tokens": 2}


@pytest.fixture(scope="module", params=[0, 2], ids=["alone", "workers"])
def router(request, start_router):
    flags = ("--http-workers", request.param, "--max-concurrent-requests", 4)
    with start_router("byte_level", *flags, replicas=1 + bool(request.param)) as router:
        router.force(" north and south")
        yield router
        assert "Traceback" not in router.process.log


def scored_tokens(router):
    return sum(shard.scored_tokens for shard in router.shards)


def open_choices(router):
    return sum(n for name, n in router.metrics().items() if "outrider_replica_requests{" in name)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": ["Salt"] * 128, "n": 8, "max_tokens": 3000}),
        ("/vertex", {"instances": [{"inputs": "A", "parameters": {"max_new_tokens": 3000}}] * 128}),
    ],
    ids=["choices", "instances"],
)
def test_others_are_served_beside_a_request_with_more_outputs_than_the_cap(router, path, body):
    with open_request(router, path, **body):
        wait_until(lambda: open_choices(router) >= 128)
        answer = router.ok("/v1/completions", prompt="B", max_tokens=2, n=2)
        assert len(answer["choices"]) == 2
        assert open_choices(router) >= 120
    wait_until(lambda: open_choices(router) == 0)


def test_a_cancelled_request_is_logged_with_the_prompts_that_still_waited(router):
    counted = router.metrics()["outrider_prompt_tokens_total"]
    with open_request(router, "/v1/completions", prompt=[[50] * 8] * 127, max_tokens=3000):
        wait_until(lambda: open_choices(router) == 127)
    wait_until(lambda: "prompt_tokens=1016 " in router.process.log)
    assert router.metrics()["outrider_prompt_tokens_total"] - counted < 1016
    wait_until(lambda: open_choices(router) == 0)


@pytest.mark.parametrize("stream", [False, True])
def test_every_choice_gets_the_scores_of_a_prompt_that_is_scored_once(router, stream):
    prompts, before = [[20 + stream] * 40, [30 + stream] * 50], scored_tokens(router)
    body = {"prompt": prompts, "n": 8, **ECHO}
    if stream:
        *chunks, _ = router.events("/v1/completions", stream=True, **body)
        firsts = {c["choices"][0]["index"]: c["choices"][0] for c in reversed(chunks)}
        choices = [firsts[index] for index in range(16)]
    else:
        choices = router.ok("/v1/completions", **body)["choices"]
    assert scored_tokens(router) - before == 39 + 49
    for prompt, own in zip(prompts, (choices[:8], choices[8:]), strict=True):
        scores = {tuple(c["logprobs"]["token_logprobs"][1 : len(prompt)]) for c in own}
        assert [len(one) for one in scores] == [len(prompt) - 1]


def test_so_does_the_best_of_several_on_tgis_route(router):
    before = scored_tokens(router)
    asked = {"best_of": 4, "do_sample": True, "decoder_input_details": True, "max_new_tokens": 2}
    details = router.ok("/generate", inputs="Pepper and salt", parameters=asked)["details"]
    assert scored_tokens(router) - before == len(details["prefill"]) - 1
    assert [one["prefill"] for one in details["best_of_sequences"]] == [details["prefill"]] * 3


def test_a_scored_prompt_reuses_the_cache_and_gets_the_same_scores(router):
    first, second = (router.ok("/v1/completions", prompt=[40] * 200, **ECHO) for _ in range(2))
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == 176
    assert second["choices"] == first["choices"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"prompt": [5] * 4000, "n": 128, "echo": True, "logprobs": 20}, "prompt logprobs"),
        ({"prompt": ["A"] * 8, "n": 128, "logit_bias": dict.fromkeys(range(4000), 1)}, "bytes"),
    ],
    ids=["scores", "sampling"],
)
def test_what_would_be_repeated_too_often_is_refused(router, body, cause):
    response = router.post("/v1/completions", json=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_a_choice_that_runs_ahead_of_the_scores_is_held_back():
    async def taken():
        scores = PromptLogprobs(4, output_queue := OutputQueue())
        for index, token in [(5, "early"), (6, "early"), (4, "scored"), (5, "late")]:
            scores.put(index, token)
        return await output_queue.take()

    assert asyncio.run(taken()) == [(4, "scored"), (5, "early"), (6, "early"), (5, "late")]


def test_outputs_are_bounded_in_all_and_past_that_only_wide_requests_are_refused():
    cap = RequestLimiter(1024)
    with ExitStack() as held:
        for _ in range(8):
            held.enter_context(cap.count_request(1024))
        with pytest.raises(OverloadedError, match="over 8 outputs"):
            held.enter_context(cap.count_request(1024))
        held.enter_context(cap.count_request(8))
    with RequestContext().current(), cap.count_request(1024), pytest.raises(InvalidRequestError):
        ExitStack().enter_context(cap.count_request())
