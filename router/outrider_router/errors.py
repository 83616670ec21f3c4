"""Why a request fails. Each class is one kind of response, in every dialect."""

SHUTTING_DOWN = "the server is shutting down"


class RequestError(Exception):
    """Why one request has failed. Each dialect has its own status and body for it."""


class InvalidRequestError(RequestError):
    """The request itself is at fault."""


class PromptTooLongError(InvalidRequestError):
    """The prompt is over the limit. `token_count` is None if it was not tokenized to its end."""

    def __init__(self, message: str, max_tokens: int = 0, token_count: int | None = None) -> None:
        super().__init__(message)
        self.max_tokens, self.token_count = max_tokens, token_count


class MediaError(InvalidRequestError):
    """An image, a video or a recording cannot be fetched or decoded."""


class AudioError(MediaError):
    """An audio file cannot be decoded, or is over a limit."""


class VideoError(MediaError):
    """A video cannot be decoded, or is over a limit."""


class ToolError(InvalidRequestError):
    """The tools or the tool choice are not valid."""


class BatchSizeError(InvalidRequestError):
    """The request has too many prompts."""


class TemplateError(InvalidRequestError):
    """The chat template is missing, or rejects the messages."""


class OverloadedError(RequestError):
    """The server is at a limit. A retry may succeed."""


class GenerationError(RequestError):
    """The server has failed on a valid request."""


class EngineError(GenerationError):
    """A failure of the scheduler or a shard. They see no text, so its message is logged whole."""


class UnavailableError(RequestError):
    """The model is loading, restarting or shutting down."""


class ClientGoneError(RequestError):
    """The client has disconnected."""


class NotFoundError(RequestError):
    """There is no such model, adapter or route."""


class PreviousResponseNotFoundError(NotFoundError):
    """The response that a request continues is not stored."""


class ForbiddenError(RequestError):
    """The server's settings do not allow it."""


class UnauthorizedError(RequestError):
    """The API key is missing or wrong."""
