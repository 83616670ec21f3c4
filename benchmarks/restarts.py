"""Times a server's start, and its recovery from kills. See docs/benchmarks.md."""

import asyncio
import time
from itertools import pairwise
from typing import Any

import click
import psutil
import uvloop

from harness.client import Target, check_complete, open_session, stream
from harness.launching import components, launch_server, wait_until_ready

_STREAMS = 16
_STREAM_TOKENS = 512


async def _stream_stall(launcher: psutil.Popen, target: Target) -> float:
    """The longest that any stream waits, when a shard is killed after all have begun."""
    bodies = [target.body(target.random_prompt(128), _STREAM_TOKENS) for _ in range(_STREAMS)]
    started = [asyncio.Event() for _ in bodies]
    async with open_session() as session:
        streams = asyncio.gather(
            *(stream(session, target.url, *pair) for pair in zip(bodies, started, strict=True))
        )
        all_started: asyncio.Future[Any] = asyncio.gather(*(event.wait() for event in started))
        await asyncio.wait([streams, all_started], return_when=asyncio.FIRST_COMPLETED)
        components(launcher, "shard")[0].kill()
        timings = await streams
    check_complete(timings, [_STREAM_TOKENS] * _STREAMS)
    return max(b - a for timing in timings for a, b in pairwise(timing.arrivals))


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
    """Start a launcher with these flags, then kill a shard and the router. Times are in seconds."""
    click.echo("| first answer | streams' pause | router's outage |\n|---|---|---|")
    for _ in range(runs):
        started_at = time.perf_counter()
        with launch_server(flags) as (launcher, target):
            uvloop.run(wait_until_ready(launcher, target))
            times = [time.perf_counter() - started_at]
            for measure in (_stream_stall, _router_outage) if kills else ():
                times.append(uvloop.run(measure(launcher, target)))
        click.echo(f"| {' | '.join(f'{seconds:.1f}' for seconds in times)} |")


if __name__ == "__main__":
    main()
