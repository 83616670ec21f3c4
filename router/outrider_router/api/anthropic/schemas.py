"""The responses, for the OpenAPI file."""

from typing import Any, Literal

from pydantic import BaseModel, Field


class MessageUsage(BaseModel):
    """The prompt's tokens are the sum of the first three."""

    input_tokens: int
    cache_creation_input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int
    output_tokens_details: dict[Literal["thinking_tokens"], int]


class MessageResponse(BaseModel):
    """The model's answer."""

    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[dict[str, Any]] = Field(description="thinking, text and tool_use blocks.")
    stop_reason: Literal[
        "end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded"
    ]
    stop_sequence: str | None
    usage: MessageUsage


class TokenCount(BaseModel):
    """The length of the prompt."""

    input_tokens: int


class AnthropicError(BaseModel):
    """The body of an error."""

    type: Literal["error"]
    error: dict[Literal["type", "message", "details"], Any]
    request_id: str
