"""OpenAI's /v1/chat/completions."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from outrider_router.api.app_state import AppState
from outrider_router.api.openai.chat_body import ChatBody
from outrider_router.api.openai.envelope import FINISH_REASONS, Envelope
from outrider_router.api.openai.logprobs import TokenReports
from outrider_router.api.responses import Job
from outrider_router.engine.request_output import CompletionOutput, RequestOutput
from outrider_router.inputs.chat.turn import PreparedTurn
from outrider_router.inputs.generate_request import GenerateRequest
from outrider_router.inputs.media import image_markers
from outrider_router.outputs.detokenizer import FinishReason, Token
from outrider_router.outputs.tool_parser import ToolCallDelta
from outrider_router.telemetry.request_context import current_request_context


async def prepare_chat(body: ChatBody, app_state: AppState) -> PreparedTurn:
    return await _templating(partial(body.prepare, app_state), app_state)


async def chat_job(body: ChatBody, app_state: AppState) -> Job:
    body = app_state.defaults.fill(body)
    prepared = await prepare_chat(body, app_state)
    query = await _query(body, prepared, app_state)
    if prepared.must_choose:
        answer = await app_state.engine.complete(_asking_for_a_tool_name(query))
        turn = prepared.after_choice(answer.generations[0].text)
        prepared = await _templating(
            partial(PreparedTurn, turn, body.template(app_state)), app_state
        )
        query = await _query(body, prepared, app_state)
    return Job(query, _Format(body, query, prepared, app_state), body.stream)


async def _query(body: ChatBody, prepared: PreparedTurn, app_state: AppState) -> GenerateRequest:
    if prepared.grammar:
        with app_state.engine.counted():
            await prepared.loosen_grammar(app_state.grammars)
    return body.to_query(prepared, app_state)


async def _templating(work: Callable[[], PreparedTurn], app_state: AppState) -> PreparedTurn:
    with app_state.engine.counted(), current_request_context().trace.span("apply_chat_template"):
        return await app_state.engine.in_thread(work)


def _asking_for_a_tool_name(query: GenerateRequest) -> GenerateRequest:
    """The grammar ends this after one name. What limits or reports the answer is left out."""
    for name in ("min_tokens", "allowed_token_ids", "top_logprobs", "logprob_token_ids"):
        query.sampling.ClearField(name)
    return GenerateRequest(
        query.prompts,
        query.sampling,
        seed=query.seed,
        add_special_tokens=query.add_special_tokens,
        truncate=query.truncate,
        truncation_side=query.truncation_side,
        cache_salt=query.cache_salt,
        priority=query.priority,
        adapter_id=query.adapter_id,
        model=query.model,
    )


class _Reading:
    """One choice's text, parted into thinking, content and tool calls."""

    def __init__(self, body: ChatBody, prepared: PreparedTurn, echoed: str) -> None:
        self._echoed = echoed
        self._with_reasoning = body.include_reasoning
        self._calls_key = "function_call" if body.functions else "tool_calls"
        self._splitter = prepared.splitter()
        self._parser = prepared.tool_parser()
        self._id_length = prepared.id_length
        self._begun = False

    def delta(self, text: str, *, last: bool) -> dict[str, Any]:
        # The role goes once: OpenAI's client joins the strings that deltas repeat.
        delta: dict[str, Any] = (
            {} if self._begun else {"role": "assistant", "content": self._echoed}
        )
        self._begun = True
        thought, text = self._splitter.feed(text, last=last)
        if thought and self._with_reasoning:
            delta["reasoning_content"] = thought
        for piece in self._parser.feed(text, last=last) if self._parser else [text]:
            if isinstance(piece, ToolCallDelta):
                self._add_call(delta.setdefault("tool_calls", []), piece)
            elif piece:
                delta["content"] = delta.get("content", "") + piece
        if self._calls_key == "function_call" and "tool_calls" in delta:
            delta["function_call"] = delta.pop("tool_calls")[0]["function"]
        return delta

    def finish_reason(self, finish: FinishReason | None) -> str | None:
        reason = FINISH_REASONS[finish]
        return (
            self._calls_key
            if reason == "stop" and self._parser and self._parser.calls_are_whole
            else reason
        )

    def _add_call(self, calls: list[dict[str, Any]], piece: ToolCallDelta) -> None:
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
        self, body: ChatBody, query: GenerateRequest, prepared: PreparedTurn, app_state: AppState
    ) -> None:
        self._with_logprobs = body.top_count is not None
        self._bytes_of = app_state.tokenizer.vocabulary.bytes_of
        self._reports = TokenReports(body, app_state.tokenizer.vocabulary, query.choices)
        echoed = body.echoed_text()
        self._readings = [_Reading(body, prepared, echoed) for _ in range(body.n)]
        self._sent = [0] * body.n  # each choice's tokens
        self._prompt = prepared.text if body.return_prompt_text else None
        self._has_begun = False
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope = Envelope(body, query, app_state, id_prefix="chatcmpl", kind=kind)

    def whole(self, answer: RequestOutput) -> object:
        choices = []
        for generation in answer.generations:
            message = self._readings[generation.index].delta(generation.text, last=True)
            for call in message.get("tool_calls", ()):
                del call["index"]
            if message.keys() & {"tool_calls", "function_call"}:
                message["content"] = message["content"] or None
            choices.append(self._choice(generation, generation.tokens) | {"message": message})
        return self._envelope.whole(choices, answer) | self._of_prompt(answer.generations[0])

    def prepare(self, generation: CompletionOutput) -> None:
        self._reports.of_prompt(generation)

    def events(self, generation: CompletionOutput, token: Token) -> Iterator[object]:
        index = generation.index
        delta = self._readings[index].delta(token.text, last=token.finish is not None)
        self._sent[index] += 1
        if delta or token.finish or self._reports.are_asked:
            choice = self._choice(generation, [token]) | {"delta": delta}
            chunk = self._envelope.chunk(choice, generation, self._sent[index])
            if not self._has_begun:
                chunk |= self._of_prompt(generation)
                self._has_begun = True
            yield chunk

    def last_events(self, answer: RequestOutput) -> Iterator[object]:
        return self._envelope.last_events(answer)

    def _of_prompt(self, generation: CompletionOutput) -> dict[str, Any]:
        report = self._reports.of_prompt(generation)
        if self._prompt is not None:
            pieces, urls = image_markers.split(self._prompt)
            report["prompt_text"] = image_markers.join(pieces, ["[image]"] * len(urls))
        return report

    def _choice(self, generation: CompletionOutput, tokens: Sequence[Token]) -> dict[str, Any]:
        logprobs = None
        if self._with_logprobs:
            logprobs = {"content": [self._logprobs(token) for token in tokens if not token.special]}
        reason = self._readings[generation.index].finish_reason(tokens[-1].finish)
        choice = {"index": generation.index, "logprobs": logprobs, "finish_reason": reason}
        return choice | self._reports.of_output(tokens)

    def _logprobs(self, token: Token) -> dict[str, Any]:
        def entry(token_id: int, logprob: float) -> dict[str, Any]:
            name, raw = self._reports.name(token_id), self._bytes_of(token_id)
            return {"token": name, "logprob": logprob, "bytes": list(raw)}

        top = [entry(*pair) for pair in self._reports.alternatives(token)]
        return entry(token.id, token.logprob) | {"top_logprobs": top}
