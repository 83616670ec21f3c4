"""What a client gets for schemas that no grammar enforces, and for strict tools."""

import pytest

import tiny_tokenizers
from tiny_tokenizers import EOS

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
SET = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
CALL = '<tool_call>\n{"name": "f", "arguments": {"v": %s}}\n</tool_call>'


def tools(schema, **more):
    parameters = {"type": "object", "properties": {"v": schema}, "required": ["v"]}
    return [{"type": "function", "function": {"name": "f", "parameters": parameters, **more}}]


def arguments(choice):
    return [call["function"]["arguments"] for call in choice["message"]["tool_calls"]]


@pytest.fixture(scope="module")
def without_grammars(start_router):
    template = tiny_tokenizers.TOOL_TEMPLATES["hermes"]
    with start_router("with_markers", "--disable-grammar-support", template=template) as router:
        yield router


@pytest.mark.parametrize(
    ("schema", "hint"),
    [
        (SET, "uniqueItems"),
        ({"type": "object", "patternProperties": {"a": {}, "b": {}}}, "patternProperties"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "minLength"),
    ],
)
def test_without_strict_the_rest_is_a_hint_in_the_prompt(tool_router, schema, hint):
    tool_router.force(CALL % "[]").append(EOS)
    tool_router.ok(CHAT, messages=HELLO, tools=tools(schema), tool_choice="required")
    row = tool_router.shard.last_row
    assert hint in tool_router.tokenizer.decode(list(row.token_ids))
    assert hint not in row.sampling.grammar
    assert f'"v": {{"type": "{schema["type"]}"' in row.sampling.grammar


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": tools(SET, strict=True)},
        {"tools": tools(SET, strict=True), "tool_choice": "required"},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SET}}},
    ],
)
def test_elsewhere_it_is_refused_by_name(tool_router, fields):
    response = tool_router.post(CHAT, json={"messages": HELLO, **fields})
    assert response.status_code == 400
    assert "uniqueItems" in response.json()["error"]["message"]


def test_a_strict_tool_gets_a_grammar_under_auto_and_stop_spares_its_call(tool_router):
    tool_router.force("On it.\n" + CALL % "true").append(EOS)
    body = {"messages": HELLO, "tools": tools({"type": "boolean"}, strict=True)}
    (choice,) = tool_router.ok(CHAT, **body, stop="true")["choices"]
    assert (choice["message"]["content"], arguments(choice)) == ("On it.", ['{"v": true}'])
    assert "boolean" in tool_router.shard.last_row.sampling.grammar
    (choice,) = tool_router.ok(CHAT, **body, stop=" it")["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("On", "stop")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "boolean"}, "true", "1"),
        ({"type": "number", "multipleOf": 0.01}, "0.07", "0.075"),
        ({"type": "string", "pattern": "^(?!b)"}, '"ab"', '"ba"'),
        ({"type": "object", "propertyNames": {"maxLength": 1}}, '{"a": 1}', '{"ab": 1}'),
        ({"type": "string", "pattern": "^(a|aa)+$"}, '"aa"', f'"{"a" * 60}b"'),
        ({"type": "string"}, '""', "null"),
    ],
)
def test_without_grammars_a_strict_call_is_validated(without_grammars, schema, good, bad):
    router, body = without_grammars, {"messages": HELLO, "tools": tools(schema, strict=True)}
    router.force(CALL % good).append(EOS)
    assert arguments(router.ok(CHAT, **body)["choices"][0]) == [f'{{"v": {good}}}']
    assert router.shard.last_row.sampling.grammar == ""
    router.force(CALL % bad).append(EOS)
    response = router.post(CHAT, json=body)
    assert response.status_code == 500
    assert "strict schema" in response.json()["error"]["message"]
    streamed = router.post(CHAT, json=body | {"stream": True}).text
    assert "strict schema" in streamed
    assert "tool_calls" not in streamed
