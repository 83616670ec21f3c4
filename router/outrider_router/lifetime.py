"""Serving HTTP: from opening the port to the end of the drain."""

import asyncio
import gc
import json
import logging
import signal
from contextlib import AbstractContextManager, nullcontext

import click
import uvicorn
from fastapi import FastAPI

from outrider_router.api.served import Served
from outrider_router.engine import Engine
from outrider_router.listener import Listener
from outrider_router.shards import ShardLostError

_SECONDS_TO_SEND_ERRORS = 2

log = logging.getLogger(__name__)


class _HttpServer(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # uvicorn's handler would cut streams off with no last event


async def serve_http(listener: Listener, app: FastAPI, engine: Engine, served: Served) -> None:
    """Until a signal has come and requests have drained, or until a shard is lost."""
    generator, drain_seconds = served.generator, served.settings.graceful_termination_timeout
    config = uvicorn.Config(
        app,
        http="httptools",
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_keep_alive=75,  # longer than the idle time of common clients and load balancers
        timeout_graceful_shutdown=drain_seconds + _SECONDS_TO_SEND_ERRORS,
    )
    http = _HttpServer(config)
    loop = asyncio.get_running_loop()

    def drain() -> None:
        if not http.should_exit:
            log.info("stopping: open requests have %d s to finish", drain_seconds)
            http.should_exit = True
            loop.call_later(drain_seconds, generator.close, "the server is shutting down")

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, drain)
    gc.freeze()  # a full collection of all that start-up made would pause every stream
    listener.open()
    serving = asyncio.create_task(http.serve([listener.socket]))
    stepping = asyncio.create_task(engine.run())
    _announce(listener.url, served)

    await asyncio.wait([serving, stepping], return_when=asyncio.FIRST_COMPLETED)
    if not stepping.done():
        stepping.cancel()
        return await serving
    generator.close("the server has lost its model")
    http.should_exit = True
    await asyncio.wait([serving], timeout=_SECONDS_TO_SEND_ERRORS)
    try:
        return await stepping
    except ShardLostError as error:
        raise click.ClickException(str(error)) from error


def _announce(url: str, served: Served) -> None:
    body = json.dumps({"inputs": "The capital of France is", "parameters": {"max_new_tokens": 20}})
    key = ' -H "Authorization: Bearer $API_KEY"' if served.settings.api_key else ""
    click.echo(
        f"\nServing {served.model_id} at {url}\nChat with it at {url}/playground, or try:\n\n"
        f"curl {url}/generate -H 'Content-Type: application/json'{key} -d '{body}'\n"
    )
