"""One conversation in each of the three chat APIs, and their replies in one form.

A stream is put together from its deltas alone, and checked against whatever it repeats of them.
"""

import json
from dataclasses import dataclass, field

from sdk_types import CHAT, MESSAGES, RESPONSES, validated_body, validated_events


@dataclass
class Reply:
    """`finish` is "stop", "tool_calls" or "length". `calls` are those that a client would run."""

    reasoning: str
    content: str
    calls: list[tuple[str, dict]]
    finish: str
    prompt_tokens: int = field(default=0, compare=False)
    cached_tokens: int = field(default=0, compare=False)
    reasoning_tokens: int | None = field(default=None, compare=False)
    output: object = field(default=None, compare=False, repr=False)  # in the API's own form


class ChatApi:
    """Subclasses build a request's body, and read a response or a stream."""

    path: str

    def send(self, server, body, query=None, headers=None):
        response = server.post(self.path, json=body, params=query, headers=headers)
        assert response.status_code == 200, response.text
        return self.read(response.text, body.get("stream", False))

    def read(self, text, is_stream):
        if is_stream:
            return self.reply(self.assemble(validated_events(self.path, text)))
        return self.reply(validated_body(self.path, text))


class ChatCompletions(ChatApi):
    """OpenAI's chat completions."""

    path = CHAT

    def body(self, messages, functions, max_tokens, stream):
        tools = [{"type": "function", "function": function} for function in functions]
        body = {"model": "any", "messages": messages, "tools": tools, "max_tokens": max_tokens}
        return body | (
            {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        )

    def with_results(self, reply, result):
        """The messages that a client adds after running the reply's calls."""
        ids = [call["id"] for call in reply.output["tool_calls"]]
        return [
            reply.output,
            *({"role": "tool", "tool_call_id": i, "content": result} for i in ids),
        ]

    def assemble(self, chunks):
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        deltas, calls = [choice["delta"] for choice in choices], {}
        for piece in (piece for delta in deltas for piece in delta.get("tool_calls") or ()):
            if piece["index"] in calls:
                calls[piece["index"]]["function"]["arguments"] += piece["function"]["arguments"]
            else:
                calls[piece.pop("index")] = piece
        *earlier, finish = (choice["finish_reason"] for choice in choices)
        assert not any(earlier)
        # This API cannot take back a call that it has begun: only the finish tells.
        whole = list(calls.values()) if finish == "tool_calls" else []
        message = {"role": deltas[0]["role"], "tool_calls": whole}
        for key in ("reasoning_content", "content"):
            message[key] = "".join(delta.get(key) or "" for delta in deltas)
        return chunks[-1] | {"choices": [{"message": message, "finish_reason": finish}]}

    def reply(self, response):
        (choice,), usage = response["choices"], response.get("usage") or {}  # a stream may lack it
        message = choice["message"]
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        return Reply(
            message.get("reasoning_content") or "",
            message["content"] or "",
            [(function["name"], json.loads(function["arguments"])) for function in functions],
            choice["finish_reason"],
            usage.get("prompt_tokens"),
            (usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
            (usage.get("completion_tokens_details") or {}).get("reasoning_tokens"),
            message,
        )


class Responses(ChatApi):
    """OpenAI's Responses API."""

    path = RESPONSES

    def body(self, messages, functions, max_tokens, stream):
        tools = [{"type": "function", "strict": False, **function} for function in functions]
        limits = {"max_output_tokens": max_tokens, "stream": stream}
        return {"model": "any", "input": messages, "tools": tools} | limits

    def with_results(self, reply, result):
        ids = [item["call_id"] for item in reply.output if item["type"] == "function_call"]
        outputs = [{"type": "function_call_output", "call_id": i, "output": result} for i in ids]
        return reply.output + outputs

    def assemble(self, events):
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert events[0]["type"] == "response.created"
        response = events[-1]["response"]
        assert events[-1]["type"] == f"response.{response['status']}"
        deltas, done = {}, []
        for event in events:
            if event["type"] == "response.output_item.added":
                deltas[event["item"]["id"]] = ""
            elif event["type"].endswith(".delta"):
                deltas[event["item_id"]] += event["delta"]
            elif event["type"] == "response.output_item.done":
                if "call_id" in event["item"] and event["item"]["status"] == "incomplete":
                    # Codex runs every call that is done, whatever its status, if it can read it.
                    assert self._text(event["item"]) in ("{", "")
                    continue
                done.append(event["item"])
                assert deltas[event["item"]["id"]] == self._text(event["item"])
        assert done == response["output"]
        return response

    def reply(self, response):
        items, usage = response["output"], response["usage"]
        calls = [
            (item["name"], item["input"] if "input" in item else json.loads(item["arguments"]))
            for item in items
            if "call_id" in item
        ]
        if response["status"] == "completed":
            finish = "tool_calls" if calls else "stop"
        else:
            assert response["incomplete_details"] == {"reason": "max_output_tokens"}
            finish = "length"
        return Reply(
            "".join(self._text(item) for item in items if item["type"] == "reasoning"),
            "".join(self._text(item) for item in items if item["type"] == "message"),
            calls,
            finish,
            usage["input_tokens"],
            usage["input_tokens_details"]["cached_tokens"],
            usage["output_tokens_details"]["reasoning_tokens"],
            items,
        )

    def _text(self, item):
        if "call_id" in item:
            return item["input" if item["type"] == "custom_tool_call" else "arguments"]
        return "".join(part["text"] for part in item["content"])


class Messages(ChatApi):
    """Anthropic's Messages API."""

    path = MESSAGES

    def body(self, messages, functions, max_tokens, stream):
        tools = [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
            for f in functions
        ]
        limits = {"max_tokens": max_tokens, "stream": stream}
        return {"model": "any", "messages": messages, "tools": tools} | limits

    def with_results(self, reply, result):
        ids = [block["id"] for block in reply.output if block["type"] == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": i, "content": result} for i in ids]
        return [
            {"role": "assistant", "content": reply.output},
            {"role": "user", "content": results},
        ]

    def assemble(self, events):
        start, *middle, end, stop = events
        kinds = [event["type"] for event in (start, end, stop)]
        assert kinds == ["message_start", "message_delta", "message_stop"]
        blocks, closed = [], []
        for event in middle:
            if event["type"] == "content_block_start":
                blocks.append(event["content_block"])
            elif event["type"] == "content_block_stop":
                closed.append(blocks[-1])
            else:
                ((key, text),) = (pair for pair in event["delta"].items() if pair[0] != "type")
                blocks[-1][key] = blocks[-1].get(key, "") + text
            assert event["index"] == len(blocks) - 1
        # As in chat completions, only the stop reason tells that a begun call must not run.
        if end["delta"]["stop_reason"] != "tool_use":
            closed = [block for block in closed if block["type"] != "tool_use"]
        for block in closed:
            if "partial_json" in block:
                block["input"] = json.loads(block.pop("partial_json"))
        counts = {key: count for key, count in end["usage"].items() if count is not None}
        return {"content": closed, "usage": start["message"]["usage"] | counts} | end["delta"]

    def reply(self, message):
        blocks, usage = message["content"], message["usage"]
        finishes = {"end_turn": "stop", "tool_use": "tool_calls", "max_tokens": "length"}
        cached = usage["cache_read_input_tokens"]
        return Reply(
            "".join(block.get("thinking", "") for block in blocks),
            "".join(block.get("text", "") for block in blocks),
            [(block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"],
            finishes[message["stop_reason"]],
            usage["input_tokens"] + cached + (usage.get("cache_creation_input_tokens") or 0),
            cached,
            output=blocks,
        )


APIS = {"chat": ChatCompletions(), "responses": Responses(), "messages": Messages()}
