"""Gives each HTTP request its id and its `RequestContext`."""

import random
import re
from collections.abc import Mapping

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from outrider_router.api.library_overrides import Delivery
from outrider_router.telemetry.request_context import Handler, RequestContext
from outrider_router.telemetry.spans import SpanSettings, Trace

_USABLE_ID = re.compile(rb"[!-~]{1,128}")


class RequestContextMiddleware:
    """Opens the request's span and log record. It leaves `receive` to the application."""

    def __init__(
        self, app: ASGIApp, spans: SpanSettings, handlers: Mapping[tuple[str, str], Handler]
    ) -> None:
        """`handlers` are by method and path."""
        self._handlers = handlers
        self._app = app
        self._spans = spans

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, method, path = dict(scope["headers"]), scope["method"], scope["path"]
        request_id = headers.get(b"x-request-id", b"")
        if not _USABLE_ID.fullmatch(request_id):
            request_id = b"%032x" % random.getrandbits(128)
        handler, trace = self._handlers.get((method, path)), Trace(self._spans)
        # Probes would bury the other traces.
        if handler and (method == "POST" or b"traceparent" in headers):
            trace.begin(handler.span_name, headers)
        request_context = RequestContext(request_id.decode(), method, path, handler, trace)

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                request_context.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
            elif not message.get("more_body"):
                request_context.is_answered = True
            await send(message)

        with request_context.current():
            await self._app(scope, receive, send_and_note)
            delivery: Delivery = scope["state"]["delivery"]
            if delivery.is_pending:
                await delivery.wait()
            if delivery.failure is not None:
                request_context.note_dropped(delivery.failure)
