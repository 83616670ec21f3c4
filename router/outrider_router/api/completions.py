"""OpenAI's /v1/completions."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field, PlainValidator

from outrider_proto import generate_pb2 as pb
from outrider_router.api.bodies import at_most
from outrider_router.api.openai import FINISH_REASONS, MAX_CHOICES, Envelope, OpenAIBody, token_name
from outrider_router.api.reply import Job
from outrider_router.api.served import Served
from outrider_router.errors import BatchSizeError, InvalidRequestError
from outrider_router.generation import Answer, Generation
from outrider_router.grammars.writing import grammar_of
from outrider_router.query import Prompt, Query
from outrider_router.text.output import Token

_DEFAULT_TOKENS = 16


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
    prompt: _Prompts = Field(examples=["The capital of France is"])
    max_tokens: int | None = Field(default=None, ge=0)
    best_of: int | None = Field(default=None, ge=1, le=MAX_CHOICES)
    logprobs: int | None = Field(default=None, ge=0)
    echo: bool = False

    unsupported: ClassVar = OpenAIBody.unsupported | {"suffix": ("",), "prompt_logprobs": ()}

    def to_job(self, served: Served) -> Job:
        settings = served.settings
        at_most("logprobs", self.logprobs, settings.max_top_n_tokens)
        if len(self.prompt) > settings.max_client_batch_size:
            raise BatchSizeError(
                f"prompt: {len(self.prompt)} prompts are over this server's limit of "
                f"{settings.max_client_batch_size}"
            )
        candidates = self.best_of or self.n
        if candidates < self.n or (candidates > self.n and self.stream):
            raise InvalidRequestError("best_of must be at least n, and equal to it in a stream")
        if candidates > self.n:
            at_most("best_of", candidates, settings.max_best_of)
        # For no output, one token is made and dropped: every step that ends a prompt samples.
        limit = None if self.max_tokens is None else max(self.max_tokens, 1)
        query = replace(
            self._openai_query(self.prompt, limit, settings),
            choices=candidates,
            max_new_tokens=limit or max(_DEFAULT_TOKENS, self.min_tokens),
            score_prompt=self.echo and self.logprobs is not None,
        )
        query.sampling.top_logprobs = self.logprobs or 0
        query.sampling.raw_logprobs = self.logprobs is not None or candidates > self.n
        if self.response_format and self.response_format.part:
            query.sampling.grammar = grammar_of(self.response_format.part)
        return Job(query, _Format(self, query, served), self.stream)


class _Decoded:
    """Text from tokens' bytes. Unlike what is sent, it is never held back for a stop string."""

    def __init__(self, length: int = 0) -> None:
        self.length = length
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, raw: bytes, *, last: bool = False) -> str:
        text = self._utf8.decode(raw, last)
        self.length += len(text)
        return text


class _Format:
    def __init__(self, body: CompletionBody, query: Query, served: Served) -> None:
        self._body = body
        self._query = query
        self._bytes_of = served.tokenizer.vocabulary.bytes_of
        self._special = served.tokenizer.vocabulary.special
        self._keeps_output = body.max_tokens != 0
        self._envelope = Envelope(
            body, query, served.model_id, id_prefix="cmpl", kind="text_completion"
        )
        self._begun: dict[int, _Decoded] = {}

    def whole(self, answer: Answer) -> object:
        kept = []
        for start in range(0, len(answer.generations), self._query.choices):
            rivals = answer.generations[start : start + self._query.choices]
            if len(rivals) > self._body.n:
                rivals.sort(key=lambda generation: -generation.mean_logprob)
            kept += rivals[: self._body.n]
        choices = [self._choice(index, g, g.tokens) for index, g in enumerate(kept)]
        return self._envelope.whole(choices, answer, counts_output=self._keeps_output)

    def events(self, generation: Generation, token: Token) -> Iterator[object]:
        choice = self._choice(generation.index, generation, [token])
        if choice["text"] or choice["logprobs"] or token.finish:
            yield self._envelope.chunk(choice)

    def last_events(self, answer: Answer) -> Iterator[object]:
        return self._envelope.last_events(answer, counts_output=self._keeps_output)

    def _choice(
        self, index: int, generation: Generation, tokens: Sequence[Token]
    ) -> dict[str, Any]:
        logprobs: dict[str, list[Any]] | None = None
        if self._body.logprobs is not None:
            logprobs = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        text = ""
        if generation.index not in self._begun:
            text = self._echo(generation, logprobs) if self._body.echo else ""
            self._begun[generation.index] = _Decoded(len(text))
        so_far = self._begun[generation.index]
        for token in tokens if self._keeps_output else ():
            if logprobs is not None:
                self._note(logprobs, token.id, token.logprob, token.top, so_far.length)
                so_far.add(b"" if token.special else token.raw)
            text += token.text
        reason = FINISH_REASONS[tokens[-1].finish] if self._keeps_output else "length"
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _echo(self, generation: Generation, logprobs: dict[str, list[Any]] | None) -> str:
        prompt = self._query.prompts[generation.index // self._query.choices]
        so_far, decoded = _Decoded(), ""
        for position, token_id in enumerate(generation.choice.prompt_ids):
            if logprobs is not None:
                logprob = generation.prompt_logprobs[position - 1] if position else None
                top = generation.prompt_top[position - 1] if position else None
                self._note(logprobs, token_id, logprob, top, so_far.length)
            added_by_us = position == 0 and token_id in self._special and isinstance(prompt, str)
            if not added_by_us or str(prompt).startswith(self._special[token_id]):
                decoded += so_far.add(self._bytes_of(token_id))
        return prompt if isinstance(prompt, str) else decoded + so_far.add(b"", last=True)

    def _note(
        self,
        logprobs: dict[str, list[Any]],
        token_id: int,
        logprob: float | None,
        top: pb.Ranking | None,
        offset: int,
    ) -> None:
        name = token_name(self._bytes_of(token_id))
        likeliest: dict[str, float] | None = None
        if logprob is not None:
            likeliest = {}
            for other, its in zip(top.token_ids, top.logprobs, strict=True) if top else ():
                likeliest.setdefault(token_name(self._bytes_of(other)), its)
            likeliest[name] = logprob  # as with OpenAI, the token itself is always among them
        logprobs["tokens"].append(name)
        logprobs["token_logprobs"].append(logprob)
        logprobs["top_logprobs"].append(likeliest)
        logprobs["text_offset"].append(offset)
