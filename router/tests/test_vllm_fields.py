"""What vLLM's additions and OpenAI's rarer fields do, when the model's tokens are forced."""

import random
from types import SimpleNamespace

import openai
import pytest

from outrider_proto import generate_pb2 as pb
from outrider_router.outputs.repetition import RepetitionDetector, RepetitionLimit
from tiny_tokenizers import BOS, EOS

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
ASKED = {CHAT: {"messages": HELLO}, COMPLETIONS: {"prompt": "Salt and black pepper"}}
both_routes = pytest.mark.parametrize("path", [CHAT, COMPLETIONS])


@pytest.fixture
def server(tool_router):
    tool_router.force(" north south")
    return tool_router


@pytest.fixture
def scoring(server):
    """The shard ranks the ids 10, 11, ... at each position of the output."""
    shard = server.shard

    def ranking(token_ids):
        return pb.TopLogprobs(
            token_ids=token_ids, logprobs=[-1.0 - i for i in range(len(token_ids))]
        )

    def annotate(step, result):
        rows = [*step.prefill.rows, *step.decode.rows]
        asked.update({new.row: new for new in step.new_rows})
        for place, (row, count) in enumerate(zip(rows, result.token_counts, strict=True)):
            sampling, extras = asked[row].sampling, result.extras[place]
            likeliest = range(10, 10 + sampling.top_logprobs)
            extras.top.extend([ranking(sampling.logprob_token_ids or likeliest)] * count)

    asked, usual, shard.after_step = {}, shard.after_step, annotate
    yield server
    shard.after_step = usual


def ask(server, path, **fields):
    return server.ok(path, **ASKED[path] | {"max_tokens": 2} | fields)


def chunks(server, path, **fields):
    *events, _ = server.events(path, **ASKED[path] | {"max_tokens": 2, "stream": True} | fields)
    return events


def text_of(reply):
    (choice,) = reply["choices"]
    return choice["message"]["content"] if "message" in choice else choice["text"]


def test_logprobs_are_the_models_own_where_they_matter_on_v1(server):
    def is_raw(path, **body):
        server.ok(path, **body)
        return server.shard.last_row.sampling.raw_logprobs

    for path in (CHAT, "/invocations"):
        assert is_raw(path, messages=HELLO, max_tokens=1, logprobs=True)
        assert is_raw(path, messages=HELLO, max_tokens=1, top_logprobs=1)
        assert not is_raw(path, messages=HELLO, max_tokens=1)
    for path in (COMPLETIONS, "/invocations"):
        assert is_raw(path, prompt="A", max_tokens=1, logprobs=0)
        assert is_raw(path, prompt="A", max_tokens=1, best_of=2)
        assert not is_raw(path, prompt="A", max_tokens=1, n=2)
    asked = {"max_new_tokens": 1, "details": True, "top_n_tokens": 1}
    assert not is_raw("/generate", inputs="A", parameters=asked)


@both_routes
def test_a_reply_names_the_model_that_answered_and_has_the_callers_id(server, path):
    for model in ("gpt-x", "tgi", "fake", None):
        assert ask(server, path, model=model)["model"] == "fake"
    for reply in (ask(server, path, request_id="7"), *chunks(server, path, request_id="7")):
        assert reply["id"] == ("chatcmpl-7" if path == CHAT else "cmpl-7")


@both_routes
def test_token_ids_come_whole_and_in_a_stream(server, path):
    def holder(reply):
        return reply if path == CHAT else reply["choices"][0]

    server.shard.script = script = [*server.force("森"), EOS]  # most add no text
    whole = ask(server, path, return_token_ids=True, max_tokens=9)
    first, *later = chunks(server, path, return_token_ids=True, max_tokens=9)
    assert whole["choices"][0]["token_ids"] == script
    assert [i for chunk in (first, *later) for i in chunk["choices"][0]["token_ids"]] == script
    prompt_ids = list(server.shard.last_row.token_ids)
    assert holder(whole)["prompt_token_ids"] == holder(first)["prompt_token_ids"] == prompt_ids
    assert not any("prompt_token_ids" in holder(chunk) for chunk in later)


def test_tokens_are_named_by_id_and_chosen_ids_replace_the_likeliest(scoring):
    names = [f"token_id:{i}" for i in scoring.shard.script]
    fields = {"return_tokens_as_token_ids": True, "logprob_token_ids": [30, 20, 30]}
    entries = ask(scoring, CHAT, top_logprobs=1, **fields)["choices"][0]["logprobs"]["content"]
    assert [entry["token"] for entry in entries] == names
    assert [top["token"] for top in entries[0]["top_logprobs"]] == ["token_id:30", "token_id:20"]
    logprobs = ask(scoring, COMPLETIONS, **fields)["choices"][0]["logprobs"]
    assert logprobs["tokens"] == names
    assert logprobs["top_logprobs"][0] == {"token_id:30": -1, "token_id:20": -2, names[0]: -0.5}


@both_routes
def test_the_prompt_and_the_output_each_get_the_count_of_logprobs_asked(scoring, path):
    def ranked(position):
        return {key: (entry["logprob"], entry["rank"]) for key, entry in position.items()}

    def found(reply):
        return (reply if path == CHAT else reply["choices"][0])["prompt_logprobs"]

    field = "top_logprobs" if path == CHAT else "logprobs"
    whole = ask(scoring, path, prompt_logprobs=1, cache_salt=path, **{field: 3})
    ids, expected = list(scoring.shard.last_row.token_ids), []
    for at in range(1, len(ids)):
        logprob, (best,) = scoring.shard.score(SimpleNamespace(tokens=ids, top_count=1), at)
        expected.append({str(ids[at]): (logprob, None), str(best): (-1, 1)})
    assert list(map(ranked, found(whole)[1:])) == expected
    assert found(whole)[0] is None
    assert found(whole)[-1][str(ids[-1])]["decoded_token"] == scoring.tokenizer.decode(ids[-1:])
    assert found(chunks(scoring, path, prompt_logprobs=1, cache_salt=path * 2)[0]) == found(whole)
    logprobs = ask(scoring, path, prompt_logprobs=3, **{field: 1})["choices"][0]["logprobs"]
    if path == CHAT:
        assert len(logprobs["content"][0]["top_logprobs"]) == 1
    else:
        assert len(logprobs["top_logprobs"][0]) == 2  # with the token itself


@both_routes
def test_continuous_usage_counts_each_choice_so_far(server, path):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *each, last = chunks(server, path, n=2, stream_options=options)
    counts = [(c["choices"][0]["index"], c["usage"]["completion_tokens"]) for c in each]
    assert sorted(counts) == [(0, 1), (0, 2), (1, 1), (1, 2)]
    assert {c["usage"]["prompt_tokens"] for c in each} == {last["usage"]["prompt_tokens"]}
    assert last["usage"]["completion_tokens"] == 4


@both_routes
def test_special_tokens_and_stop_tokens_are_shown_only_when_asked(server, path):
    def text(**fields):
        return text_of(ask(server, path, max_tokens=9, **fields))

    _, _, south, _ = server.force(" north<unk> south</s>")
    shown, kept = {"skip_special_tokens": False}, {"include_stop_str_in_output": True}
    assert text() == text(**kept) == " north south"
    assert text(**shown) == " north<unk> south"
    assert text(**shown, **kept) == " north<unk> south</s>"
    assert text(stop_token_ids=[south]) == " north"
    assert text(stop_token_ids=[south], **kept) == " north south"


def test_a_bad_word_is_banned_with_and_without_its_space(server):
    ask(server, CHAT, bad_words=["north", " north"], allowed_token_ids=[9, 7, 9])
    sampling = server.shard.last_row.sampling
    banned = [server.tokenizer.decode(sequence.ids) for sequence in sampling.banned_sequences]
    assert sorted(banned) == [" north", "north"]
    assert sampling.allowed_token_ids == [9, 7]


def test_a_truncated_prompt_is_echoed_as_the_model_saw_it(server):
    prompt = {"prompt": " east west boat", "truncate_prompt_tokens": 3, "echo": True}
    assert text_of(ask(server, COMPLETIONS, **prompt)) == " west boat north south"
    assert server.shard.last_row.token_ids[0] == BOS
    right = ask(server, COMPLETIONS, **prompt, truncation_side="right")
    assert text_of(right) == " east west north south"
    usage = ask(server, COMPLETIONS, prompt=[7] * 9000, truncate_prompt_tokens=-1)["usage"]
    assert usage["total_tokens"] == server.get("/info").json()["max_total_tokens"]


@both_routes
def test_vllms_constraints_give_the_grammar_of_response_format(server, path):
    def grammar(**fields):
        ask(server, path, **fields)
        return server.shard.last_row.sampling.grammar

    values = {"json": {"type": "integer"}, "regex": "a+", "choice": ["a"], "grammar": 'start: "a"'}
    for name, value in values.items():
        form = {"type": {"grammar": "lark"}.get(name, name), "value": value}
        assert grammar(**{f"guided_{name}": value}) == grammar(response_format=form) != ""
        assert grammar(structured_outputs={name: value}) == grammar(response_format=form)
    any_object = grammar(response_format={"type": "json_object"})
    assert grammar(structured_outputs={"json_object": True}) == any_object
    for spacing in ({"disable_any_whitespace": True}, {"whitespace_pattern": " ?"}):
        assert grammar(structured_outputs={"json_object": True} | spacing) != any_object
    assert "start" in grammar(guided_grammar='root ::= "yes" | "no"')


def test_repetition_is_found_where_a_plain_search_finds_it():
    draw = random.Random(0)
    for _ in range(200):
        shortest, times = draw.randint(1, 3), draw.randint(2, 4)
        longest = shortest + draw.randint(0, 3)
        detector, seen = RepetitionDetector(RepetitionLimit(shortest, longest, times)), []
        for token_id in draw.choices([0, 1], k=30):
            seen.append(token_id)
            sizes = [size for size in range(shortest, longest + 1) if size * times <= len(seen)]
            expected = any(seen[-size * times :] == seen[-size:] * times for size in sizes)
            assert detector.add(token_id) == expected


@both_routes
def test_a_repeating_output_ends_with_its_own_reason(server, path):
    detection = {"max_pattern_size": 4, "min_count": 3}
    reply = ask(server, path, repetition_detection=detection, max_tokens=99)
    assert text_of(reply) == " north south" * 3
    assert reply["choices"][0]["finish_reason"] == "repetition"


def test_chat_echoes_only_an_assistants_last_message(server):
    messages = [*HELLO, {"role": "assistant", "content": "Go"}]
    assert text_of(ask(server, CHAT, echo=True)) == " north south"
    reply = ask(server, CHAT, messages=messages, echo=True, return_prompt_text=True)
    assert text_of(reply) == "Go north south"
    assert reply["prompt_text"] == "[user] Hello[assistant] Go"
    streamed = chunks(server, CHAT, messages=messages, echo=True)
    assert "".join(c["choices"][0]["delta"]["content"] for c in streamed) == "Go north south"


def test_reasoning_can_be_left_out(server):
    count = len(server.force("<think>Hm.</think>Yes"))
    (choice,) = ask(server, CHAT, max_tokens=count, include_reasoning=False)["choices"]
    assert choice["message"] == {"role": "assistant", "content": "Yes"}


def test_the_older_form_of_tools_goes_round_through_openais_client(server):
    server.force('<tool_call>\n{"name": "weigh", "arguments": {"a": 1}}\n</tool_call></s>')
    request = {"model": "fake", "functions": [{"name": "weigh"}], "messages": HELLO}
    with openai.OpenAI(base_url=str(server.base_url.join("/v1")), api_key="-") as client:
        (choice,) = client.chat.completions.create(**request).choices
        with client.chat.completions.stream(**request) as stream:
            (streamed,) = stream.get_final_completion().choices
    for each in (choice, streamed):
        assert (each.finish_reason, each.message.tool_calls) == ("function_call", None)
        assert each.message.function_call.to_dict() == {"name": "weigh", "arguments": '{"a": 1}'}
    result = {"role": "function", "name": "weigh", "content": "12 kg"}
    history = [*HELLO, choice.message.model_dump(), result, {"role": "assistant", "refusal": "No."}]
    text = server.ok("/chat_tokenize", messages=history)["templated_text"]
    assert text.endswith('{"a": 1}}\n</tool_call>[tool] 12 kg (call00001)[assistant] No.')


def test_effort_closes_reasoning_that_is_always_opened_and_offers_none_to_other_models(server):
    def prompt(**fields):
        asked = {"chat_template_kwargs": {"think": True}, "return_prompt_text": True}
        return ask(server, CHAT, **asked, **fields)["prompt_text"]

    def grammar(**fields):
        ask(server, CHAT, guided_regex="a", **fields)
        return server.shard.last_row.sampling.grammar

    assert prompt(reasoning_effort="low").endswith("<think>\n")
    assert prompt(reasoning_effort="none").endswith("<think>\n\n</think>\n\n")
    assert grammar(reasoning_effort="high") == grammar()
