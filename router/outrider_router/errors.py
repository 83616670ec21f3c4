class RequestError(Exception):
    """Why one request gets no answer. Each dialect has its own status and body for it."""


class InvalidRequestError(RequestError):
    pass


class ImageError(InvalidRequestError):
    pass


class ToolError(InvalidRequestError):
    pass


class BatchSizeError(InvalidRequestError):
    pass


class TemplateError(InvalidRequestError):
    pass


class OverloadedError(RequestError):
    pass


class GenerationError(RequestError):
    pass


class EngineError(GenerationError):
    """A failure of the scheduler or a shard. They see no text, so its message is logged whole."""


class UnavailableError(RequestError):
    pass


class ClientGoneError(RequestError):
    pass


class NotFoundError(RequestError):
    pass


class ForbiddenError(RequestError):
    pass


class UnauthorizedError(RequestError):
    pass
