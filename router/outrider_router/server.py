"""The life of a router process."""

import asyncio
import gc
import json
import logging
import signal
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import click
import uvicorn

from outrider_proto import generate_pb2 as pb
from outrider_router.api.app import create_app
from outrider_router.api.info import ServerInfo, describe
from outrider_router.engine import Engine
from outrider_router.errors import StartupError
from outrider_router.generator import Generator
from outrider_router.limits import final_limits, warmup_request
from outrider_router.listener import Listener
from outrider_router.options import Settings
from outrider_router.scheduling.pool import PagePool
from outrider_router.scheduling.scheduler import Scheduler
from outrider_router.shards import ShardLostError, Shards
from outrider_router.text.tokenizer import ModelTokenizer

_SECONDS_TO_SEND_ERRORS = 2

log = logging.getLogger(__name__)


async def serve(
    folder: Path, model_id: str, model_sha: str | None, sockets: list[str], settings: Settings
) -> None:
    listener = Listener(settings.hostname, settings.port)
    tokenizer = ModelTokenizer(folder)
    shards = Shards(sockets)
    info = await shards.info()
    if [group.kind for group in info.cache_groups] != [pb.CacheGroup.KIND_FULL]:
        raise StartupError("the shard needs a kind of cache that this router cannot manage")
    asked = warmup_request(settings, info, tokenizer.max_length)
    got = await shards.warm_up(asked)
    limits = final_limits(settings, info, asked, got)
    log.info(
        "a request may have %d tokens, %d of them in its prompt; the KV cache holds %d",
        limits.max_total_tokens,
        limits.max_input_tokens,
        limits.max_batch_total_tokens,
    )

    page_tokens = info.cache_groups[0].page_tokens
    scheduler = Scheduler(
        PagePool(got.page_counts[0], page_tokens, prefix_caching=settings.prefix_caching),
        max_rows=asked.max_rows,
        max_prefill_tokens=got.max_prefill_tokens,
        epoch=info.epoch + 1,
    )
    engine = Engine(scheduler, shards)
    generator = Generator(engine, tokenizer, limits)
    about = describe(model_id, model_sha, settings, limits, info)
    await _serve_http(listener, engine, generator, about, settings.graceful_termination_timeout)


class _HttpServer(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # uvicorn's handler would cut streams off with no last event


async def _serve_http(
    listener: Listener, engine: Engine, generator: Generator, about: ServerInfo, drain_seconds: int
) -> None:
    """Until a signal has come and requests have drained, or until a shard is lost."""
    config = uvicorn.Config(
        create_app(generator, about),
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
    _announce(listener.url, about.model_id)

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


def _announce(url: str, model_id: str) -> None:
    body = json.dumps({"inputs": "The capital of France is", "parameters": {"max_new_tokens": 20}})
    click.echo(
        f"\nServing {model_id} at {url}\n\n"
        f"curl {url}/generate -H 'Content-Type: application/json' -d '{body}'\n"
    )
