"""Fields of /v1 whose effect needs a real model."""

import pytest

from matching import Reference

CHAT = "/v1/chat/completions"
COLOUR = [{"role": "user", "content": "Name a colour."}]


def test_top_logprobs_do_not_follow_the_samplers(server):
    def top(**fields):
        asked = {"messages": COLOUR, "max_tokens": 1, "logprobs": True, "top_logprobs": 5}
        (entry,) = server.ok(CHAT, **asked, **fields)["choices"][0]["logprobs"]["content"]
        return {each["token"]: each["logprob"] for each in entry["top_logprobs"]}

    own = top(temperature=1)
    assert len(own) == 5
    assert top(temperature=0.2, top_p=0.5, repetition_penalty=2) == pytest.approx(own, abs=1e-4)
    assert top(guided_choice=["red", "blue"]) == pytest.approx(own, abs=1e-4)


def test_prompt_logprobs_are_transformers_for_every_choice(server, checkpoint):
    asked = {"prompt": "The capital of France is", "max_tokens": 1, "n": 2}
    choices = server.ok("/v1/completions", **asked, prompt_logprobs=1, return_token_ids=True)
    ids = choices["choices"][0]["prompt_token_ids"]
    reference = Reference(checkpoint("smollm2")).prompt_logprobs(ids)
    for choice in choices["choices"]:
        first, *later = choice["prompt_logprobs"]
        assert first is None
        for found, token_id, row in zip(later, ids[1:], reference, strict=False):
            expected = {str(i): float(row[i]) for i in (token_id, int(row.argmax()))}
            assert {i: f["logprob"] for i, f in found.items()} == pytest.approx(expected, abs=1e-3)
        assert len(later) == len(ids) - 1


def test_bad_words_allowed_ids_and_gbnf_bind_the_output(server, tokenizer):
    def text(**fields):
        asked = {"prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}
        return server.ok("/v1/completions", **asked, **fields)["choices"][0]["text"]

    assert "Paris" in text()
    assert "Paris" not in text(bad_words=["Paris"])
    assert text(allowed_token_ids=tokenizer.encode(" Rome")) == " Rome" * 4
    assert text(guided_grammar='root ::= " " city\ncity ::= "Oslo"') == " Oslo"
