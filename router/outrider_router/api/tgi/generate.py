"""TGI's generate routes: the body as a `GenerateRequest`, and the output as TGI's JSON."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import Response
from pydantic import Field

from outrider_router.api.app_state import AppState
from outrider_router.api.bodies import at_most
from outrider_router.api.cache_salt import SaltedBody
from outrider_router.api.generation import GenerationResponse, ResponseFormatter
from outrider_router.api.grammar_fields import OutputFormat, parse_constraint
from outrider_router.api.sampling_fields import SamplingFields
from outrider_router.engine.request_output import CompletionOutput, RequestOutput
from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.generate_request import GenerateRequest
from outrider_router.inputs.structured_output.grammar import serialize_grammar
from outrider_router.outputs.detokenizer import FinishReason, OutputToken

# TGI refuses a request only if this many new tokens do not fit, and cuts longer ones short.
_MAX_REQUIRED_TOKENS = 1024


class Parameters(SamplingFields):
    """TGI's generation parameters."""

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

    def to_request(self, inputs: str, app_state: AppState, *, stream: bool) -> GenerateRequest:
        at_most("best_of", self.best_of, app_state.config.request.max_best_of)
        at_most("top_n_tokens", self.top_n_tokens, app_state.config.request.max_top_n_tokens)
        at_most("truncate", self.truncate, app_state.engine.limits.max_input_tokens)
        filters = self.top_k or self.min_p or {self.top_p, self.typical_p} - {None, 1}
        given = self.model_fields_set & {"temperature", "top_p", "typical_p"}
        samples = self.do_sample or self.temperature != 1 or filters or (self.best_of > 1 and given)
        request = self._base_request([inputs], self.temperature if samples else 0, app_state.config)
        is_greedy = not request.sampling.temperature
        if self.best_of > 1 and (stream or self.seed is not None or is_greedy):
            raise InvalidRequestError("best_of over 1 needs sampling, no seed and no streaming")
        if stream and self.decoder_input_details:
            raise InvalidRequestError("decoder_input_details cannot be streamed")
        request.sampling.tgi_frequency_penalty = self.frequency_penalty
        request.sampling.top_logprobs = self.top_n_tokens
        grammar = self.grammar and parse_constraint("parameters.grammar", *self.grammar.constraint)
        if grammar:
            request.sampling.grammar = serialize_grammar(grammar)
        return replace(
            request,
            choices=self.best_of,
            truncate=self.truncate,
            score_prompt=self.decoder_input_details,
            max_new_tokens=self.max_new_tokens,
            required_new_tokens=min(self.max_new_tokens or 1, _MAX_REQUIRED_TOKENS),
            keep_stop=True,
        )


class GenerateBody(SaltedBody):
    """The body of /generate, /generate_stream and /tokenize."""

    inputs: str = Field(examples=["The capital of France is"])
    parameters: Parameters = Parameters(do_sample=True)

    async def respond(self, app_state: AppState, *, stream: bool, root: bool = False) -> Response:
        """The route `/` puts its response in a list, and by default the prompt before the text."""
        full_text = self.parameters.return_full_text
        prefix = self.inputs if full_text or (root and full_text is None) else ""
        formatter = _GenerateFormatter(self.parameters, prefix, app_state, in_list=root)
        work = partial(self.parameters.to_request, self.inputs, app_state, stream=stream)
        request = await app_state.run(work, is_slow=self.parameters.grammar is not None)
        request = replace(request, cache_salt=self.cache_salt)
        return GenerationResponse(app_state, request, formatter, stream=stream)


class RootBody(GenerateBody):
    """The body of `/`, which may also stream."""

    stream: bool = False


class _GenerateFormatter(ResponseFormatter):
    """Writes TGI's JSON and its events."""

    def __init__(
        self, parameters: Parameters, prefix: str, app_state: AppState, *, in_list: bool
    ) -> None:
        self._parameters = parameters
        self._prefix = prefix
        self._vocabulary = app_state.engine.tokenizer.vocabulary
        self._in_list = in_list
        self._sent = 0
        self._prefill: list[dict[str, Any]] = []  # the same for each of best_of

    def full_response(self, output: RequestOutput) -> object:
        best, *others = sorted(output.outputs, key=lambda g: -g.mean_logprob)
        result: dict[str, Any] = {"generated_text": self._prefix + best.text}
        if self._parameters.details or self._parameters.decoder_input_details:
            result["details"] = self._details(best)
            if others:
                result["details"]["best_of_sequences"] = [
                    {"generated_text": self._prefix + other.text, **self._details(other)}
                    for other in others
                ]
        return [result] if self._in_list else result

    def stream_events(self, completion: CompletionOutput, token: OutputToken) -> Iterator[object]:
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
            event["generated_text"] = self._prefix + completion.text
            if self._parameters.details:
                input_length = len(completion.prompt_ids)
                event["details"] = _summary(completion) | {"input_length": input_length}
        yield event

    def _details(self, completion: CompletionOutput) -> dict[str, Any]:
        details = _summary(completion)
        if self._parameters.decoder_input_details and not self._prefill:
            scored = zip(completion.prompt_ids, [None, *completion.prompt_logprobs], strict=True)
            self._prefill = [self._decoded_token(token_id, logprob) for token_id, logprob in scored]
        details |= {"prefill": self._prefill, "tokens": list(map(_token, completion.tokens))}
        if self._parameters.top_n_tokens:
            details["top_tokens"] = [self._top(token) for token in completion.tokens]
        return details

    def _top(self, token: OutputToken) -> list[dict[str, Any]]:
        ranked = zip(token.top.token_ids, token.top.logprobs, strict=True) if token.top else ()
        special = self._vocabulary.special
        return [
            self._decoded_token(i, logprob) | {"special": i in special} for i, logprob in ranked
        ]

    def _decoded_token(self, token_id: int, logprob: float | None) -> dict[str, Any]:
        text = self._vocabulary.bytes_of(token_id).decode(errors="replace")
        return {"id": token_id, "text": text, "logprob": logprob}


def _summary(completion: CompletionOutput) -> dict[str, Any]:
    if len(completion.tokens) == completion.max_new_tokens:  # TGI tests the length first
        reason = "length"
    else:
        reason = (
            "eos_token" if completion.tokens[-1].finish is FinishReason.EOS else "stop_sequence"
        )
    sampling = completion.sampling
    return {
        "finish_reason": reason,
        "generated_tokens": len(completion.tokens),
        "seed": sampling.seed if sampling.temperature else None,
    }


def _token(token: OutputToken) -> dict[str, Any]:
    text = token.raw.decode(errors="replace") if token.special else token.text
    return {"id": token.id, "text": text, "logprob": token.logprob, "special": token.special}
