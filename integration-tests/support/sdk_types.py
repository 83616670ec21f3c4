"""Validates what the server sends against the types of OpenAI's and Anthropic's SDKs.

The SDKs build their objects without validation, so a client that runs proves little by itself.
"""

import json
from functools import cache

from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
_TYPES = {
    CHAT: (ChatCompletion, ChatCompletionChunk),
    RESPONSES: (Response, ResponseStreamEvent),
    MESSAGES: (Message, RawMessageStreamEvent),
}
# Other servers' names for the reasoning, a field that OpenAI sends and its SDK leaves out, and
# the function's name at the end of its arguments, which older SDKs require.
_EXTENSIONS = {
    CHAT: {"reasoning_content", "reasoning"},
    RESPONSES: {"store", "name"},
    MESSAGES: set(),
}
_adapter = cache(TypeAdapter)


def validated_body(path, text):
    """A whole response, as a dict."""
    return _validated(path, _TYPES[path][0], text)


def validated_events(path, text):
    """A stream's events, as dicts, without keep-alives."""
    *frames, rest = text.split("\n\n")
    assert not rest
    if path == CHAT:
        assert frames.pop() == "data: [DONE]"
    events = []
    for frame in frames:
        fields = dict(line.split(": ", 1) for line in frame.split("\n") if line[0] != ":")
        if not fields or (path == MESSAGES and fields["event"] == "ping"):
            continue
        events.append(_validated(path, _TYPES[path][1], fields["data"]))
        assert fields.get("event") == events[-1].get("type")
    return events


def _validated(path, sdk_type, text):
    parsed = _adapter(sdk_type).validate_json(text, strict=True)
    assert set(_unknown_fields(parsed)) <= _EXTENSIONS[path], text
    return json.loads(text)


def _unknown_fields(value):
    """The SDKs allow them, which would hide a misspelt optional field."""
    if isinstance(value, BaseModel):
        yield from value.model_extra or ()
        value = list(vars(value).values())
    if isinstance(value, list):
        for item in value:
            yield from _unknown_fields(item)
