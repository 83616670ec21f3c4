"""The life of a router process: alone, as the engine core of API workers, or as one of those."""

import asyncio
import logging
import sys
import tempfile
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import uvloop

from outrider_router.engine.client import ModelLocation
from outrider_router.response_store.store import ResponseStore, StoreServer
from outrider_router.server.api_worker_manager import ApiWorkerManager
from outrider_router.server.args import RouterArgs
from outrider_router.server.lifecycle import announce
from outrider_router.server.listener import Listener
from outrider_router.shard_client.client import ShardClient
from outrider_router.shard_client.discovery import find_shards
from outrider_router.telemetry import metrics
from outrider_router.telemetry.span_exporter import SpanExporter
from outrider_router.telemetry.spans import SpanSettings
from outrider_runtime.config import OutriderConfig, from_json
from outrider_runtime.errors import StartupError
from outrider_runtime.gc_freeze import without_gc
from outrider_runtime.logs import start_logging
from outrider_runtime.status import StartupStatus, Status
from outrider_runtime.supervision.heartbeat import Beat, Heartbeat

if TYPE_CHECKING:
    from outrider_router.server.frontend import Frontend

log = logging.getLogger(__name__)


def run_router(args: RouterArgs) -> None:
    """Until a signal has come and requests have drained, or until the shards are lost for good."""
    config, server = args.config, args.config.server
    shards = [] if args.worker else find_shards(config, args.sockets, args.address_files)
    start_logging(f"router {args.worker.number}" if args.worker else "router", config.observability)
    with ExitStack() as stack:
        if args.listen_fd is None:
            listener = Listener.open(server.hostname, server.port, server.unix_socket)
        else:
            listener = Listener.inherit(args.listen_fd, server.unix_socket)
        stack.callback(listener.close)
        if config.worker_count and args.status_file is None:  # the workers share it
            private = stack.enter_context(tempfile.TemporaryDirectory(prefix="outrider-"))
            args = replace(args, status_file=Path(private, "status"))
        uvloop.run(_serve(args, listener, shards))


async def _serve(args: RouterArgs, listener: Listener, shards: list[ShardClient]) -> None:
    config, status = args.config, StartupStatus(args.status_file)
    serve_http = partial(_serve_http, listener, config, status)
    async with AsyncExitStack() as stack:
        workers = None
        if not args.worker:
            store = await stack.enter_async_context(_open_store(config))
            workers = ApiWorkerManager(args, listener, store) if config.worker_count else None
        with without_gc():  # only now, so that the workers do their imports meanwhile
            from outrider_router.server import frontend
        if args.worker:
            return await serve_http(partial(frontend.start_worker_frontend, config, args.worker))
        metrics.RESTARTS.labels("router").inc(args.restarts)
        log.info("listening on %s", listener.url)
        for client in shards:
            client.on_warm_up = partial(status.set, Status("warming_up"))
        on_ready, memory = partial(announce, listener, config), args.memory_file
        if workers:
            connect = partial(frontend.start_engine_core, config, shards, memory)
            return await workers.serve(_find_model(args), connect, on_ready)

        async def start() -> "Frontend":
            model, responses = await _find_model(args), ResponseStore(store)
            return await frontend.start_frontend(config, model, shards, memory, responses, on_ready)

        return await serve_http(start)


def _open_store(config: OutriderConfig) -> StoreServer:
    try:
        return StoreServer(config.server)
    except StartupError:
        Heartbeat().send(Beat.GIVING_UP)  # a restart would fail in the same way
        raise


async def _serve_http(
    listener: Listener,
    config: OutriderConfig,
    status: StartupStatus,
    start: Callable[[], Coroutine[Any, Any, "Frontend"]],
) -> None:
    from outrider_router.server.http_server import serve  # the engine core has no use for it

    span_exporter = SpanExporter(config.observability)
    spans = SpanSettings(
        span_exporter.sampler,
        span_exporter.send,
        config.model.model_id,
        config.observability.trace_content,
    )

    async def starting() -> "Frontend":
        loading = asyncio.create_task(start())
        await asyncio.gather(loading, span_exporter.open())
        return loading.result()

    try:
        await serve(listener, starting, config, spans, status)
    finally:
        await span_exporter.close()


async def _find_model(args: RouterArgs) -> ModelLocation:
    folder, commit = args.model or await _wait_for_download()
    return ModelLocation(folder, args.config.model.model_id, commit)


async def _wait_for_download() -> tuple[Path, str | None]:
    """The launcher then writes the model's folder and commit to standard input."""
    reader = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    if not (line := await reader.readline()):
        raise StartupError("standard input has ended without the model's folder")
    return from_json(line, tuple[Path, str | None])
