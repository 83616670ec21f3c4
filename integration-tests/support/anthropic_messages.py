"""Requests to /v1/messages, with each response checked against the types of Anthropic's SDK."""

import json

from anthropic import Anthropic
from anthropic.types import Message, RawMessageStreamEvent
from anthropic.types.beta import BetaMessage, BetaRawMessageStreamEvent
from pydantic import TypeAdapter

MESSAGES, COUNT = "/v1/messages", "/v1/messages/count_tokens"
HELLO = {"role": "user", "content": "Hello"}
BASE = {"model": "claude-sonnet-4-5", "max_tokens": 1, "messages": [HELLO]}
_EVENTS = [TypeAdapter(RawMessageStreamEvent), TypeAdapter(BetaRawMessageStreamEvent)]


def sdk(router, **options):
    options = {"api_key": "none", "max_retries": 0, "timeout": 120} | options
    return Anthropic(base_url=str(router.base_url), **options)


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def create(router, **fields):
    message = router.ok(MESSAGES, **BASE | fields)
    for kind in (Message, BetaMessage):
        kind.model_validate(message, strict=True)
    return message


def prompt_of(router, **fields):
    create(router, **fields)
    return router.tokenizer.decode(router.shard.last_row.token_ids, skip_special_tokens=False)


def read_events(lines):
    for line in lines:
        if line.startswith("event: "):
            event = json.loads(next(lines).removeprefix("data: "))
            assert event["type"] == line.removeprefix("event: ")
            for adapter in _EVENTS if event["type"] not in ("ping", "error") else ():
                adapter.validate_python(event, strict=True)
            yield event
        else:
            assert not line


def events_of(router, headers=None, **fields):
    response = router.post(MESSAGES, json=BASE | fields | {"stream": True}, headers=headers)
    assert response.status_code == 200, response.text
    return list(read_events(iter(response.text.split("\n"))))


def both_ways(router, **fields):
    """The whole message without its calls' ids, once the SDK has built the same from a stream."""
    fields = {"max_tokens": 32_000} | fields
    whole, events = create(router, **fields), events_of(router, **fields)
    assert (events[0]["type"], events[-1]["type"]) == ("message_start", "message_stop")
    starts, stops = (
        [event["index"] for event in events if event["type"] == f"content_block_{edge}"]
        for edge in ("start", "stop")
    )
    assert starts == stops == list(range(len(whole["content"])))
    with sdk(router) as client, client.messages.stream(**BASE, extra_body=fields) as stream:
        built = stream.get_final_message().model_dump(exclude_none=True)
    for block in (*whole["content"], *built["content"]):
        block.pop("id", None)
    for name in ("content", "stop_reason", "stop_sequence"):
        assert built.get(name) == whole[name]
    assert built["usage"]["output_tokens"] == whole["usage"]["output_tokens"]
    return whole


def error_of(response):
    """The status, the type and the message."""
    body = response.json()
    assert (body["type"], body["request_id"]) == ("error", response.headers["request-id"])
    return response.status_code, body["error"]["type"], body["error"]["message"]
