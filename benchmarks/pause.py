"""Measures how a long prefill and running decodes delay each other. See docs/benchmarks.md."""

import asyncio
import statistics
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import click
import numpy as np
import uvloop

from harness.client import Target, Timing, open_session, stream, with_target

_STREAM_PROMPT_TOKENS = 128


class Interference(NamedTuple):
    """The long prompt's TTFT, and the streams' inter-token latency during its prefill."""

    alone_ms: float
    beside_ms: float
    gap_p99_ms: float
    gap_max_ms: float


async def beside_streams(
    target: Target, send: Callable[[], Awaitable[list[Timing]]], streams: int, stream_tokens: int
) -> tuple[float, list[float]]:
    """Calls `send` while streams decode. Returns its worst TTFT, and their gaps meanwhile."""
    bodies = [
        target.body(target.random_prompt(_STREAM_PROMPT_TOKENS), stream_tokens)
        for _ in range(streams)
    ]
    async with open_session() as session:

        async def run(body: bytes, started: asyncio.Event) -> Timing:
            try:
                return await stream(session, target.url, body, started)
            finally:
                started.set()  # also if it fails

        started = [asyncio.Event() for _ in bodies]
        running = asyncio.gather(*map(run, bodies, started))
        for event in started:
            await event.wait()
        sent = await send()
        timings = await running

    start, end = min(t.sent_at for t in sent), max(t.arrivals[0] for t in sent)
    if not all(end <= t.arrivals[-1] for t in timings):
        raise click.ClickException("not every stream ran throughout; raise --stream-tokens")
    gaps = [b - a for t in timings for a, b in pairwise(t.arrivals) if b > start and a < end]
    return end - start, gaps


async def measure(
    target: Target, prompt_tokens: int, streams: int, stream_tokens: int
) -> Interference:
    alone, beside = (target.body(target.random_prompt(prompt_tokens), 1) for _ in range(2))

    async def send(body: bytes) -> list[Timing]:
        async with open_session() as session:
            return [await stream(session, target.url, body)]

    (first,) = await send(alone)
    waited, gaps = await beside_streams(target, partial(send, beside), streams, stream_tokens)
    seconds = (first.ttft_seconds, waited, float(np.percentile(gaps, 99)), max(gaps))
    return Interference(*(1000 * value for value in seconds))


@click.command(context_settings={"show_default": True})
@with_target
@click.option("--prompt-tokens", type=click.IntRange(1), default=32_768)
@click.option("--streams", type=click.IntRange(1), default=16)
@click.option("--stream-tokens", type=click.IntRange(2), default=128)
@click.option("--runs", type=click.IntRange(1), default=3, help="Each figure is their median.")
def main(target: Target, prompt_tokens: int, streams: int, stream_tokens: int, runs: int) -> None:
    """Send a long prompt alone, then another beside running streams."""
    pauses = [
        uvloop.run(measure(target, prompt_tokens, streams, stream_tokens)) for _ in range(runs)
    ]
    alone, beside, p99, longest = map(statistics.median, zip(*pauses, strict=True))
    click.echo(f"first token: {alone:,.0f} ms alone, {beside:,.0f} beside ({beside / alone:.2f}x)")
    click.echo(f"the streams' gaps meanwhile: p99 {p99:,.1f} ms, longest {longest:,.1f}")


if __name__ == "__main__":
    main()
