"""The answers, described for the OpenAPI file.

Routes build plain dicts, which is faster. The fuzzing test holds them to these models.
"""

from typing import Any, Literal

from pydantic import BaseModel, Field


class PromptToken(BaseModel):
    id: int
    text: str
    logprob: float | None


class Token(PromptToken):
    special: bool


class SequenceDetails(BaseModel):
    finish_reason: Literal["length", "eos_token", "stop_sequence"]
    generated_tokens: int
    seed: int | None
    prefill: list[PromptToken]
    tokens: list[Token]
    top_tokens: list[list[Token]] | None = None


class OtherSequence(SequenceDetails):
    generated_text: str


class Details(SequenceDetails):
    best_of_sequences: list[OtherSequence] | None = None


class Generated(BaseModel):
    generated_text: str
    details: Details | None = None


class TokenSpan(BaseModel):
    id: int
    text: str
    start: int = Field(description="In UTF-8 bytes, like `stop`.")
    stop: int


class ChatTokens(BaseModel):
    tokenize_response: list[TokenSpan]
    templated_text: str


class Predictions(BaseModel):
    predictions: list[str]


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]


class _Envelope(BaseModel):
    id: str
    created: int
    model: str
    system_fingerprint: str
    usage: Usage


class _Choice(BaseModel):
    index: int
    logprobs: dict[str, list[Any]] | None
    finish_reason: Literal["stop", "length", "tool_calls", "function_call", "repetition"]
    token_ids: list[int] | None = None


class RankedToken(BaseModel):
    logprob: float
    rank: int | None = Field(description="Null if it is not among the likeliest that are listed.")
    decoded_token: str


class _PromptReport(BaseModel):
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[str, RankedToken] | None] | None = None


class CompletionChoice(_Choice, _PromptReport):
    text: str


class Completion(_Envelope):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class MadeCall(BaseModel):
    id: str
    type: Literal["function"]
    function: dict[Literal["name", "arguments"], str]


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None = None
    tool_calls: list[MadeCall] | None = None
    function_call: dict[Literal["name", "arguments"], str] | None = None


class ChatChoice(_Choice):
    message: AssistantMessage


class ChatCompletion(_Envelope, _PromptReport):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_text: str | None = None


class Failure(BaseModel):
    error: str | dict[Literal["message", "type", "param", "code"], str | None] = Field(
        description="An object on /v1, and a string elsewhere."
    )
    error_type: str


def answers(whole: Any = None, *, streams: bool = False) -> dict[int | str, dict[str, Any]]:
    """For a route's `responses`."""
    success: dict[str, Any] = {} if whole is None else {"model": whole}
    if streams:
        success["content"] = {"text/event-stream": {}}
    return {200: success, "4XX": {"model": Failure}, "5XX": {"model": Failure}}
