"""Serving HTTP: from before the model has loaded to the end of the drain."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from outrider_router.api.app import SECONDS_TO_SEND_ERRORS, create_http_server
from outrider_router.api.middleware.readiness import ReadinessMiddleware
from outrider_router.errors import SHUTTING_DOWN
from outrider_router.server.frontend import Frontend
from outrider_router.server.lifecycle import beat, until_signalled
from outrider_router.server.listener import Listener
from outrider_router.telemetry.redaction import source_literals
from outrider_router.telemetry.spans import SpanSettings
from outrider_runtime.config import OutriderConfig
from outrider_runtime.errors import StartupError
from outrider_runtime.gc_freeze import freeze_gc_heap
from outrider_runtime.status import StartupStatus
from outrider_runtime.supervision.heartbeat import Beat, Heartbeat
from outrider_runtime.tasks import first_of

log = logging.getLogger(__name__)


async def serve(
    listener: Listener,
    start: Callable[[], Coroutine[Any, Any, Frontend]],
    config: OutriderConfig,
    spans: SpanSettings,
    status: StartupStatus,
) -> None:
    """Until a signal has come and requests have drained, or until the shards are lost for good."""
    source_literals()  # now, as the shards load, so that no refusal waits for it
    readiness, heartbeat = ReadinessMiddleware(status, config.server), Heartbeat()
    http = create_http_server(readiness, config.server, spans)
    serving = asyncio.create_task(http.serve([listener.socket]))
    stopping = until_signalled()
    starting = asyncio.create_task(start())
    beating = asyncio.create_task(beat(heartbeat, lambda: readiness.is_open))
    try:
        await first_of(starting, stopping)
        if stopping.done():
            return
        app, engine, on_ready = starting.result()
        freeze_gc_heap()
        readiness.open(app)
        heartbeat.send(Beat.PROGRESS)
        on_ready()
        try:
            await first_of(engine.core_task, stopping)
            if not engine.core_task.done():
                seconds = config.server.graceful_termination_timeout
                log.info("stopping: open requests have %d s to finish", seconds)
                http.stopping.set()
                engine.drain(seconds)
                await first_of(engine.core_task, serving)
            if engine.core_task.done():
                engine.core_task.result()
        finally:
            await engine.shutdown()
    except StartupError:
        heartbeat.send(Beat.GIVING_UP)
        raise
    finally:
        starting.cancel()
        readiness.close(SHUTTING_DOWN)
        http.stopping.set()
        await asyncio.wait([serving], timeout=SECONDS_TO_SEND_ERRORS)
        beating.cancel()
