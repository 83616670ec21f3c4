"""Speculation and determinism under a real launcher, and over several shards."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
from safetensors.torch import save_file

from checkpoints import HUB_IDS, copy_with
from drafting_servers import always_drafting
from driving import ALWAYS_DRAFTS, random_prompts
from instruction_sets import require
from matching import Reference, assert_greedy_match
from mtp_heads import RandomAssistant, RandomMTP
from outrider_kernels.fast_paths import FastPath
from outrider_proto import generate_pb2 as pb
from servers import Process, launched
from shard_group import shard_group
from trained_heads import DFlash, Eagle3, Medusa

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


DENSE, HYBRID, GEMMA = "tiny-glm4-moe", "tiny-qwen3.5", "tiny-gemma4-small"
EXACT = ("--deterministic", "--dtype", "bfloat16", "--cuda-graphs", "1,4")
# With few tokens n-grams are often right. With much noise a random head is, since it has the same.
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0, "allowed_token_ids": [30, 40, 50]},
    {"temperature": 0.8, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.2, "seed": 1},
    {"temperature": 5, "seed": 2},
]
NEW_TOKENS = 70
TRAINED = {"eagle3": Eagle3, "dflash": DFlash, "medusa": Medusa}


def complete(client, prompts, sampling):
    """Each prompt's tokens with their logprobs, and the cached tokens of all."""
    fields = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "logprobs": 0}
    fields |= {"return_token_ids": True, **sampling}
    answer = client.ok("/v1/completions", prompt=prompts, **fields)
    outputs = [(one["token_ids"], one["logprobs"]["token_logprobs"]) for one in answer["choices"]]
    return outputs, answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def all_at_once(client, seed):
    """The outputs of each request alone would outgrow a cache of 400 tokens."""

    def ask(index):
        prompts = random_prompts([5, 16, 33, 47, 20], 10 * seed + index)
        return complete(client, prompts, SAMPLINGS[index])[0]

    with ThreadPoolExecutor(len(SAMPLINGS)) as pool:
        return list(pool.map(ask, range(len(SAMPLINGS))))


def conversations(client):
    """Each of two has three turns. Gives every turn's output, and its cached tokens."""
    turns = []
    for text, sampling in zip(random_prompts([27, 42], 99), SAMPLINGS[1::2], strict=True):
        for _ in range(3):
            ((token_ids, logprobs),), cached_tokens = complete(client, [text], sampling)
            turns.append((token_ids, logprobs, cached_tokens))
            text = [*text, *token_ids, 7, 8]
    return turns


@pytest.fixture(scope="module")
def without_drafts(checkpoint):
    @cache
    def answers(name):
        with launched(checkpoint(name), *EXACT) as client:
            assert client.get("/info").json()["drafter"] is None
            return conversations(client), all_at_once(client, 0), all_at_once(client, 1)

    return answers


def with_drafter(kind, name, checkpoint, folder):
    """The model, and the flags."""
    target = checkpoint(name)
    if kind == "mtp":
        return RandomMTP(name).add_to(target, folder), ()
    if kind == "ngram":
        return target, ("--speculate", 4)
    if kind == "draft-model":
        return target, ("--draft-model", checkpoint("tiny-qwen3"))
    head = TRAINED[kind](target) if kind in TRAINED else RandomAssistant(name)
    return target, ("--draft-model", head.save(folder))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((kind, name) for name in (DENSE, HYBRID) for kind in ("mtp", *TRAINED, "draft-model")),
        ("ngram", HYBRID),  # the tests above have a dense model
        ("gemma4-assistant", GEMMA),
    ],
)
def test_no_drafter_changes_a_bit_through_cache_hits_preemption_and_a_kill(
    checkpoint, without_drafts, tmp_path, kind, name
):
    require(FastPath.AVX2)
    turns, crowded, interrupted = without_drafts(name)
    model, flags = with_drafter(kind, name, checkpoint, tmp_path / "drafter")
    with always_drafting(
        model, tmp_path, *EXACT, *flags, "--max-batch-total-tokens", 400
    ) as client:
        assert client.get("/info").json()["drafter"] == kind
        for (*found, hit), (*expected, plain_hit) in zip(conversations(client), turns, strict=True):
            assert found == expected
            assert hit >= plain_hit
        assert all_at_once(client, 0) == crowded
        metrics = client.metrics()
        client.doom_shard()
        assert all_at_once(client, 1) == interrupted
        assert client.metrics()['outrider_restarts_total{component="shards"}'] == 1
    assert sum(hit > NEW_TOKENS for *_, hit in turns) == 4
    assert metrics["outrider_preemptions_total"] > 0
    accepted = metrics["outrider_accepted_draft_tokens_total"]
    assert 10 < accepted < metrics["outrider_draft_tokens_total"]


def test_a_shard_may_come_back_without_the_head_that_nobody_asked_for(checkpoint, tmp_path):
    """As on a GPU whose memory the dead shard has not yet given back."""
    model = copy_with(checkpoint(DENSE), tmp_path / "model")
    save_file(RandomMTP(DENSE).tensors(), model / "mtp.safetensors")
    prompts, drafted = random_prompts([20]), "outrider_draft_tokens_total"
    with always_drafting(model, tmp_path, *EXACT) as client:
        expected, _ = complete(client, prompts, SAMPLINGS[-1])
        drafts = client.metrics()[drafted]
        (model / "mtp.safetensors").unlink()
        client.process.components("shard")[0].kill()
        assert complete(client, prompts, SAMPLINGS[-1])[0] == expected
        assert client.metrics()[drafted] == drafts > 0


def test_a_fixed_acceptance_length_is_kept_and_announced(checkpoint, tmp_path):
    model = RandomMTP(HYBRID).add_to(checkpoint(HYBRID), tmp_path / "model")
    flags = ("--load-format", "dummy", "--fixed-acceptance-length", 2.5, "--cuda-graphs", 1)
    with always_drafting(model, tmp_path, *flags) as client:
        info = client.get("/info").json()
        client.ok("/v1/completions", prompt=[5, 6], max_tokens=300, ignore_eos=True)
        metrics = client.metrics()
        assert "a pass gives 2.5 tokens on average, right or not" in client.process.log
    assert (info["drafter"], info["speculate"], info["fixed_acceptance_length"]) == ("mtp", 3, 2.5)
    accepted, passes = (metrics[f"tgi_request_skipped_tokens_{x}"] for x in ("sum", "count"))
    assert accepted / passes == pytest.approx(1.5, abs=0.05)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [((), "this model is served without; give --speculate"), (("--speculate", 1), "at most 2 tok")],
)
def test_a_fixed_acceptance_length_out_of_reach_stops_start_up(checkpoint, flags, cause):
    flags += ("--load-format", "dummy", "--fixed-acceptance-length", 3, "--cuda-graphs", 0)
    with Process(
        "launcher", "--model-id", checkpoint("tiny-llama"), "--port", 0, *flags
    ) as process:
        assert process.popen.wait(300) == 1
        assert cause in process.log
