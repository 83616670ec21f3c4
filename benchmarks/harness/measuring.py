"""Runs a workload once against a server."""

import statistics
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from harness.client import Target, check_complete
from harness.client_processes import ClientProcesses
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


def measure(target: Target, workload: Workload, processes: ClientProcesses) -> Result:
    shared = target.random_prompt(workload.shared_tokens)
    optional = {name: getattr(workload, name) for name in ("top_p", "top_k", "presence_penalty")}
    fields = {"temperature": workload.temperature} | _format(workload)
    fields |= {name: value for name, value in optional.items() if value is not None}

    def turns(length: int, output: int) -> list[bytes]:
        own = target.random_prompt(length * workload.turns)
        ends = range(length, len(own) + 1, length)
        return [target.body(shared + own[:end], output, **fields) for end in ends]

    clients = [turns(*lengths) for lengths in workload.lengths]
    if shared and workload.is_shared_cached:
        processes.prepare(target.url, [[target.body(shared, 1, **fields)]], 1)
        processes.run()
    processes.prepare(target.url, clients, workload.concurrency or len(clients))
    with UtilizationMeter() as busy:
        run = processes.run()

    seconds = run.ended_at - run.started_at
    timings = [timing for client in run.timings.values() for timing in client]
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
