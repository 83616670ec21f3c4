"""Measures what heavy requests cost in others' TTFT and router memory. See docs/benchmarks.md."""

import asyncio
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

import aiohttp
import click
import msgspec
import psutil
import uvloop

from harness.client import Target, open_session, stream
from harness.launching import components, launch_server, wait_until_ready

_STREAMS, _STREAM_TOKENS = 16, 4096
_PROBE_TOKENS = 4
_PAUSE_SECONDS = (0.05, 0.4)  # between probes: random, so that they come at any point of a step
_LONG_TEXT_CHARS = 1_950_000
_MAX_SLOWDOWN, _MAX_GROWTH_MIB = 5, 300


class Load(NamedTuple):
    """A closed-loop load: each of the `clients` sends its next `body` as soon as one ends."""

    path: str
    body: Callable[[Target], bytes]
    clients: int = 1
    status: int = 200


def _long_text(_: Target) -> bytes:
    text = "".join(random.choices("🚀é中 a.1", k=1000)) * (_LONG_TEXT_CHARS // 1000)
    return msgspec.json.encode({"inputs": text})


def _echo(target: Target, **more: object) -> bytes:
    fields = {"echo": True, "logprobs": 5, "n": 32, "stream": False, "stream_options": None}
    return target.body(target.random_prompt(1000), 1, **fields | more)


def _wide(prompts: int, target: Target) -> bytes:
    fields = {"n": 8, "temperature": 1, "stream": False, "stream_options": None}
    return target.encode(64, prompt=[target.random_prompt(8) for _ in range(prompts)], **fields)


LOADS = {
    "4 texts of 1.95M characters to tokenize": Load("/tokenize", _long_text, 4),
    "4 such prompts, refused": Load("/generate", _long_text, 4, status=422),
    "echo and logprobs, 1,000 tokens, n=32": Load("/v1/completions", _echo),
    "the same, streamed": Load("/v1/completions", partial(_echo, stream=True)),
    "128 prompts, n=8": Load("/v1/completions", partial(_wide, 128)),
    "4 times 127 prompts, n=8": Load("/v1/completions", partial(_wide, 127), 4),
}


class FairnessResult(NamedTuple):
    """The probes' TTFTs, and the router's peak resident memory."""

    ttft_seconds: list[float]
    peak_bytes: int


def _resident_bytes(processes: list[psutil.Process]) -> int:
    return sum(process.memory_info().rss for process in processes)


async def _probe_under(
    load: Awaitable[object], target: Target, router: list[psutil.Process], seconds: float
) -> FairnessResult:
    """Sends short probe requests, one at a time, while `load` runs. Then cancels it."""
    peak_bytes, waits = 0, []

    async def watch() -> None:
        nonlocal peak_bytes
        while True:
            peak_bytes = max(peak_bytes, _resident_bytes(router))
            await asyncio.sleep(0.02)

    running, watching = asyncio.ensure_future(load), asyncio.create_task(watch())
    end = time.perf_counter() + seconds
    try:
        async with open_session() as session:
            while time.perf_counter() < end:
                await asyncio.sleep(random.uniform(*_PAUSE_SECONDS))
                body = target.body(target.random_prompt(_PROBE_TOKENS), 1)
                waits.append((await stream(session, target.url, body)).ttft_seconds)
        if running.done():
            running.result()
            raise click.ClickException("the load has ended early; lower --seconds")
    finally:
        running.cancel()
        watching.cancel()
        await asyncio.gather(running, watching, return_exceptions=True)
    return FairnessResult(waits, peak_bytes)


async def beside_streams(
    target: Target, router: list[psutil.Process], seconds: float
) -> FairnessResult:
    bodies = [target.body(target.random_prompt(128), _STREAM_TOKENS) for _ in range(_STREAMS)]
    started = [asyncio.Event() for _ in bodies]
    async with open_session() as session:

        async def run(body: bytes, started: asyncio.Event) -> None:
            try:
                while True:
                    await stream(session, target.url, body, started)
            finally:
                started.set()  # also if it fails

        streams = asyncio.gather(*map(run, bodies, started))
        for event in started:
            await event.wait()
        return await _probe_under(streams, target, router, seconds)


async def beside_load(
    load: Load, target: Target, router: list[psutil.Process], seconds: float
) -> FairnessResult:
    async def send(session: aiohttp.ClientSession) -> None:
        headers = {"Content-Type": "application/json"}
        while True:
            body = load.body(target)
            async with session.post(target.url + load.path, data=body, headers=headers) as response:
                if response.status != load.status:
                    raise click.ClickException(f"HTTP {response.status}: {await response.text()}")
                async for _ in response.content.iter_any():
                    pass
            if load.status != 200:  # or this would measure how fast bodies are read
                await asyncio.sleep(1)

    async with open_session() as session:
        clients = asyncio.gather(*(send(session) for _ in range(load.clients)))
        return await _probe_under(clients, target, router, seconds)


@click.command(context_settings={"show_default": True, "ignore_unknown_options": True})
@click.option("--seconds", type=click.FloatRange(1), default=20.0, help="For each load.")
@click.option("--only", default="", help="Only the loads with this text in their name.")
@click.argument("flags", metavar="LAUNCHER_FLAGS...", nargs=-1, type=click.UNPROCESSED)
def main(seconds: float, only: str, flags: tuple[str, ...]) -> None:
    """Start a launcher with these flags, and time newcomers' first tokens beside each load.

    It fails if a median is over 5 times that beside 16 streams, or if the router grows by 300 MiB.
    """
    with launch_server(flags) as (launcher, target):
        uvloop.run(wait_until_ready(launcher, target))
        (engine_core,) = components(launcher, "router")
        router = [engine_core, *engine_core.children(recursive=True)]
        # Growth is counted from here for all loads, since a process keeps memory that it has freed.
        idle_bytes = _resident_bytes(router)
        measures = {f"{_STREAMS} streams": beside_streams} | {
            name: partial(beside_load, load) for name, load in LOADS.items() if only in name
        }
        click.echo(
            "| beside | newcomers | first token, ms (median / worst) | times the streams' "
            "| router's growth, MiB |\n|---|---|---|---|---|"
        )
        usual, missed = None, []
        for name, measure in measures.items():
            waits, peak_bytes = uvloop.run(measure(target, router, seconds))
            median, worst = statistics.median(waits), max(waits)
            usual = usual or (median, worst)
            growth = (peak_bytes - idle_bytes) / 2**20
            click.echo(
                f"| {name} | {len(waits)} | {1000 * median:,.0f} / {1000 * worst:,.0f} "
                f"| {median / usual[0]:.1f} / {worst / usual[1]:.1f} | {growth:.0f} |"
            )
            missed += [name] * (median > _MAX_SLOWDOWN * usual[0] or growth >= _MAX_GROWTH_MIB)
            uvloop.run(wait_until_ready(launcher, target))  # behind the load's last steps
    if missed:
        raise click.ClickException(f"over the limits: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
