"""The clients that TGI's and OpenAI's users have, unchanged, on SmolLM2-135M-Instruct."""

import json
from typing import Literal

import huggingface_hub
import pydantic
import pytest
import text_generation
import torch
from transformers import AutoModelForCausalLM

from matching import Reference

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the clients' own

PROMPT = "The capital of France is"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
LAMP = {
    "type": "function",
    "function": {
        "name": "set_lamp",
        "description": "Switch the lamp on or off.",
        "parameters": {
            "type": "object",
            "properties": {"on": {"type": "boolean"}},
            "required": ["on"],
        },
    },
}


class City(pydantic.BaseModel):
    name: Literal["Paris", "Lyon"]
    is_capital: bool


@pytest.fixture(scope="module")
def tgi(server):
    return text_generation.Client(str(server.base_url), timeout=120)


@pytest.fixture(scope="module")
def hub(server):
    return huggingface_hub.InferenceClient(str(server.base_url), token="-")


def strictly(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def test_text_generation_generates_streamed_and_not(tgi):
    whole = tgi.generate(PROMPT, max_new_tokens=9, stop_sequences=["."], top_n_tokens=2)
    assert (whole.generated_text, whole.details.finish_reason) == (" Paris.", "stop_sequence")
    assert [top[0].id for top in whole.details.top_tokens] == [t.id for t in whole.details.tokens]
    events = list(tgi.generate_stream(PROMPT, max_new_tokens=2, top_n_tokens=2))
    assert [event.token.text for event in events] == [" Paris", "."]
    assert (events[-1].generated_text, events[-1].details.finish_reason) == (" Paris.", "length")
    assert len(events[0].top_tokens) == 2


def test_text_generation_gets_the_best_of_several_and_each_seed_repeats_its_own(tgi):
    sampling = {"do_sample": True, "max_new_tokens": 5, "typical_p": 0.9, "watermark": True}
    best = tgi.generate("A small boat", best_of=3, **sampling)
    sequences = [best.details, *best.details.best_of_sequences]
    means = [sum(t.logprob for t in each.tokens) / len(each.tokens) for each in sequences]
    assert (len(means), means[0]) == (3, max(means))
    again = tgi.generate("A small boat", seed=sequences[2].seed, **sampling)
    assert again.generated_text == sequences[2].generated_text


def test_text_generation_chats_and_raises_its_own_errors(tgi):
    assert "Paris" in tgi.chat(QUESTION, temperature=0, max_tokens=9).choices[0].message.content
    with pytest.raises(text_generation.errors.ValidationError, match="limit is 8191"):
        tgi.generate("pebble " * 9000)
    with pytest.raises(text_generation.errors.ValidationError, match="unclosed"):
        list(tgi.generate_stream("A", grammar={"type": "regex", "value": "(ab["}))
    with pytest.raises(text_generation.errors.ValidationError):
        tgi.chat(QUESTION, max_tokens=9000)


def test_prompt_logprobs_are_whole_and_right_also_on_a_cached_prompt(tgi, tokenizer, checkpoint):
    text = "One fish, two fish, red fish, blue fish. " * 5
    ids = tokenizer(text)["input_ids"]
    expected = Reference(checkpoint("smollm2")).prompt_logprobs(ids)[range(len(ids) - 1), ids[1:]]
    for _ in range(2):
        prefill = tgi.generate(text, max_new_tokens=1, decoder_input_details=True).details.prefill
        assert ([t.id for t in prefill], "".join(t.text for t in prefill)) == (ids, text)
        assert prefill[0].logprob is None
        assert [t.logprob for t in prefill[1:]] == pytest.approx(expected.tolist(), abs=1e-3)


def test_the_repetition_penalty_gives_transformers_tokens(tgi, tokenizer, checkpoint):
    text, settings = "tick tock tick tock", {"max_new_tokens": 12, "repetition_penalty": 1.4}
    model = AutoModelForCausalLM.from_pretrained(checkpoint("smollm2"), dtype=torch.float32)
    inputs = tokenizer(text, return_tensors="pt")
    expected = model.generate(**inputs, **settings, do_sample=False)[0, inputs.input_ids.shape[1] :]
    assert [t.id for t in tgi.generate(text, **settings).details.tokens] == expected.tolist()
    assert [t.id for t in tgi.generate(text, max_new_tokens=12).details.tokens] != expected.tolist()


def test_huggingface_hub_generates(hub):
    asked = {"max_new_tokens": 2, "return_full_text": False}
    assert hub.text_generation(PROMPT, **asked) == " Paris."
    assert list(hub.text_generation(PROMPT, stream=True, **asked)) == [" Paris", "."]
    assert hub.text_generation(PROMPT, details=True, **asked).details.generated_tokens == 2
    grammar = {"type": "regex", "value": "🦉 ñu 森"}
    assert "".join(hub.text_generation("A", grammar=grammar, stream=True)) == "🦉 ñu 森<|im_end|>"
    with pytest.raises(huggingface_hub.errors.ValidationError, match="top_p"):
        hub.text_generation(PROMPT, top_p=2)


def test_huggingface_hub_chats_with_a_schema_and_a_tool(hub):
    chunks = hub.chat_completion(QUESTION, temperature=0, stream=True)
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == f"{PROMPT} Paris."
    schema = {
        "type": "json_schema",
        "json_schema": {
            "name": "city",
            "schema": City.model_json_schema() | {"additionalProperties": False},
        },
    }
    answer = hub.chat_completion(QUESTION, temperature=0, response_format=schema, max_tokens=80)
    assert City.model_validate_json(answer.choices[0].message.content).name == "Paris"
    answer = hub.chat_completion(QUESTION, temperature=0, tools=[LAMP], tool_choice="required")
    (call,) = answer.choices[0].message.tool_calls
    assert (call.function.name, set(json.loads(call.function.arguments))) == ("set_lamp", {"on"})


def test_openais_helpers_parse_structured_output(client):
    request = {"model": "tgi", "messages": QUESTION, "response_format": City, "temperature": 0}
    parsed = client.chat.completions.parse(**request).choices[0].message.parsed
    with client.chat.completions.stream(**request) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed
    assert parsed.name == "Paris"
    assert [model.id for model in client.models.list()] == ["HuggingFaceTB/SmolLM2-135M-Instruct"]


@pytest.mark.parametrize("any_object", [False, True])
def test_json_ends_although_whitespace_is_favoured(client, tokenizer, any_object):
    (newline,), (brace,) = tokenizer(["\n", "}"])["input_ids"]
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    form, bias = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}, {}
    if any_object:  # which this small model would go on adding keys to
        form, bias = {"type": "json_object"}, {brace: 50}
    (choice,) = client.chat.completions.create(
        model="tgi",
        messages=QUESTION,
        max_tokens=200,
        temperature=0,
        response_format=form,
        logit_bias=bias | {newline: 100},
    ).choices
    assert choice.finish_reason == "stop"
    assert isinstance(json.loads(choice.message.content), dict)


def test_seeded_choices_differ_from_each_other_and_repeat(client):
    def texts(**more):
        answer = client.completions.create(
            model="tgi", prompt="A small boat", seed=1, max_tokens=6, logprobs=0, **more
        )
        return [(sum(c.logprobs.token_logprobs), c.text) for c in answer.choices]

    three = texts(n=3)
    assert len({text for _, text in three}) == 3
    assert texts()[0][1] == three[0][1]
    assert texts(best_of=3)[0][1] == max(three)[1]


def test_echo_scores_the_prompt_alone_or_with_the_output(client, tokenizer):
    request = {"model": "tgi", "prompt": PROMPT, "echo": True, "logprobs": 2, "temperature": 0}
    both = client.completions.create(**request, max_tokens=1).choices[0]
    alone = client.completions.create(**request, max_tokens=0)
    assert (both.text, alone.choices[0].text, alone.usage.completion_tokens) == (
        f"{PROMPT} Paris",
        PROMPT,
        0,
    )
    scores = both.logprobs
    assert scores.token_logprobs[:-1] == pytest.approx(alone.choices[0].logprobs.token_logprobs)
    assert [
        both.text[at:].startswith(t)
        for at, t in zip(scores.text_offset, scores.tokens, strict=True)
    ] == [True] * 6
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    for token, logprob, top in list(
        zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True)
    )[1:]:
        assert top[token] == logprob
        assert len(top) in (2, 3)


@pytest.mark.parametrize(
    "narrow", [{"top_k": 1}, {"response_format": {"type": "regex", "value": "yes"}}]
)
@pytest.mark.parametrize("stream", [False, True])
def test_top_logprobs_list_tokens_that_could_not_be_chosen(server, narrow, stream):
    body = {"messages": QUESTION, "max_tokens": 2, "logprobs": True, "top_logprobs": 5}
    response = server.post("/v1/chat/completions", json=body | narrow | {"stream": stream})
    frames = [f.removeprefix("data: ") for f in response.text.split("\n\n") if "{" in f]
    entries = [e for f in frames for e in strictly(f)["choices"][0]["logprobs"]["content"]]
    assert entries
    for entry in entries:
        assert len(entry["top_logprobs"]) == 5
        assert all(-100 < top["logprob"] <= 0 for top in entry["top_logprobs"])


def test_a_bad_grammar_and_extreme_values_leave_an_open_stream_alone(server):
    asked = {"inputs": "Once upon a time", "parameters": {"max_new_tokens": 24}}
    expected = server.ok("/generate", **asked)["generated_text"]
    events = server.events("/generate_stream", **asked)
    next(events)
    for parameters, status in [
        ({"grammar": {"type": "json", "value": {"type": "banana"}}}, 422),
        ({"top_k": 5_000_000_000, "temperature": 1e300, "repetition_penalty": 1e-300}, 200),
        ({"top_p": 1e-300, "typical_p": 1e-300, "min_p": 1e-300, "temperature": 1e-4}, 200),
    ]:
        body = {"inputs": "A", "parameters": parameters | {"max_new_tokens": 2}}
        assert server.post("/generate", json=body).status_code == status
    assert list(events)[-1]["generated_text"] == expected


def test_a_model_with_no_tool_format_calls_through_a_grammar(client):
    messages = [{"role": "user", "content": "Switch the lamp on."}]
    with client.chat.completions.stream(
        model="tgi",
        messages=messages,
        tools=[{**LAMP, "function": LAMP["function"] | {"strict": True}}],
        temperature=0,
    ) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, choice.finish_reason) == ("set_lamp", "tool_calls")
    assert call.function.parsed_arguments in ({"on": True}, {"on": False})
