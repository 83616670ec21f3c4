"""The `outrider-router` command."""

import asyncio
import json
import logging
import os
import resource
import sys
import tempfile
from collections.abc import Callable, Coroutine, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import click
import uvloop

from outrider_router.cli.flags import OPTIONS
from outrider_router.engine.client import ModelLocation
from outrider_router.server.api_worker_manager import ApiWorkerManager
from outrider_router.server.frontend import (
    Frontend,
    start_engine_core,
    start_frontend,
    start_worker_frontend,
)
from outrider_router.server.http_server import announce, serve
from outrider_router.server.listener import Listener
from outrider_router.shard_client.discovery import find_shards
from outrider_router.telemetry import metrics
from outrider_router.telemetry.span_exporter import SpanExporter
from outrider_router.telemetry.spans import SpanSettings
from outrider_runtime.cli.common_flags import OPTIONS as COMMON_OPTIONS
from outrider_runtime.cli.common_flags import Command, environment_settings
from outrider_runtime.config import OutriderConfig
from outrider_runtime.errors import StartupError
from outrider_runtime.logs import start_logging
from outrider_runtime.status import VARIABLE as STATUS_VARIABLE
from outrider_runtime.status import StartupStatus, Status

_FOLDER = click.Path(exists=True, file_okay=False)

log = logging.getLogger("outrider_router")


@click.command(
    cls=Command,
    params=list(chain(*OPTIONS.values(), *COMMON_OPTIONS.values())),
    context_settings={"show_default": True},
)
@click.argument("folder", type=lambda text: text if text == "-" else _FOLDER(text))
@click.option("--socket", multiple=True, help="Each shard's, replica by replica.")
@click.option("--model-name", help="The name that replies give. [default: FOLDER]")
@click.option("--model-sha", help="The commit that /info gives.")
@click.option("--address-file", multiple=True, type=Path, hidden=True)
@click.option("--memory-file", type=Path, hidden=True)
@click.option("--listen-fd", type=int, hidden=True)
@click.option("--restarts", default=0, hidden=True)
@click.option("--hang-timeout", default=20, hidden=True)
@click.option("--worker", type=(int, int, int), hidden=True)
def main(
    folder: str,
    socket: tuple[str, ...],
    model_name: str | None,
    model_sha: str | None,
    address_file: tuple[Path, ...],
    memory_file: Path | None,
    listen_fd: int | None,
    restarts: int,
    hang_timeout: int,
    worker: tuple[int, int, int] | None,
    **options: Any,
) -> None:
    """Serve HTTP for running shards, with the tokenizer in FOLDER."""
    name = model_name or folder
    config = OutriderConfig.of(**options, **environment_settings(), model_id=name)
    all_shards = find_shards(config, socket, address_file)
    start_logging(f"router {worker[0]}" if worker else "router", config.observability)
    _fit_the_process()
    if listen_fd is None:
        listener = Listener.open(
            config.server.hostname, config.server.port, config.server.unix_socket
        )
    else:
        listener = Listener.inherit(listen_fd, config.server.unix_socket)
    on_ready = partial(announce, listener, name, config, as_log=config.observability.json_output)
    status = click.get_current_context().with_resource(_startup_status(config))
    for shards in all_shards:
        shards.on_warm_up = partial(status.set, Status("warming_up"))
    serve_http = partial(_serve_http, listener, name, config, status)

    async def find_model() -> ModelLocation:
        path, sha = await _from_the_launcher() if folder == "-" else (folder, model_sha)
        return ModelLocation(Path(path), name, sha)

    async def start_alone() -> Frontend:
        return await start_frontend(config, await find_model(), all_shards, memory_file, on_ready)

    async def lead_workers() -> None:
        count, logs_json = config.worker_count, config.observability.json_output
        workers = ApiWorkerManager(count, listener, hang_seconds=hang_timeout, logs_json=logs_json)
        connect = partial(start_engine_core, config, all_shards, memory_file)
        await workers.serve(find_model(), connect, on_ready)

    with closing(listener):
        if worker:
            return uvloop.run(serve_http(partial(start_worker_frontend, config, *worker)))
        metrics.RESTARTS.labels("router").inc(restarts)
        log.info("listening on %s", listener.url)
        return uvloop.run(lead_workers() if config.worker_count else serve_http(start_alone))


@contextmanager
def _startup_status(config: OutriderConfig) -> Iterator[StartupStatus]:
    """A launcher names the file in which it is shared. HTTP workers inherit the variable."""
    if named := os.environ.get(STATUS_VARIABLE):
        yield StartupStatus(Path(named))
    elif config.worker_count:
        with tempfile.TemporaryDirectory(prefix="outrider-") as private:
            os.environ[STATUS_VARIABLE] = str(file := Path(private, "status"))
            yield StartupStatus(file)
    else:
        yield StartupStatus()


async def _serve_http(
    listener: Listener,
    model_id: str,
    config: OutriderConfig,
    status: StartupStatus,
    start: Callable[[], Coroutine[Any, Any, Frontend]],
) -> None:
    span_exporter = SpanExporter(config.observability)
    spans = SpanSettings(
        span_exporter.sampler, span_exporter.send, model_id, config.observability.trace_content
    )

    async def starting() -> Frontend:
        loading = asyncio.create_task(start())
        await asyncio.gather(loading, span_exporter.open())
        return loading.result()

    try:
        await serve(listener, starting, config, spans, status)
    finally:
        await span_exporter.close()


async def _from_the_launcher() -> tuple[str, str | None]:
    """The model's folder and commit, which come on standard input after the download."""
    reader = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    if not (line := await reader.readline()):
        raise StartupError("standard input has ended without the model's folder")
    folder, commit = json.loads(line)
    return folder, commit


def _fit_the_process() -> None:
    # transformers imports torch if it can, which costs seconds and hundreds of MiB.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that torch is missing
    # The usual 1,024 files are fewer than the connections that we admit.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


if __name__ == "__main__":
    main()
