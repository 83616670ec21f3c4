"""Requests to /v1/responses, with each answer checked against the types of OpenAI's SDK."""

import json

import openai
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

PATH = "/v1/responses"
_EVENT = TypeAdapter(ResponseStreamEvent)


def sdk(router):
    return openai.OpenAI(base_url=f"{router.base_url}/v1", api_key="none", max_retries=0)


def create(client, **body):
    response = client.ok(PATH, **body)
    Response.model_validate(response, strict=True)
    return response


def parse_stream(text):
    events = []
    for frame in text.removesuffix("\n\n").split("\n\n"):
        if frame != ":":
            name, data = frame.split("\n")
            events.append(event := json.loads(data.removeprefix("data: ")))
            assert name == f"event: {event['type']}"
            _EVENT.validate_python(event, strict=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    return events


def stream(client, **body):
    response = client.post(PATH, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    return parse_stream(response.text)


def both_ways(client, **body):
    """The whole response, having checked that the stream and its deltas say the same."""
    whole, events = create(client, **body), stream(client, **body)
    last = events[-1]["response"]
    assert events[-1]["type"] == f"response.{whole['status']}"
    assert _without_ids(last["output"]) == _without_ids(whole["output"])
    for item in last["output"]:
        own = [e for e in events if item["id"] in (e.get("item_id"), e.get("item", {}).get("id"))]
        assert own[0]["type"] == "response.output_item.added"
        assert (own[-1]["type"], own[-1]["item"]) == ("response.output_item.done", item)
        assert "".join(event.get("delta", "") for event in own) == text_of(item)
    return whole


def text_of(item):
    if "content" in item:
        return "".join(part["text"] for part in item["content"])
    return item["arguments"] if "arguments" in item else item["input"]


def refusal(client, status=400, **body):
    response = client.post(PATH, json=body)
    assert response.status_code == status, response.text
    return response.json()["error"]


def last_prompt(router):
    return router.tokenizer.decode(list(router.shard.last_row.token_ids), False)


def _without_ids(items):
    return [{k: v for k, v in item.items() if k not in ("id", "call_id")} for item in items]
