"""OpenAI's /v1/completions."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field, PlainValidator

from outrider_router.api.app_state import AppState
from outrider_router.api.bodies import at_most
from outrider_router.api.openai.envelope import FINISH_REASONS, Envelope
from outrider_router.api.openai.field_tables import REFUSED_IN_COMPLETIONS
from outrider_router.api.openai.logprobs import TokenReports, likeliest
from outrider_router.api.openai.request import MAX_CHOICES, OpenAIBody
from outrider_router.api.responses import Job
from outrider_router.engine.request_output import CompletionOutput, RequestOutput
from outrider_router.errors import BatchSizeError, InvalidRequestError
from outrider_router.inputs.generate_request import GenerateRequest, Prompt
from outrider_router.inputs.structured_output.grammar import serialize_grammar
from outrider_router.outputs.detokenizer import Token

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

    def to_job(self, app_state: AppState) -> Job:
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
        usual = max(_DEFAULT_TOKENS, self.min_tokens)
        query = replace(
            self._openai_query(self.prompt, limit or usual, app_state),
            required_new_tokens=limit or 1,
            choices=candidates,
            score_prompt=self.prompt_logprobs is not None
            or (self.echo and self.top_count is not None),
        )
        query.sampling.raw_logprobs |= candidates > self.n  # they are ranked by these
        if part := self.answer_format():
            query.sampling.grammar = serialize_grammar(part)
        return Job(query, _Format(self, query, app_state), self.stream)


async def completion_job(body: CompletionBody, app_state: AppState) -> Job:
    body = app_state.defaults.fill(body)
    return await app_state.run(lambda: body.to_job(app_state), is_slow=body.is_constrained)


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
    def __init__(self, body: CompletionBody, query: GenerateRequest, app_state: AppState) -> None:
        self._body = body
        self._query = query
        self._bytes_of = app_state.tokenizer.vocabulary.bytes_of
        self._special = app_state.tokenizer.vocabulary.special
        self._keeps_output = body.max_tokens != 0
        self._envelope = Envelope(body, query, app_state, id_prefix="cmpl", kind="text_completion")
        self._reports = TokenReports(body, app_state.tokenizer.vocabulary, query.choices)
        self._with_logprobs = body.top_count is not None
        self._echoes: dict[int, tuple[str, _Logprobs | None]] = {}  # by the prompt's index
        self._begun: dict[int, _Decoded] = {}
        self._sent = [0] * (len(query.prompts) * query.choices)  # each choice's tokens

    def whole(self, answer: RequestOutput) -> object:
        kept = []
        for start in range(0, len(answer.generations), self._query.choices):
            rivals = answer.generations[start : start + self._query.choices]
            if len(rivals) > self._body.n:
                rivals.sort(key=lambda generation: -generation.mean_logprob)
            kept += rivals[: self._body.n]
        choices = [self._choice(index, g, g.tokens) for index, g in enumerate(kept)]
        return self._envelope.whole(choices, answer, counts_output=self._keeps_output)

    def prepare(self, generation: CompletionOutput) -> None:
        self._reports.of_prompt(generation)
        if self._body.echo:
            self._echo(generation)

    def events(self, generation: CompletionOutput, token: Token) -> Iterator[object]:
        choice = self._choice(generation.index, generation, [token])
        self._sent[generation.index] += self._keeps_output
        if choice["text"] or token.finish or self._reports.are_asked:
            yield self._envelope.chunk(choice, generation, self._sent[generation.index])

    def last_events(self, answer: RequestOutput) -> Iterator[object]:
        return self._envelope.last_events(answer, counts_output=self._keeps_output)

    def _choice(
        self, index: int, generation: CompletionOutput, tokens: Sequence[Token]
    ) -> dict[str, Any]:
        text, logprobs, of_prompt = "", self._empty_logprobs(), {}
        if generation.index not in self._begun:
            of_prompt = self._reports.of_prompt(generation)
            if self._body.echo:
                text, shared = self._echo(generation)
                logprobs = shared and {key: list(values) for key, values in shared.items()}
            self._begun[generation.index] = _Decoded(len(text))
        so_far = self._begun[generation.index]
        kept = tokens if self._keeps_output else ()
        for token in kept:
            if logprobs is not None:
                top = self._reports.alternatives(token)
                self._note(logprobs, token.id, token.logprob, top, so_far.length)
                so_far.add(b"" if token.special else token.raw)
            text += token.text
        reason = FINISH_REASONS[tokens[-1].finish] if self._keeps_output else "length"
        choice = {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}
        return choice | of_prompt | self._reports.of_output(kept)

    def _empty_logprobs(self) -> _Logprobs | None:
        if not self._with_logprobs:
            return None
        return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}

    def _echo(self, generation: CompletionOutput) -> tuple[str, _Logprobs | None]:
        """A prompt's choices share it."""
        if (index := generation.index // self._query.choices) not in self._echoes:
            logprobs = self._empty_logprobs()
            self._echoes[index] = self._write_echo(generation, logprobs), logprobs
        return self._echoes[index]

    def _write_echo(self, generation: CompletionOutput, logprobs: _Logprobs | None) -> str:
        prompt = self._query.prompts[generation.index // self._query.choices]
        so_far, decoded = _Decoded(), ""
        for position, token_id in enumerate(generation.choice.prompt_ids):
            if logprobs is not None:
                logprob = generation.prompt_logprobs[position - 1] if position else None
                ranking = generation.prompt_top[position - 1] if position else None
                top = likeliest(ranking, self._body.top_count)
                self._note(logprobs, token_id, logprob, top, so_far.length)
            added_by_us = position == 0 and token_id in self._special and isinstance(prompt, str)
            if not added_by_us or str(prompt).startswith(self._special[token_id]):
                decoded += so_far.add(self._bytes_of(token_id))
        if isinstance(prompt, str) and len(generation.choice.prompt_ids) != self._query.truncate:
            return prompt
        return decoded + so_far.add(b"", last=True)

    def _note(
        self,
        logprobs: _Logprobs,
        token_id: int,
        logprob: float | None,
        top: Iterable[tuple[int, float]],
        offset: int,
    ) -> None:
        name = self._reports.name(token_id)
        by_name: dict[str, float] | None = None
        if logprob is not None:
            by_name = {}
            for other, its in top:
                by_name.setdefault(self._reports.name(other), its)
            by_name[name] = logprob  # as with OpenAI, the token itself is always among them
        logprobs["tokens"].append(name)
        logprobs["token_logprobs"].append(logprob)
        logprobs["top_logprobs"].append(by_name)
        logprobs["text_offset"].append(offset)
