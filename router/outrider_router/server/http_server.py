"""Serving HTTP: from before the model has loaded to the end of the drain."""

import asyncio
import json
import logging
import shlex
import signal
from collections.abc import Callable, Coroutine
from typing import Any

from outrider_router.api.app import SECONDS_TO_SEND_ERRORS, create_http_server
from outrider_router.api.middleware.readiness import ReadinessMiddleware
from outrider_router.errors import SHUTTING_DOWN
from outrider_router.server.frontend import Frontend
from outrider_router.server.listener import Listener
from outrider_router.telemetry.redaction import source_literals
from outrider_router.telemetry.spans import SpanSettings
from outrider_runtime.config import OutriderConfig
from outrider_runtime.errors import StartupError
from outrider_runtime.gc_freeze import freeze_gc_heap
from outrider_runtime.status import StartupStatus
from outrider_runtime.supervision.heartbeat import BEAT_SECONDS, Beat, Heartbeat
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


def until_signalled() -> asyncio.Future[Any]:
    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    return asyncio.create_task(signalled.wait())


async def beat(heartbeat: Heartbeat, is_ready: Callable[[], bool]) -> None:
    """From the event loop, so that the launcher learns if that hangs."""
    while True:
        heartbeat.send(Beat.PROGRESS if is_ready() else Beat.BUSY)
        await asyncio.sleep(BEAT_SECONDS)


def announce(listener: Listener, config: OutriderConfig) -> None:
    headline, url = f"Serving {config.model.model_id} at {listener.url}", listener.url
    if config.observability.json_output:  # at any LOG_LEVEL, as the text is
        log.handle(log.makeRecord(log.name, logging.INFO, "", 0, headline, (), None))
        return
    invitation = f"Chat with it at {url}/playground, or try:"
    if listener.path is not None:
        url = f"--unix-socket {shlex.quote(str(listener.path))} http://localhost"
        invitation = "Try:"
    body = json.dumps({"inputs": "The capital of France is", "parameters": {"max_new_tokens": 20}})
    key = ' -H "Authorization: Bearer $API_KEY"' if config.server.api_key else ""
    print(
        f"\n{headline}\n{invitation}\n\n"
        f"curl {url}/generate -H 'Content-Type: application/json'{key} -d '{body}'\n",
        flush=True,
    )
