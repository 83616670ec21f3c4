"""Measures one router's throughput over many fake replicas. See docs/benchmarks.md."""

import asyncio
import gc
import multiprocessing
import resource
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import numpy as np
import psutil
import uvloop

from harness.client import Target, check_complete, open_session, stream
from harness.fake_replicas import VOCAB_SIZE, FakeShard, StepTime, router_for

_PROMPT_TOKENS = 128
_PASS_SECONDS = 0.005
_SECONDS_TO_START = 8  # for all streams, before the part that is timed


def _read_streams(url: str, count: int, tokens: int) -> list[list[float]]:
    """Each stream's event arrival times."""
    max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    gc.disable()
    target = Target(url, {}, range(100, VOCAB_SIZE))

    async def read() -> list[list[float]]:
        bodies = [target.body(target.random_prompt(_PROMPT_TOKENS), tokens) for _ in range(count)]
        async with open_session() as session:
            timings = await asyncio.gather(*(stream(session, url, body) for body in bodies))
        check_complete(timings, [tokens] * count)
        return [timing.arrivals for timing in timings]

    return uvloop.run(read())


def _counters(shards: Sequence[FakeShard], router: psutil.Process) -> list[float]:
    cpu_seconds = [sum(one.cpu_times()[:2]) for one in (router, *router.children())]
    return [time.perf_counter(), *(shard.decoded_tokens.value for shard in shards), *cpu_seconds]


@click.command(context_settings={"show_default": True, "ignore_unknown_options": True})
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("router_flags", nargs=-1)
@click.option("--replicas", type=click.IntRange(1), default=8)
@click.option("--streams", type=click.IntRange(1), default=256, help="For each replica.")
@click.option("--pace", type=click.IntRange(1), default=8600, help="A replica's tok/s with those.")
@click.option("--seconds", type=click.IntRange(1), default=15, help="That are timed.")
@click.option("--clients", type=click.IntRange(1), default=4, help="Processes.")
def main(
    folder: Path,
    router_flags: tuple[str, ...],
    replicas: int,
    streams: int,
    pace: int,
    seconds: int,
    clients: int,
) -> None:
    """Run a router with FOLDER's tokenizer, and time it while all the streams run."""
    row_seconds = max(1 / pace - _PASS_SECONDS / streams, 0)
    shards = [FakeShard(StepTime(_PASS_SECONDS, row_seconds, 2.3e-5)) for _ in range(replicas)]
    tokens = (_SECONDS_TO_START + seconds + 2) * pace // streams
    counts = [len(range(first, replicas * streams, clients)) for first in range(clients)]
    with (
        router_for(shards, folder, *router_flags) as (router, url),
        ProcessPoolExecutor(clients, multiprocessing.get_context("spawn")) as pool,
    ):
        for shard in shards:
            shard.running.set()
        reading = [pool.submit(_read_streams, url, count, tokens) for count in counts]
        time.sleep(_SECONDS_TO_START)
        before = np.array(_counters(shards, router))
        time.sleep(seconds)
        after = np.array(_counters(shards, router))
        arrivals = [np.array(times) for part in reading for times in part.result()]

    start, end = before[0], after[0]
    if not all(times[0] < start and end < times[-1] for times in arrivals):
        raise click.ClickException("not every stream ran throughout the part that is timed")
    gaps = np.concatenate(
        [np.diff(times)[(start < times[1:]) & (times[1:] <= end)] for times in arrivals]
    )
    decoded, (scheduling, *workers) = np.split((after - before)[1:] / (end - start), [replicas])
    p50, p99, longest = 1000 * np.percentile(gaps, [50, 99, 100])
    click.echo(f"events received: {len(gaps) / (end - start):,.0f} a second")
    click.echo(f"the slowest replica: {min(decoded):,.0f} tok/s")
    click.echo(f"gaps, ms: p50 {p50:.1f}, p99 {p99:.1f}, longest {longest:.1f}")
    shares = ", ".join(f"{share:.0%}" for share in workers) or "none"
    click.echo(f"of a core: the scheduling process {scheduling:.0%}; workers {shares}")


if __name__ == "__main__":
    main()
