"""Other clients' spellings of a schema or a message are understood or refused, never dropped."""

import pytest

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"depth": {"type": "integer"}}, "required": ["depth"]}
WRAPPED = {"name": "sounding", "schema": SCHEMA}


def grammar(router, **fields):
    router.ok(CHAT, messages=HELLO, max_tokens=1, **fields)
    return router.shard.last_row.sampling.grammar


@pytest.mark.parametrize(
    "form",
    [
        {"type": "json_schema", "json_schema": WRAPPED},
        {"type": "json_schema", **WRAPPED},
        {"type": "json_object", "json_schema": WRAPPED},
        {"type": "json_object", "json_schema": SCHEMA},
        {"type": "json_object", "schema": SCHEMA},
        {"type": "json_object", "schema": WRAPPED},
        {"type": "json", "value": WRAPPED},
    ],
)
def test_a_schema_is_enforced_with_or_without_its_wrapper(tool_router, form):
    expected = grammar(tool_router, guided_json=SCHEMA)
    assert "depth" in expected
    assert grammar(tool_router, response_format=form) == expected
    assert grammar(tool_router, guided_json=WRAPPED) == expected


@pytest.mark.parametrize("misplaced", [SCHEMA, {"schema_": SCHEMA}, {"parameters": SCHEMA}])
def test_a_schema_under_another_key_is_refused(tool_router, misplaced):
    form = {"type": "json_schema", "json_schema": {"name": "sounding"} | misplaced}
    response = tool_router.post(CHAT, json={"messages": HELLO, "response_format": form})
    assert response.status_code == 400
    assert '"schema": ...' in response.json()["error"]["message"]


def test_a_misspelled_constraint_is_refused(tool_router):
    body = {"messages": HELLO, "structured_outputs": {"json_schema": SCHEMA}}
    response = tool_router.post(CHAT, json=body)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == "structured_outputs.json_schema"
    assert grammar(tool_router, structured_outputs={"regex": "a", "_backend": None})


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"role": "user", "content": ["Cod", {"type": "text", "text": "?"}]}, {"content": "Cod?"}),
        ({"role": "tool", "tool_call_id": "a", "content": None}, {"content": ""}),
        (
            {"role": "assistant", "content": [{"type": "reasoning", "reasoning": "Hm"}, "Cod"]},
            {"content": "Cod", "reasoning": "Hm"},
        ),
    ],
)
def test_a_message_as_frameworks_write_it(tool_router, sent, meant):
    def prompt(message):
        return tool_router.ok("/chat_tokenize", messages=[*HELLO, message, *HELLO])

    assert prompt(sent) == prompt(sent | meant)
