"""Decides in which dialect a request's errors are reported."""

from collections.abc import Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from outrider_router.api.error_responses import ErrorFormat


class ErrorFormatMiddleware:
    """Puts the first format that applies in the scope, for all that can refuse the request."""

    def __init__(self, app: ASGIApp, formats: Sequence[ErrorFormat]) -> None:
        self._app, self._formats = app, formats

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["error_format"] = next(one for one in self._formats if one.applies_to(scope))
        await self._app(scope, receive, send)
