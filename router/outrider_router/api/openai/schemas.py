"""OpenAI's responses, described for the OpenAPI file.

Routes build plain dicts, which is faster. The fuzzing test holds them to these models.
"""

from typing import Any, Literal

from pydantic import BaseModel, Field

from outrider_router.api.tokenize_response import TokenSpan


class ChatTokens(BaseModel):
    """The response of /chat_tokenize."""

    tokenize_response: list[TokenSpan]
    templated_text: str


class Usage(BaseModel):
    """Token counts."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]
    completion_tokens_details: dict[Literal["reasoning_tokens"], int] | None = None


class _Response(BaseModel):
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
    """An entry of `prompt_logprobs`."""

    logprob: float
    rank: int | None = Field(description="Null if it is not among the likeliest that are listed.")
    decoded_token: str


class _PromptFields(BaseModel):
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[str, RankedToken] | None] | None = None


class CompletionChoice(_Choice, _PromptFields):
    """One output of a completion."""

    text: str


class Completion(_Response):
    """The response of /v1/completions."""

    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class MadeCall(BaseModel):
    """A tool call that the model has made."""

    id: str
    type: Literal["function"]
    function: dict[Literal["name", "arguments"], str]


class MadeCustomCall(BaseModel):
    """A call of a custom tool, whose input is free text."""

    id: str
    type: Literal["custom"]
    custom: dict[Literal["name", "input"], str]


class AssistantMessage(BaseModel):
    """The model's message."""

    role: Literal["assistant"]
    content: str | None
    reasoning: str | None = None
    reasoning_content: str | None = Field(default=None, description="The same as `reasoning`.")
    tool_calls: list[MadeCall | MadeCustomCall] | None = None
    function_call: dict[Literal["name", "arguments"], str] | None = None


class ChatChoice(_Choice):
    """One output of a chat."""

    message: AssistantMessage


class ChatCompletion(_Response, _PromptFields):
    """The response of /v1/chat/completions."""

    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_text: str | None = None
