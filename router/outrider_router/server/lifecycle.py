"""How a router process learns of signals, and tells others that it lives and is ready."""

import asyncio
import json
import logging
import shlex
import signal
from collections.abc import Callable
from typing import Any

from outrider_router.server.listener import Listener
from outrider_runtime.config import OutriderConfig
from outrider_runtime.supervision.heartbeat import BEAT_SECONDS, Beat, Heartbeat

log = logging.getLogger(__name__)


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
