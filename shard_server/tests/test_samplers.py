"""Each sampler against transformers' processor where there is one, else a plain reference.

The rows run together, each with its own settings, in a pool so small that some are preempted.
"""

import json
import re
from collections import Counter
from functools import partial

import jsonschema
import pytest
import torch
import transformers as hf
from llguidance import LLParserLimits

import tiny_tokenizers
from checkpoints import VOCAB_SIZE
from driving import FAST_DEVICE, random_prompts
from matching import NEAR_TIE, Reference
from outrider_kernels.sampling import noise_key
from outrider_kernels.sampling.reference import gumbel_noise
from outrider_proto import generate_pb2 as pb
from outrider_router.inputs.structured_output.grammar import (
    from_choices,
    from_json_schema,
    from_lark,
    from_regex,
    serialize_grammar,
)
from tiny_tokenizers import EOS

PROMPT = [7, 8, 9, 20, 7, 8, 9, 21, 30, 7, 8, 9, 20, 7, 8]
LOOP = {7: 6.0, 8: 6.0, 9: 6.0, 20: 5.0}  # keeps the output repeating itself


def counted(frequency=0.0, presence=0.0, share=0.0):
    def process(ids, scores):
        scores, history = scores.clone(), ids[0].tolist()
        for token, count in Counter(history[len(PROMPT) :]).items():
            scores[0, token] -= frequency * count + presence
        for token, count in Counter(history).items():
            scores[0, token] -= share * count / len(history)
        return scores

    return process


def dry(multiplier, base, allowed_length, window=0, breaker_ids=()):
    def process(ids, scores):
        history, longest = ids[0].tolist()[-window:], Counter()
        for at, token in enumerate(history):
            length = 0
            while (
                length < min(at, 32)
                and history[at - 1 - length] == history[-1 - length]
                and history[-1 - length] not in breaker_ids
            ):
                length += 1
            if token not in breaker_ids:
                longest[token] = max(longest[token], length)
        scores = scores.clone()
        for token, length in longest.items():
            if length >= allowed_length:
                scores[0, token] -= multiplier * base ** (length - allowed_length)
        return scores

    return process


def cases(device):
    def with_dry(**settings):
        return {"dry": pb.Dry(**settings), "logit_bias": LOOP}, [dry(**settings), loop]

    loop = hf.SequenceBiasLogitsProcessor([[[token], bias] for token, bias in LOOP.items()])
    warm = hf.TemperatureLogitsWarper(0.7)
    top_k, top_p = hf.TopKLogitsWarper(40), hf.TopPLogitsWarper(0.8)
    min_p, typical = hf.MinPLogitsWarper(0.1), hf.TypicalLogitsWarper(0.6)
    return [
        ({}, []),
        ({"temperature": 0.7, "top_k": 40}, [warm, top_k]),
        ({"temperature": 0.7, "top_p": 0.8}, [warm, top_p]),
        ({"temperature": 0.7, "min_p": 0.1}, [warm, min_p]),
        ({"temperature": 0.7, "typical_p": 0.6}, [warm, typical]),
        (
            {"temperature": 0.7, "top_k": 40, "top_p": 0.8, "min_p": 0.1, "typical_p": 0.6}
            | {"repetition_penalty": 1.2},
            [hf.RepetitionPenaltyLogitsProcessor(1.2), warm, top_k, top_p, min_p, typical],
        ),
        ({"repetition_penalty": 1.4}, [hf.RepetitionPenaltyLogitsProcessor(1.4)]),
        (
            {"frequency_penalty": 0.3, "presence_penalty": -0.7, "logit_bias": LOOP},
            [counted(frequency=0.3, presence=-0.7), loop],
        ),
        ({"tgi_frequency_penalty": 2, "logit_bias": LOOP}, [counted(share=2), loop]),
        with_dry(multiplier=0.8, base=1.75, allowed_length=2),
        with_dry(multiplier=0.5, base=1.1, allowed_length=1, window=12, breaker_ids=[9]),
        with_dry(multiplier=0.01, base=1.05, allowed_length=3),
        (
            {"watermark": pb.Watermark(gamma=0.3, delta=2.5)},
            [hf.WatermarkLogitsProcessor(VOCAB_SIZE, device, greenlist_ratio=0.3, bias=2.5)],
        ),
        (
            {"min_tokens": 9, "end_token_ids": [7, 8], "logit_bias": LOOP},
            [loop, hf.MinNewTokensLengthLogitsProcessor(len(PROMPT), 9, [7, 8], device)],
        ),
    ]


@pytest.mark.parametrize("costs", [None, FAST_DEVICE], ids=["one-pass", "repeats"])
def test_every_sampler_gives_the_references_distribution_and_token(
    serve, checkpoint, device, costs
):
    reference = Reference(checkpoint("tiny-llama"))
    driver = serve(checkpoint("tiny-llama"), page_count=30, costs=costs)
    runs = [
        (driver.add(PROMPT, 48, pb.Sampling(**asked, seed=seed, top_logprobs=12)), processors)
        for seed, (asked, processors) in enumerate(cases(device))
    ]
    driver.finish_all()
    assert driver.resumptions > 3

    for request, processors in runs:
        output, tops = request.sink, [top for extras in request.sink.extras for top in extras.top]
        assert len(tops) == 48
        for index, scores in enumerate(reference.logits(output).to(device)[:, None]):
            ids = torch.tensor([PROMPT + output.token_ids[:index]], device=device)
            for processor in processors:
                scores = processor(ids, scores)
            logprobs, where = scores[0].log_softmax(-1).cpu(), (request.sampling, index)
            best = [p for p in logprobs.topk(12).values.tolist() if p > -1e9]
            assert list(tops[index].logprobs) == pytest.approx(best, abs=1e-3), where
            assert logprobs[list(tops[index].token_ids)].tolist() == pytest.approx(best, abs=1e-3)
            token = output.token_ids[index]
            assert output.logprobs[index] == pytest.approx(logprobs[token].item(), abs=1e-3), where
            if request.sampling.temperature:
                key = torch.tensor([noise_key(request.sampling.seed, 0)])
                logprobs += gumbel_noise(key, torch.tensor([ids.shape[1]]), VOCAB_SIZE)[0]
            assert logprobs.max() - logprobs[token] < NEAR_TIE, where


def test_sampled_frequencies_fit_the_filtered_distribution(serve, checkpoint):
    driver, draws = serve(checkpoint("tiny-llama")), 2000
    asked = {"temperature": 0.8, "top_k": 12, "top_p": 0.9}
    outputs = [driver.add([5], 1, pb.Sampling(**asked, seed=seed)).sink for seed in range(draws)]
    driver.finish_all()
    scores = Reference(checkpoint("tiny-llama")).logits(outputs[0]) / 0.8
    scores = hf.TopPLogitsWarper(0.9)(None, hf.TopKLogitsWarper(12)(None, scores))[0]
    counts = torch.tensor([output.token_ids[0] for output in outputs]).bincount(
        minlength=VOCAB_SIZE
    )
    kept, expected = scores.isfinite(), scores.softmax(0) * draws
    assert counts[~kept].sum() == 0
    assert ((counts - expected) ** 2 / expected)[kept].sum() < 31.3  # 11 df at most, p = 0.001


def test_extreme_settings_give_finite_logprobs_and_leave_a_neighbour_alone(serve, checkpoint):
    driver = serve(checkpoint("tiny-llama"))
    (alone,) = driver.generate([PROMPT], 40)
    extremes = [
        {"temperature": 1e-5, "repetition_penalty": 1e-6, "top_p": 0.0, "typical_p": 1e-30},
        {"temperature": 1e9, "repetition_penalty": 1e6, "top_k": 2**32 - 1, "min_p": 1},
        {"temperature": 1e-5, "min_p": 1e-38, "min_tokens": 40, "end_token_ids": range(VOCAB_SIZE)},
        {"temperature": 1e-5, "dry": pb.Dry(multiplier=100, base=8, allowed_length=1)}
        | {"grammar": serialize_grammar(from_regex("a{99}"))},
    ]
    outputs = [driver.add(PROMPT, 40, pb.Sampling(**asked)).sink for asked in extremes]
    assert driver.generate([PROMPT], 40)[0].token_ids == alone.token_ids
    assert all(-1e3 < logprob <= 1e-6 for output in outputs for logprob in output.logprobs)


def test_prompt_logprobs_match_in_chunks_and_when_the_prompt_is_cached(serve, checkpoint):
    driver = serve(checkpoint("tiny-llama"), max_prefill_tokens=300)
    (prompt,) = random_prompts([400])
    whole = Reference(checkpoint("tiny-llama")).prompt_logprobs(prompt)
    expected = whole[range(399), prompt[1:]].tolist()
    for cached, positions in ((0, [1, 298, 0]), (368, [1, 369, 0])):
        driver.add([5] * 3, 2, priority=-1)  # so that the chunk does not start its step
        output = driver.add(prompt, 2, pb.Sampling(top_logprobs=3), score_prompt=True).sink
        driver.finish_all()
        assert [extras.prompt_position for extras in output.extras] == positions
        assert output.cached_tokens == cached
        assert [p for n in output.extras for p in n.prompt_logprobs] == pytest.approx(
            expected, abs=1e-3
        )
        tops = [top.logprobs for extras in output.extras for top in extras.prompt_top]
        torch.testing.assert_close(torch.tensor(tops), whole.topk(3).values, atol=1e-3, rtol=0)


SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "name": {"type": "string", "maxLength": 6}},
    "required": ["ok", "name"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("quick_seconds", [0, 60], ids=["copied", "compiled"])
def test_outputs_follow_their_grammars_while_running_ahead_and_across_preemption(
    serve, checkpoint, monkeypatch, quick_seconds
):
    monkeypatch.setattr("outrider_shard.sampling.grammar._QUICK_COMPILE_SECONDS", quick_seconds)

    def fits_schema(text):
        return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))

    tokenizer = tiny_tokenizers.byte_level()
    newline = tokenizer.encode("\n").ids[-1]
    grammars = [
        (from_json_schema(SCHEMA), fits_schema, {}),
        (from_json_schema(SCHEMA), fits_schema, {"logit_bias": {newline: 100}}),
        (from_regex(r"🦉 ñu [0-9]{30}/森"), re.compile(r"🦉 ñu [0-9]{30}/森").fullmatch, {}),
        (from_choices(['say "x"', "a\\b\n"]), {'say "x"', "a\\b\n"}.__contains__, {}),
        (
            from_lark('start: "(" ITEM{20} ")"\nITEM: /[ab],/'),
            re.compile(r"\(([ab],){20}\)").fullmatch,
            {},
        ),
        (from_regex("yes"), "yes".__eq__, {"min_tokens": 50, "end_token_ids": [EOS]}),
    ] * 2
    driver = serve(checkpoint("tiny-llama"), page_count=24, costs=FAST_DEVICE)
    outputs = [
        driver.add(
            PROMPT,
            120,
            pb.Sampling(temperature=1, seed=seed, grammar=serialize_grammar(part), **more),
        ).sink
        for seed, (part, _, more) in enumerate(grammars)
    ]
    assert all(driver.schedule() for _ in range(6)), "planned with no result yet"
    driver.finish_all()
    assert driver.resumptions > 0
    assert any(step.decode.extra_passes for step in driver.steps)
    for output, (_, fits, _) in zip(outputs, grammars, strict=True):
        text = tokenizer.decode(output.token_ids[: output.token_ids.index(EOS)])
        assert fits(text), text


def test_a_grammar_that_cannot_go_on_is_an_error_of_its_row_alone(serve, checkpoint):
    driver = serve(checkpoint("tiny-llama"))
    dead_end = serialize_grammar(from_lark('start: "a" <[100000]>'))
    broken = driver.add(PROMPT, 4, pb.Sampling(grammar=dead_end)).sink
    (neighbour,) = driver.generate([PROMPT], 4)
    assert "grammar cannot be followed" in broken.extras[0].error
    assert not neighbour.extras


def test_a_dead_end_among_repeats_comes_after_as_many_tokens(serve, checkpoint, monkeypatch):
    few_states = partial(LLParserLimits, max_lexer_states=60)
    monkeypatch.setattr("outrider_shard.sampling.grammar.LLParserLimits", few_states)
    sampling = pb.Sampling(grammar=serialize_grammar(from_regex("[0-9]{200}")))

    def dead_end(costs):
        """The step's first token, and the place of the error after it."""
        driver = serve(checkpoint("tiny-llama"), costs=costs)
        output = driver.add(PROMPT, 100, sampling).sink
        while not output.extras:
            first = len(output.token_ids)
            driver.schedule(), driver.update()
        return first, output.extras[0].tokens_before_error

    (alone, zero), (first, later) = dead_end(None), dead_end(pb.StepCosts(pass_seconds=1e-4))
    assert zero == 0 < later
    assert first + later == alone
