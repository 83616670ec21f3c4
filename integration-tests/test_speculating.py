"""Speculation and determinism under a real launcher, and over several shards."""

import pytest

from checkpoints import HUB_IDS
from driving import ALWAYS_DRAFTS, random_prompts
from instruction_sets import require
from matching import Reference, assert_greedy_match
from outrider_kernels.fast_paths import FastPath
from outrider_proto import generate_pb2 as pb
from servers import launched
from shard_group import shard_group

pytestmark = pytest.mark.slow

TEXT = "The ferry leaves at nine, calls at the island, and is back by noon."
TURNS = f"<|im_start|>user\nSay it.<|im_end|>\n<|im_start|>assistant\n{TEXT}<|im_end|>\n"
PROMPT = TURNS * 3 + TURNS.partition(TEXT)[0]  # so that its EOS is drafted too


@pytest.fixture(scope="module")
def speculating():
    with launched(HUB_IDS["smollm2"], "--dtype", "float32", "--speculate", 4) as client:
        yield client


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({}, "eos_token"),
        ({"stop": ["isl"]}, "stop_sequence"),
        ({"max_new_tokens": 9}, "length"),
        ({"do_sample": True, "seed": 5, "top_p": 0.9, "repetition_penalty": 1.05}, "eos_token"),
        ({"grammar": {"type": "regex", "value": "The [a-z, ]{20,60}(noon|night)"}}, "eos_token"),
    ],
)
def test_an_answer_is_the_same(server, speculating, fields, reason):
    parameters = {"max_new_tokens": 60, "details": True} | fields
    before = speculating.metrics()["outrider_accepted_draft_tokens_total"]
    plain, fast = (
        client.ok("/generate", inputs=PROMPT, parameters=parameters)["details"]
        for client in (server, speculating)
    )
    assert fast["finish_reason"] == plain["finish_reason"] == reason
    for name in ("id", "text", "logprob"):
        expected = [token[name] for token in plain["tokens"]]
        assert [token[name] for token in fast["tokens"]] == pytest.approx(expected, abs=1e-4)
    assert speculating.metrics()["outrider_accepted_draft_tokens_total"] > before


def test_a_stream_goes_on_after_the_shard_is_killed(server, speculating):
    body = {"prompt": f"{TEXT} " * 3, "max_tokens": 200, "temperature": 0, "ignore_eos": True}
    events = speculating.events("/v1/completions", stream=True, **body)
    received = [next(events) for _ in range(10)]
    speculating.process.components("shard")[0].kill()
    *rest, _ = events
    text = "".join(event["choices"][0]["text"] for event in received + rest)
    assert text == server.ok("/v1/completions", **body)["choices"][0]["text"]
    assert speculating.metrics()['outrider_restarts_total{component="shards"}'] == 1


def test_three_shards_with_a_draft_model_match_and_repeat_to_the_bit(checkpoint):
    require(FastPath.AVX2)
    folder, (prompt, *others) = checkpoint("tiny-granite"), random_prompts([40, 9, 21, 70])
    with shard_group(folder, 3, "--draft-model", folder, "--deterministic") as group:
        with group.driver() as driver:
            (alone,) = driver.generate([prompt], 20)
        with group.driver(max_prefill_tokens=13, **ALWAYS_DRAFTS) as driver:
            driver.add(others[0], 30, pb.Sampling(temperature=1, presence_penalty=0.01))
            *_, among_others = outputs = driver.generate([*others[1:], prompt], 20)
    assert among_others.accepted == among_others.drafted > 0
    assert (among_others.token_ids, among_others.logprobs) == (alone.token_ids, alone.logprobs)
    assert_greedy_match(Reference(folder), outputs)
