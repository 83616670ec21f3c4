"""TGI's own dialect."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import Field

from outrider_router.api.app_state import AppState
from outrider_router.api.bodies import at_most
from outrider_router.api.cache_salt import SaltedBody
from outrider_router.api.output_format import OutputFormat, parse_constraint
from outrider_router.api.responses import Job
from outrider_router.api.sampling_fields import SamplingFields
from outrider_router.engine.request_output import CompletionOutput, RequestOutput
from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.generate_request import GenerateRequest
from outrider_router.inputs.structured_output.grammar import serialize_grammar
from outrider_router.outputs.detokenizer import FinishReason, Token
from outrider_router.outputs.vocabulary import Vocabulary

# TGI refuses a request only if this many new tokens do not fit, and cuts longer ones short.
_MAX_REQUIRED_TOKENS = 1024


class Parameters(SamplingFields):
    do_sample: bool = False
    top_k: int | None = Field(default=None, gt=0)
    top_p: float | None = Field(default=None, gt=0, le=1)
    seed: int | None = Field(default=None, ge=0, lt=2**64)
    best_of: int = Field(default=1, ge=1)
    max_new_tokens: int | None = Field(default=None, ge=1)
    truncate: int | None = Field(default=None, ge=1)
    grammar: OutputFormat | None = None
    return_full_text: bool | None = None
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: int = Field(default=0, ge=0)

    def to_query(self, inputs: str, app_state: AppState, *, stream: bool) -> GenerateRequest:
        at_most("best_of", self.best_of, app_state.config.request.max_best_of)
        at_most("top_n_tokens", self.top_n_tokens, app_state.config.request.max_top_n_tokens)
        at_most("truncate", self.truncate, app_state.limits.max_input_tokens)
        narrows = self.top_k or self.min_p or {self.top_p, self.typical_p} - {None, 1}
        competes = self.best_of > 1 and self.model_fields_set & {
            "temperature",
            "top_p",
            "typical_p",
        }
        samples = self.do_sample or self.temperature != 1 or narrows or competes
        query = self._query([inputs], self.temperature if samples else 0, app_state.config)
        if self.best_of > 1 and (stream or self.seed is not None or not query.sampling.temperature):
            raise InvalidRequestError("best_of over 1 needs sampling, no seed and no streaming")
        if stream and self.decoder_input_details:
            raise InvalidRequestError("decoder_input_details cannot be streamed")
        query.sampling.tgi_frequency_penalty = self.frequency_penalty
        query.sampling.top_logprobs = self.top_n_tokens
        if (form := self.grammar) and (
            part := parse_constraint("parameters.grammar", *form.constraint)
        ):
            query.sampling.grammar = serialize_grammar(part)
        return replace(
            query,
            choices=self.best_of,
            truncate=self.truncate,
            score_prompt=self.decoder_input_details,
            max_new_tokens=self.max_new_tokens,
            required_new_tokens=min(self.max_new_tokens or 1, _MAX_REQUIRED_TOKENS),
            keep_stop=True,
        )


class GenerateBody(SaltedBody):
    inputs: str = Field(examples=["The capital of France is"])
    parameters: Parameters = Parameters(do_sample=True)

    async def to_job(self, app_state: AppState, *, stream: bool, as_root: bool = False) -> Job:
        """The route `/` puts its answer in a list, and by default the prompt before the text."""
        full_text = self.parameters.return_full_text
        lead = self.inputs if full_text or (as_root and full_text is None) else ""
        form = _Format(self.parameters, lead, app_state.tokenizer.vocabulary, in_list=as_root)
        work = partial(self.parameters.to_query, self.inputs, app_state, stream=stream)
        query = await app_state.run(work, is_slow=self.parameters.grammar is not None)
        return Job(replace(query, cache_salt=self.cache_salt), form, stream)


class RootBody(GenerateBody):
    stream: bool = False


class _Format:
    def __init__(
        self, asked: Parameters, lead: str, vocabulary: Vocabulary, *, in_list: bool
    ) -> None:
        self._asked = asked
        self._lead = lead
        self._vocabulary = vocabulary
        self._in_list = in_list
        self._sent = 0
        self._prefill: list[dict[str, Any]] = []  # the same for each of best_of

    def whole(self, answer: RequestOutput) -> object:
        best, *others = sorted(answer.generations, key=lambda g: -g.mean_logprob)
        result: dict[str, Any] = {"generated_text": self._lead + best.text}
        if self._asked.details or self._asked.decoder_input_details:
            result["details"] = self._details(best)
            if others:
                result["details"]["best_of_sequences"] = [
                    {"generated_text": self._lead + other.text, **self._details(other)}
                    for other in others
                ]
        return [result] if self._in_list else result

    def prepare(self, generation: CompletionOutput) -> None:
        """A stream has no logprobs of its prompt."""

    def events(self, generation: CompletionOutput, token: Token) -> Iterator[object]:
        self._sent += 1
        event = {
            "index": self._sent,
            "token": _token(token),
            "generated_text": None,
            "details": None,
        }
        if token.top:
            event["top_tokens"] = self._top(token)
        if token.finish is not None:
            event["generated_text"] = self._lead + generation.text
            if self._asked.details:
                input_length = len(generation.choice.prompt_ids)
                event["details"] = _summary(generation) | {"input_length": input_length}
        yield event

    def last_events(self, answer: RequestOutput) -> tuple[()]:
        return ()

    def _details(self, generation: CompletionOutput) -> dict[str, Any]:
        details = _summary(generation)
        if self._asked.decoder_input_details and not self._prefill:
            scored = zip(
                generation.choice.prompt_ids, [None, *generation.prompt_logprobs], strict=True
            )
            self._prefill = [self._alone(token_id, logprob) for token_id, logprob in scored]
        details |= {"prefill": self._prefill, "tokens": list(map(_token, generation.tokens))}
        if self._asked.top_n_tokens:
            details["top_tokens"] = [self._top(token) for token in generation.tokens]
        return details

    def _top(self, token: Token) -> list[dict[str, Any]]:
        ranked = zip(token.top.token_ids, token.top.logprobs, strict=True) if token.top else ()
        special = self._vocabulary.special
        return [self._alone(i, logprob) | {"special": i in special} for i, logprob in ranked]

    def _alone(self, token_id: int, logprob: float | None) -> dict[str, Any]:
        text = self._vocabulary.bytes_of(token_id).decode(errors="replace")
        return {"id": token_id, "text": text, "logprob": logprob}


def _summary(generation: CompletionOutput) -> dict[str, Any]:
    if len(generation.tokens) == generation.choice.max_new_tokens:  # TGI tests the length first
        reason = "length"
    else:
        reason = (
            "eos_token" if generation.tokens[-1].finish is FinishReason.EOS else "stop_sequence"
        )
    sampling = generation.choice.sampling
    return {
        "finish_reason": reason,
        "generated_tokens": len(generation.tokens),
        "seed": sampling.seed if sampling.temperature else None,
    }


def _token(token: Token) -> dict[str, Any]:
    text = token.raw.decode(errors="replace") if token.special else token.text
    return {"id": token.id, "text": text, "logprob": token.logprob, "special": token.special}
