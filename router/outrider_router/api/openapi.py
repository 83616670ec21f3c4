"""What the OpenAPI file says of every route: its errors, and whether it streams."""

from typing import Any, Literal

from pydantic import BaseModel, Field


class Failure(BaseModel):
    """The body of an error."""

    error: str | dict[Literal["message", "type", "param", "code"], str | None] = Field(
        description="An object on /v1, /score and /classify, and a string elsewhere."
    )
    error_type: str


def documented_responses(
    model: Any = None, *, streams: bool = False, error: type[BaseModel] = Failure
) -> dict[int | str, dict[str, Any]]:
    """For a route's `responses`."""
    success: dict[str, Any] = {} if model is None else {"model": model}
    if streams:
        success["content"] = {"text/event-stream": {}}
    return {200: success, "4XX": {"model": error}, "5XX": {"model": error}}
