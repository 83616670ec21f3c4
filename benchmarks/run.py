"""Measures any OpenAI-compatible server over streaming HTTP. See docs/benchmarks.md."""

import asyncio
import json
import random
import time
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import Any, TextIO

import aiohttp
import click
import msgspec
import numpy as np
import uvloop

from client import Timing, check_complete, stream
from workloads import SUITES, Workload

_WARM_UP_OUTPUT_TOKENS = 8


@dataclass(frozen=True)
class Target:
    url: str
    fields: dict[str, Any]  # added to every request
    token_ids: range


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    first_token_ms: tuple[float, float] | None  # the median and the 99th percentile
    gap_ms: tuple[float, float] | None


async def measure(target: Target, workload: Workload) -> Result:
    def body(prompt: list[int], output_tokens: int) -> bytes:
        fields = {
            "prompt": prompt,
            "max_tokens": output_tokens,
            "temperature": workload.temperature,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if workload.schema:
            named = {"name": "records", "schema": workload.schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": named}
        return msgspec.json.encode(fields | target.fields)

    # Unseeded, so that no run finds its prompts in the server's cache.
    shared = random.choices(target.token_ids, k=workload.shared_tokens)
    bodies = [
        body(shared + random.choices(target.token_ids, k=own), output)
        for own, output in workload.lengths
    ]
    slots = asyncio.Semaphore(workload.concurrency or len(bodies))
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(sock_read=600)
    ) as session:

        async def send(content: bytes) -> Timing:
            async with slots:
                return await stream(session, target.url, content)

        if shared:
            await send(body(shared, 1))
        start = time.perf_counter()
        timings = await asyncio.gather(*map(send, bodies))
        seconds = time.perf_counter() - start

    inputs, outputs = zip(*workload.lengths, strict=True)
    check_complete(timings, list(outputs))
    return Result(
        sum(inputs if workload.counts_input else outputs) / seconds,
        _percentiles([timing.arrivals[0] - timing.sent_at for timing in timings]),
        _percentiles([b - a for timing in timings for a, b in pairwise(timing.arrivals)]),
    )


def _percentiles(seconds: list[float]) -> tuple[float, float] | None:
    if not seconds:
        return None
    median, p99 = np.percentile(seconds, [50, 99]) * 1000
    return float(median), float(p99)


def _shortened(workload: Workload) -> Workload:
    lengths = [(own, min(output, _WARM_UP_OUTPUT_TOKENS)) for own, output in workload.lengths]
    return replace(workload, lengths=lengths[: workload.concurrency])


def _row(name: str, results: list[Result]) -> str:
    middle = sorted(results, key=lambda result: result.tokens_per_second)[(len(results) - 1) // 2]
    latencies = [
        "-" if pair is None else f"{pair[0]:,.1f} / {pair[1]:,.1f}"
        for pair in (middle.first_token_ms, middle.gap_ms)
    ]
    runs = "; ".join(f"{result.tokens_per_second:,.1f}" for result in results)
    return f"| {name} | {middle.tokens_per_second:,.1f} | {' | '.join(latencies)} | {runs} |"


@click.command(context_settings={"show_default": True})
@click.argument("suite", type=click.Choice(list(SUITES)))
@click.argument("names", metavar="[WORKLOAD]...", nargs=-1)
@click.option("--url", default="http://127.0.0.1:3000", help="The server, with or without /v1.")
@click.option("--model", help="The `model` field, for servers that need one.")
@click.option("--runs", type=click.IntRange(1), default=3, help="The median run is reported.")
@click.option("--max-token-id", type=click.IntRange(200), default=30_000, help="Bounds prompts.")
@click.option("--extra-body", type=json.loads, default="{}", metavar="JSON", help="More fields.")
@click.option("--json", "json_file", type=click.File("w"), help="Also write every run here.")
def main(
    suite: str,
    names: tuple[str, ...],
    url: str,
    model: str | None,
    runs: int,
    max_token_id: int,
    extra_body: dict[str, Any],
    json_file: TextIO | None,
) -> None:
    """Run a suite's workloads (all, unless some are named) against a running server."""
    workloads = SUITES[suite]
    if unknown := set(names) - set(workloads):
        raise click.UsageError(f"{suite} has {', '.join(workloads)}; not {', '.join(unknown)}")
    fields = ({"model": model} if model else {}) | extra_body
    # The lowest ids are special tokens in many vocabularies.
    target = Target(url.rstrip("/").removesuffix("/v1"), fields, range(100, max_token_id + 1))

    click.echo("| workload | tok/s | first token, ms (p50 / p99) | gap, ms (p50 / p99) | runs |")
    click.echo("|---|---|---|---|---|")
    report = {}
    for name in names or workloads:
        try:
            uvloop.run(measure(target, _shortened(workloads[name])))
            results = [uvloop.run(measure(target, workloads[name])) for _ in range(runs)]
        except aiohttp.ClientError as error:
            raise click.ClickException(f"{url}: {error}") from error
        click.echo(_row(name, results))
        report[name] = [asdict(result) for result in results]
    if json_file:
        json.dump(report, json_file, indent=2)


if __name__ == "__main__":
    main()
