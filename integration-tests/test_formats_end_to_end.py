"""Each tool-call format through each API, on a real shard whose tiny model writes a script."""

import pytest

from chat_apis import APIS
from coding_agents import AGENTS, UNCACHED_TOKENS
from format_scripts import ANSWER, BREAK_AFTER, FORMATS, FUNCTIONS, PREAMBLE, REASONING
from scripted_server import scripted_shard

ALWAYS_RUN = {"hermes"}


@pytest.fixture(scope="module")
def start_scripted(tmp_path_factory):
    with scripted_shard(tmp_path_factory.mktemp("scripted")) as start:
        yield start


@pytest.fixture(
    scope="module",
    params=[pytest.param(n, marks=() if n in ALWAYS_RUN else pytest.mark.slow) for n in FORMATS],
)
def scripted(request, start_scripted):
    with start_scripted(request.param) as server:
        yield server


@pytest.fixture(params=APIS)
def api(request):
    return APIS[request.param]


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


def test_calls_and_then_an_answer_arrive_in_their_own_fields(scripted, api, stream):
    asked = scripted.ask(api, "calling", stream)
    assert asked == scripted.expected("calling", PREAMBLE, scripted.format.calls, "tool_calls")
    if asked.reasoning_tokens is not None:
        assert (asked.reasoning_tokens > 0) == bool(asked.reasoning)

    answered = scripted.ask(api, "answering", stream, api.with_results(asked, "done"))
    assert answered == scripted.expected("answering", ANSWER, [], "stop")


def test_a_cut_call_is_neither_a_call_nor_content(scripted, api, stream):
    up_to_the_break = scripted.token_count("malformed") - 1
    reply = scripted.ask(api, "calling", stream, max_tokens=up_to_the_break)
    reply.content = reply.content.rstrip("\n")  # only a whole call takes the newline before it
    assert reply == scripted.expected("calling", PREAMBLE, [], "length")


def test_a_malformed_call_comes_back_as_text(scripted, api, stream):
    reply = scripted.ask(api, "malformed", stream)
    expected = scripted.expected("malformed", PREAMBLE, [], "stop")
    assert (reply.reasoning, reply.calls, reply.finish) == (expected.reasoning, [], "stop")
    call = scripted.format.call(*scripted.format.calls[0]).lstrip()
    assert reply.content.startswith(expected.content)
    assert reply.content.endswith(call[: call.index(BREAK_AFTER)] + BREAK_AFTER)


@pytest.mark.parametrize("agent", AGENTS.values(), ids=AGENTS)
def test_a_coding_agent_gets_its_calls_and_its_next_turn_hits_the_cache(scripted, agent):
    def send(question, history=(), max_tokens=1):
        return agent.send(scripted.client, question, FUNCTIONS, history, max_tokens)

    question = scripted.question_for("calling", lambda question: send(question).prompt_tokens)
    first = send(question, max_tokens=None)
    assert first == scripted.expected("calling", PREAMBLE, scripted.format.calls, "tool_calls")

    second = send(question, agent.with_results(first, "done"))
    assert second.prompt_tokens > first.prompt_tokens
    assert second.cached_tokens >= first.prompt_tokens - UNCACHED_TOKENS


def _with_budget(api, body, budget):
    if api is APIS["messages"]:
        return body | {"thinking": {"type": "enabled", "budget_tokens": budget}}
    return body | {"thinking_token_budget": budget}


def _budget_question(scripted, api):
    def count(question):
        body = api.body([{"role": "user", "content": question}], FUNCTIONS, 1, False)
        return api.send(scripted.client, _with_budget(api, body, 3)).prompt_tokens

    return [{"role": "user", "content": scripted.question_for("answering", count)}]


@pytest.mark.parametrize("scripted", ["hermes"], indirect=True)
def test_a_thinking_budget_ends_the_reasoning_and_the_answer_follows(scripted, api, stream):
    body = api.body(_budget_question(scripted, api), FUNCTIONS, 99, stream)
    assert api.send(scripted.client, _with_budget(api, body, 98)).reasoning == REASONING
    reply = api.send(scripted.client, _with_budget(api, body, 3))
    script = scripted.tokenizer.encode(scripted.format.answering).ids
    assert reply.reasoning == scripted.tokenizer.decode(script[1:4]).strip() != ""
    assert reply.content.endswith(ANSWER)
    assert reply.finish == "stop"
    if api is APIS["chat"] and not stream:
        choices = scripted.client.ok(api.path, **_with_budget(api, body, 3), n=2)["choices"]
        assert [one["message"]["reasoning"] for one in choices] == [reply.reasoning] * 2
