"""OpenAI's /v1/completions."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from fastapi import Response
from pydantic import AliasChoices, Field, PlainValidator

from outrider_router.api.app_state import AppState
from outrider_router.api.bodies import at_most
from outrider_router.api.generation import GenerationResponse
from outrider_router.api.openai.base_body import MAX_CHOICES, OpenAIBody
from outrider_router.api.openai.base_formatter import FINISH_REASONS, OpenAIFormatter
from outrider_router.api.openai.field_tables import REFUSED_IN_COMPLETIONS
from outrider_router.api.openai.logprobs import top_tokens
from outrider_router.engine.request_output import CompletionOutput, RequestOutput
from outrider_router.errors import BatchSizeError, InvalidRequestError
from outrider_router.inputs.generate_request import GenerateRequest, Prompt
from outrider_router.inputs.structured_output.grammar import serialize_grammar
from outrider_router.outputs.detokenizer import OutputToken

_DEFAULT_TOKENS = 16

_Logprobs = dict[str, list[Any]]


def _prompts(value: Any) -> list[Prompt]:
    def is_prompt(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and set(map(type, item)) <= {int})

    if is_prompt(value):
        return [value]
    if isinstance(value, list) and all(map(is_prompt, value)):
        return value
    raise ValueError("must be a string, a list of token ids, or a list of those")


_Prompts = Annotated[
    Any, PlainValidator(_prompts, json_schema_input_type=str | list[int] | list[str | list[int]])
]


class CompletionBody(OpenAIBody):
    """The body of /v1/completions."""

    prompt: _Prompts = Field(examples=["The capital of France is"])
    max_tokens: int | None = Field(
        default=None, ge=0, validation_alias=AliasChoices("max_tokens", "max_completion_tokens")
    )
    best_of: int | None = Field(default=None, ge=1, le=MAX_CHOICES)
    logprobs: int | None = Field(default=None, ge=0)
    echo: bool = False

    unsupported: ClassVar = REFUSED_IN_COMPLETIONS

    @property
    def top_count(self) -> int | None:
        return 0 if self.logprobs is None and self.logprob_token_ids else self.logprobs

    def to_request(self, app_state: AppState) -> GenerateRequest:
        config = app_state.config
        at_most("logprobs", self.logprobs, config.request.max_top_n_tokens)
        if len(self.prompt) > config.request.max_client_batch_size:
            raise BatchSizeError(
                f"prompt: {len(self.prompt)} prompts are over this server's limit of "
                f"{config.request.max_client_batch_size}"
            )
        candidates = self.best_of or self.n
        if candidates < self.n or (candidates > self.n and self.stream):
            raise InvalidRequestError("best_of must be at least n, and equal to it in a stream")
        if candidates > self.n:
            at_most("best_of", candidates, config.request.max_best_of)
        # For no output, one token is made and dropped: every step that ends a prompt samples.
        limit = None if self.max_tokens is None else max(self.max_tokens, 1)
        default_limit = max(_DEFAULT_TOKENS, self.min_tokens)
        request = replace(
            self._openai_request(self.prompt, limit or default_limit, app_state),
            required_new_tokens=limit or 1,
            choices=candidates,
            score_prompt=self.prompt_logprobs is not None
            or (self.echo and self.top_count is not None),
        )
        request.sampling.raw_logprobs |= candidates > self.n  # they are ranked by these
        if part := self.output_format():
            request.sampling.grammar = serialize_grammar(part)
        return request


async def create_completion(body: CompletionBody, app_state: AppState) -> Response:
    body = app_state.defaults.fill(body)
    request = await app_state.run(lambda: body.to_request(app_state), is_slow=body.is_constrained)
    formatter = _CompletionFormatter(body, request, app_state)
    return GenerationResponse(app_state, request, formatter, stream=body.stream)


class _TextOffset:
    """Text from tokens' bytes. Unlike what is sent, it is never held back for a stop string."""

    def __init__(self, length: int = 0) -> None:
        self.length = length
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, raw: bytes, *, last: bool = False) -> str:
        text = self._utf8.decode(raw, last)
        self.length += len(text)
        return text


class _CompletionFormatter(OpenAIFormatter):
    """Writes a completion, or its chunks."""

    def __init__(self, body: CompletionBody, request: GenerateRequest, app_state: AppState) -> None:
        super().__init__(body, request, app_state, "cmpl", "text_completion")
        self._body, self._keeps_output = body, body.max_tokens != 0
        self._bytes_of, self._special = self._vocabulary.bytes_of, self._vocabulary.special
        self._echoes: dict[int, tuple[str, _Logprobs | None]] = {}  # by the prompt's index
        self._begun: dict[int, _TextOffset] = {}

    def full_response(self, output: RequestOutput) -> object:
        kept = []
        for start in range(0, len(output.outputs), self._request.choices):
            candidates = output.outputs[start : start + self._request.choices]
            if len(candidates) > self._body.n:
                candidates.sort(key=lambda completion: -completion.mean_logprob)
            kept += candidates[: self._body.n]
        choices = [self._choice(index, one, one.tokens) for index, one in enumerate(kept)]
        return self._response(choices, output)

    def prepare_prompt(self, completion: CompletionOutput) -> None:
        super().prepare_prompt(completion)
        if self._body.echo:
            self._echo(completion)

    def stream_events(self, completion: CompletionOutput, token: OutputToken) -> Iterator[object]:
        choice = self._choice(completion.index, completion, [token])
        self._sent[completion.index] += self._keeps_output
        if choice["text"] or token.finish or self._logprobs.is_requested:
            yield self._chunk(choice, completion)

    def _choice(
        self, index: int, completion: CompletionOutput, tokens: Sequence[OutputToken]
    ) -> dict[str, Any]:
        text, logprobs, prompt_fields = "", self._empty_logprobs(), {}
        if completion.index not in self._begun:
            prompt_fields = self._logprobs.prompt_fields(completion)
            if self._body.echo:
                text, shared = self._echo(completion)
                logprobs = shared and {key: list(values) for key, values in shared.items()}
            self._begun[completion.index] = _TextOffset(len(text))
        so_far = self._begun[completion.index]
        kept = tokens if self._keeps_output else ()
        for token in kept:
            if logprobs is not None:
                top = self._logprobs.alternatives(token)
                self._append_logprobs(logprobs, token.id, token.logprob, top, so_far.length)
                so_far.add(b"" if token.special else token.raw)
            text += token.text
        reason = FINISH_REASONS[tokens[-1].finish] if self._keeps_output else "length"
        choice = {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}
        return choice | prompt_fields | self._logprobs.output_fields(kept)

    def _empty_logprobs(self) -> _Logprobs | None:
        if not self._with_logprobs:
            return None
        return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}

    def _echo(self, completion: CompletionOutput) -> tuple[str, _Logprobs | None]:
        """A prompt's choices share it."""
        if (index := completion.index // self._request.choices) not in self._echoes:
            logprobs = self._empty_logprobs()
            self._echoes[index] = self._build_echo(completion, logprobs), logprobs
        return self._echoes[index]

    def _build_echo(self, completion: CompletionOutput, logprobs: _Logprobs | None) -> str:
        prompt = self._request.prompts[completion.index // self._request.choices]
        so_far, decoded = _TextOffset(), ""
        for position, token_id in enumerate(completion.prompt_ids):
            if logprobs is not None:
                logprob = completion.prompt_logprobs[position - 1] if position else None
                ranking = completion.prompt_top[position - 1] if position else None
                top = top_tokens(ranking, self._body.top_count)
                self._append_logprobs(logprobs, token_id, logprob, top, so_far.length)
            added_by_us = position == 0 and token_id in self._special and isinstance(prompt, str)
            if not added_by_us or str(prompt).startswith(self._special[token_id]):
                decoded += so_far.add(self._bytes_of(token_id))
        if isinstance(prompt, str) and len(completion.prompt_ids) != self._request.truncate:
            return prompt
        return decoded + so_far.add(b"", last=True)

    def _append_logprobs(
        self,
        logprobs: _Logprobs,
        token_id: int,
        logprob: float | None,
        top: Iterable[tuple[int, float]],
        offset: int,
    ) -> None:
        name = self._logprobs.name(token_id)
        by_name: dict[str, float] | None = None
        if logprob is not None:
            by_name = {}
            for other, other_logprob in top:
                by_name.setdefault(self._logprobs.name(other), other_logprob)
            by_name[name] = logprob  # as with OpenAI, the token itself is always among them
        logprobs["tokens"].append(name)
        logprobs["token_logprobs"].append(logprob)
        logprobs["top_logprobs"].append(by_name)
        logprobs["text_offset"].append(offset)
