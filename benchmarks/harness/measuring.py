"""Runs a workload once against a server."""

import asyncio
import statistics
import time
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from harness.client import Target, Timing, check_complete, open_session, stream
from harness.gpu_utilization import UtilizationMeter
from harness.workloads import Workload

_WARM_UP_OUTPUT_TOKENS = 8


@dataclass(frozen=True)
class Result:
    """One run's throughput, TTFT, TPOT, inter-token latency, GPU utilization and cache hits."""

    tokens_per_second: float
    first_token_ms: tuple[float, float]  # the median and the 99th percentile
    token_ms: float | None  # TPOT of the median request
    gap_p99_ms: float | None
    busy_share: float | None
    cached_share: float | None  # of the prompt tokens that an earlier request had too


async def measure(target: Target, workload: Workload) -> Result:
    shared = target.random_prompt(workload.shared_tokens)
    filters = {"top_p": workload.top_p, "top_k": workload.top_k}
    fields = {"temperature": workload.temperature} | _format(workload)
    fields |= {name: value for name, value in filters.items() if value is not None}

    def turns(length: int, output: int) -> list[bytes]:
        own = target.random_prompt(length * workload.turns)
        ends = range(length, len(own) + 1, length)
        return [target.body(shared + own[:end], output, **fields) for end in ends]

    clients = [turns(*lengths) for lengths in workload.lengths]
    slots = asyncio.Semaphore(workload.concurrency or len(clients))
    async with open_session() as session:

        async def send(bodies: list[bytes]) -> list[Timing]:
            async with slots:
                return [await stream(session, target.url, body) for body in bodies]

        if shared and workload.is_shared_cached:
            await send([target.body(shared, 1, **fields)])
        with UtilizationMeter() as busy:
            start = time.perf_counter()
            by_client = await asyncio.gather(*map(send, clients))
            seconds = time.perf_counter() - start

    timings = [timing for client in by_client for timing in client]
    lengths = [one for one in workload.lengths for _ in range(workload.turns)]
    inputs, outputs = zip(*lengths, strict=True)
    new_tokens = sum(inputs) + (0 if workload.is_shared_cached else len(shared))
    repeated = sum(timing.prompt_tokens for timing in timings) - new_tokens
    check_complete(timings, list(outputs))
    ttft = np.percentile([timing.ttft_seconds for timing in timings], [50, 99]) * 1000
    gaps = [b - a for timing in timings for a, b in pairwise(timing.arrivals)]
    tpots = [
        (timing.arrivals[-1] - timing.arrivals[0]) / (count - 1)
        for timing, count in zip(timings, outputs, strict=True)
        if count > 1
    ]
    return Result(
        sum(inputs if workload.counts_input else outputs) / seconds,
        (float(ttft[0]), float(ttft[1])),
        statistics.median(tpots) * 1000 if tpots else None,
        float(np.percentile(gaps, 99)) * 1000 if gaps else None,
        busy.share,
        sum(timing.cached_tokens for timing in timings) / repeated if shared else None,
    )


def shortened(workload: Workload) -> Workload:
    """A version with short outputs, for warm-up."""
    lengths = [(prompt, min(output, _WARM_UP_OUTPUT_TOKENS)) for prompt, output in workload.lengths]
    return replace(workload, lengths=lengths[: workload.concurrency], turns=min(workload.turns, 2))


def _format(workload: Workload) -> dict[str, object]:
    if workload.schema is None:
        return {}
    named = {"name": "records", "schema": workload.schema}
    return {"response_format": {"type": "json_schema", "json_schema": named}}
