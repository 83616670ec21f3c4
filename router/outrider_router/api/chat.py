"""OpenAI's /v1/chat/completions."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from outrider_router.api.chat_body import ChatBody
from outrider_router.api.openai import FINISH_REASONS, Envelope, token_name
from outrider_router.api.reply import Job
from outrider_router.api.served import Served
from outrider_router.chat.calls import CallPiece
from outrider_router.chat.turn import PreparedTurn, Turn
from outrider_router.generation import Answer, Generation
from outrider_router.query import Query
from outrider_router.telemetry.exchange import current_exchange
from outrider_router.text.output import Finish, Token


async def prepare_turn(make: Callable[[], Turn], served: Served) -> PreparedTurn:
    with served.generator.counted(), current_exchange().trace.span("apply_chat_template"):
        return await served.generator.in_thread(lambda: PreparedTurn(make(), served.template))


async def chat_job(body: ChatBody, served: Served) -> Job:
    prepared = await prepare_turn(body.to_turn, served)
    query = body.to_query(prepared, served.settings)
    if prepared.must_choose:  # the grammar ends this after one name
        query.sampling.min_tokens = 0
        question = Query(
            query.prompts,
            query.sampling,
            seed=query.seed,
            cache_salt=query.cache_salt,
            priority=query.priority,
            adapter_id=query.adapter_id,
            model=query.model,
        )
        answer = await served.generator.complete(question)
        prepared = await prepare_turn(
            partial(prepared.after_choice, answer.generations[0].text), served
        )
        query = body.to_query(prepared, served.settings)
    return Job(query, _Format(body, query, prepared, served), body.stream)


class _Reading:
    """One choice's text, parted into thinking, content and tool calls."""

    def __init__(self, prepared: PreparedTurn) -> None:
        self._splitter = prepared.splitter()
        self._parser = prepared.call_parser()
        self._id_length = prepared.id_length
        self._begun = False

    def delta(self, text: str, *, last: bool) -> dict[str, Any]:
        # The role goes once: OpenAI's client joins the strings that deltas repeat.
        delta: dict[str, Any] = {} if self._begun else {"role": "assistant", "content": ""}
        self._begun = True
        thought, text = self._splitter.feed(text, last=last)
        if thought:
            delta["reasoning_content"] = thought
        for piece in self._parser.feed(text, last=last) if self._parser else [text]:
            if isinstance(piece, CallPiece):
                self._add_call(delta.setdefault("tool_calls", []), piece)
            elif piece:
                delta["content"] = delta.get("content", "") + piece
        return delta

    def finish_reason(self, finish: Finish | None) -> str | None:
        reason = FINISH_REASONS[finish]
        return (
            "tool_calls"
            if reason == "stop" and self._parser and self._parser.calls_are_whole
            else reason
        )

    def _add_call(self, calls: list[dict[str, Any]], piece: CallPiece) -> None:
        if piece.name is not None:
            digits = secrets.token_hex(12)
            call_id = digits[: self._id_length] if self._id_length else f"call_{digits}"
            function = {"name": piece.name, "arguments": ""}
            calls.append(
                {"index": piece.index, "id": call_id, "type": "function", "function": function}
            )
        elif not calls or calls[-1]["index"] != piece.index:
            calls.append({"index": piece.index, "function": {"arguments": ""}})
        calls[-1]["function"]["arguments"] += piece.arguments


class _Format:
    def __init__(
        self, body: ChatBody, query: Query, prepared: PreparedTurn, served: Served
    ) -> None:
        self._with_logprobs = body.logprobs
        self._bytes_of = served.tokenizer.vocabulary.bytes_of
        self._readings = [_Reading(prepared) for _ in range(body.n)]
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope = Envelope(body, query, served.model_id, id_prefix="chatcmpl", kind=kind)

    def whole(self, answer: Answer) -> object:
        choices = []
        for generation in answer.generations:
            message = self._readings[generation.index].delta(generation.text, last=True)
            for call in message.get("tool_calls", ()):
                del call["index"]
                message["content"] = message["content"] or None
            choices.append(self._choice(generation, generation.tokens) | {"message": message})
        return self._envelope.whole(choices, answer)

    def events(self, generation: Generation, token: Token) -> Iterator[object]:
        delta = self._readings[generation.index].delta(token.text, last=token.finish is not None)
        if delta or token.finish or self._with_logprobs:
            yield self._envelope.chunk(self._choice(generation, [token]) | {"delta": delta})

    def last_events(self, answer: Answer) -> Iterator[object]:
        return self._envelope.last_events(answer)

    def _choice(self, generation: Generation, tokens: Sequence[Token]) -> dict[str, Any]:
        logprobs = None
        if self._with_logprobs:
            logprobs = {"content": [self._logprobs(token) for token in tokens if not token.special]}
        reason = self._readings[generation.index].finish_reason(tokens[-1].finish)
        return {"index": generation.index, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, token: Token) -> dict[str, Any]:
        def entry(token_id: int, logprob: float) -> dict[str, Any]:
            raw = self._bytes_of(token_id)
            return {"token": token_name(raw), "logprob": logprob, "bytes": list(raw)}

        top = list(map(entry, token.top.token_ids, token.top.logprobs)) if token.top else []
        return entry(token.id, token.logprob) | {"top_logprobs": top}
