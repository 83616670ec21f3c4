"""Times a server's start, and its recovery from kills. See docs/benchmarks.md."""

import asyncio
import time
from contextlib import suppress
from itertools import pairwise
from typing import Any

import aiohttp
import click
import psutil
import uvloop

from harness.client import Target, check_complete, open_session, stream
from harness.launching import components, launch_server, wait_until_ready

_STREAMS = 16
_STREAM_TOKENS = 512
_SECONDS_UNTIL_STANDBYS_START = 3
_IDLE_CPU_SECONDS = 0.05  # in one second
_COLUMNS = ("first answer", "its CPU", "streams' pause", "its CPU", "router's outage")


def _cpu_seconds(launcher: psutil.Popen) -> float:
    """Of the launcher and all that it has started, dead or alive, except the router."""
    routers = components(launcher, "router")
    left_out = {one for router in routers for one in (router, *router.children(recursive=True))}
    total = 0.0
    for process in {launcher, *launcher.children(recursive=True)} - left_out:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])  # with the children that have ended
    return total


def _wait_until_idle(launcher: psutil.Popen) -> None:
    """As a server is that has run for a while: its standby processes have done their imports."""
    time.sleep(_SECONDS_UNTIL_STANDBYS_START)
    for _ in range(120):
        before = _cpu_seconds(launcher)
        time.sleep(1)
        if _cpu_seconds(launcher) - before < _IDLE_CPU_SECONDS:
            return
    raise click.ClickException("the server does not become idle")


async def _wait_for_restart(session: aiohttp.ClientSession, target: Target) -> None:
    while True:
        async with session.get(f"{target.url}/metrics") as response:
            if 'outrider_restarts_total{component="shards"} 1' in await response.text():
                return
        await asyncio.sleep(0.1)


async def _stream_stall(launcher: psutil.Popen, target: Target) -> tuple[float, float]:
    """The longest that any stream waits, when a shard is killed after all have begun.

    Also the CPU seconds from the kill until the new shards are ready.
    """
    bodies = [target.body(target.random_prompt(128), _STREAM_TOKENS) for _ in range(_STREAMS)]
    started = [asyncio.Event() for _ in bodies]
    async with open_session() as session:
        streams = asyncio.gather(
            *(stream(session, target.url, *pair) for pair in zip(bodies, started, strict=True))
        )
        all_started: asyncio.Future[Any] = asyncio.gather(*(event.wait() for event in started))
        await asyncio.wait([streams, all_started], return_when=asyncio.FIRST_COMPLETED)
        cpu_before = _cpu_seconds(launcher)
        components(launcher, "shard")[0].kill()
        await _wait_for_restart(session, target)
        cpu_seconds = _cpu_seconds(launcher) - cpu_before
        timings = await streams
    check_complete(timings, [_STREAM_TOKENS] * _STREAMS)
    return max(b - a for timing in timings for a, b in pairwise(timing.arrivals)), cpu_seconds


async def _router_outage(launcher: psutil.Popen, target: Target) -> float:
    shards, (router,) = components(launcher, "shard"), components(launcher, "router")
    killed_at = time.perf_counter()
    router.kill()
    await wait_until_ready(launcher, target)
    if components(launcher, "shard") != shards:
        raise click.ClickException("the shards have been restarted too")
    return time.perf_counter() - killed_at


@click.command(context_settings={"show_default": True, "ignore_unknown_options": True})
@click.option("--runs", type=click.IntRange(1), default=3)
@click.option("--kills/--no-kills", default=True, help="Without them, only starts are timed.")
@click.argument("flags", metavar="LAUNCHER_FLAGS...", nargs=-1, type=click.UNPROCESSED)
def main(runs: int, kills: bool, flags: tuple[str, ...]) -> None:
    """Start a launcher with these flags, then kill a shard and the router. Times are in seconds.

    The CPU columns leave out the router, which works beside the shards' start.
    """
    columns = _COLUMNS if kills else _COLUMNS[:2]
    click.echo(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for _ in range(runs):
        started_at = time.perf_counter()
        with launch_server(flags) as (launcher, target):
            uvloop.run(wait_until_ready(launcher, target))
            times = [time.perf_counter() - started_at, _cpu_seconds(launcher)]
            if kills:
                _wait_until_idle(launcher)
                times += uvloop.run(_stream_stall(launcher, target))
                _wait_until_idle(launcher)
                times.append(uvloop.run(_router_outage(launcher, target)))
        click.echo(f"| {' | '.join(f'{seconds:.1f}' for seconds in times)} |")


if __name__ == "__main__":
    main()
