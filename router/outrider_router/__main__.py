"""The `outrider-router` command."""

import asyncio
import json
import os
import resource
import sys
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import click
import uvloop

from outrider_proto.process.logs import start_logging
from outrider_proto.process.options import OPTIONS as COMMON_OPTIONS
from outrider_proto.process.options import Command, CommonSettings
from outrider_router.lifetime import Running, serve
from outrider_router.listener import Listener
from outrider_router.options import OPTIONS, Settings
from outrider_router.server import Model, start
from outrider_router.telemetry import metrics
from outrider_router.telemetry.outbox import Outbox
from outrider_router.telemetry.spans import SpanSettings

_FOLDER = click.Path(exists=True, file_okay=False)


@click.command(
    cls=Command,
    params=list(chain(*OPTIONS.values(), *COMMON_OPTIONS.values())),
    context_settings={"show_default": True},
)
@click.argument("folder", type=lambda text: text if text == "-" else _FOLDER(text))
@click.option("--socket", multiple=True, required=True, help="Each shard's, in order of rank.")
@click.option("--model-name", help="The name that replies give. [default: FOLDER]")
@click.option("--model-sha", help="The commit that /info gives.")
@click.option("--listen-fd", type=int, hidden=True)
@click.option("--restarts", default=0, hidden=True)
def main(
    folder: str,
    socket: tuple[str, ...],
    model_name: str | None,
    model_sha: str | None,
    listen_fd: int | None,
    restarts: int,
    **options: Any,
) -> None:
    """Serve HTTP for running shards, with the tokenizer in FOLDER."""
    common = CommonSettings.take(options)
    settings = Settings(**options)
    start_logging("router", as_json=common.json_output)
    _fit_the_process()
    metrics.RESTARTS.labels("router").inc(restarts)
    name, outbox = model_name or folder, Outbox(common)
    spans = SpanSettings(outbox.sampler, outbox.send, name, settings.trace_content)

    async def load() -> Running:
        path, sha = await _from_the_launcher() if folder == "-" else (folder, model_sha)
        model = Model(Path(path), name, sha, common.trust_remote_code)
        return await start(model, socket, settings, is_restart=restarts > 0)

    async def starting() -> Running:
        loading = asyncio.create_task(load())
        await asyncio.gather(loading, outbox.open())
        return loading.result()

    async def run() -> None:
        try:
            await serve(listener, starting, settings, spans, logs_json=common.json_output)
        finally:
            await outbox.close()

    if listen_fd is None:
        listener = Listener.open(settings.hostname, settings.port, settings.unix_socket)
    else:
        listener = Listener.inherit(listen_fd, settings.unix_socket)
    with closing(listener):
        uvloop.run(run())


async def _from_the_launcher() -> tuple[str, str | None]:
    """The model's folder and commit, which come on standard input after the download."""
    reader = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    if not (line := await reader.readline()):
        raise click.ClickException("standard input has ended without the model's folder")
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
