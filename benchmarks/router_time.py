"""Measures the CPU time that a router process spends on a step. See docs/benchmarks.md."""

import asyncio
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import click
import grpc
import psutil
import uvloop

from client import Target, open_session, stream
from outrider_proto import generate_pb2 as pb
from outrider_proto.generate_pb2_grpc import ShardServicer, add_ShardServicer_to_server
from outrider_proto.process.sockets import SERVER_OPTIONS

_ROWS = 64
_TIMED_STEPS = 1000
_STEP_SECONDS = 0.005  # long enough for every token to get a write of its own
_MAX_TOKENS = 1 << 15
_CASES = {  # the tokens of a prompt, and the requests that wait
    "base": (1_000, 90),
    "ten times the context": (10_000, 90),
    "ten times the queue": (1_000, 900),
}


class FakeShard(ShardServicer):
    """Has no model: each row's token is always the same."""

    def __init__(self) -> None:
        self.full_steps = 0
        self.running = threading.Event()

    def Info(self, request: pb.InfoRequest, context: grpc.ServicerContext) -> pb.InfoResponse:
        group = pb.CacheGroup(kind=pb.CacheGroup.KIND_FULL, page_tokens=16)
        return pb.InfoResponse(
            world_size=1, vocab_size=30_001, max_positions=_MAX_TOKENS, cache_groups=[group]
        )

    def Warmup(self, request: pb.WarmupRequest, context: grpc.ServicerContext) -> pb.WarmupResponse:
        costs = pb.StepCosts(pass_seconds=_STEP_SECONDS, prefill_token_seconds=2e-5)
        return pb.WarmupResponse(page_counts=[1 << 17], max_prefill_tokens=8192, costs=costs)

    def Run(
        self, steps: Iterator[pb.Step], context: grpc.ServicerContext
    ) -> Iterator[pb.StepResult]:
        left: dict[int, int] = {}
        for step in steps:
            self.running.wait()
            time.sleep(_STEP_SECONDS)
            left |= {new.row: len(new.token_ids) - new.cached_tokens for new in step.new_rows}
            for row, count in zip(step.prefill.rows, step.prefill.token_counts, strict=True):
                left[row] -= count
            counts = [int(left[row] == 0) for row in step.prefill.rows]
            counts += [1 + step.decode.repeats] * len(step.decode.rows)
            self.full_steps += len(step.decode.rows) == _ROWS
            total = sum(counts)
            yield pb.StepResult(
                epoch=step.epoch,
                id=step.id,
                token_counts=counts,
                token_ids=[1000] * total,
                logprobs=[-1.0] * total,
            )


@contextmanager
def _router(folder: Path) -> Iterator[tuple[FakeShard, psutil.Process, str]]:
    shard, server = FakeShard(), grpc.server(ThreadPoolExecutor(4), options=SERVER_OPTIONS)
    add_ShardServicer_to_server(shard, server)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as private:
        server.add_insecure_port(f"unix:{private}/shard")
        server.start()
        flags = [f"--socket={private}/shard", f"--port={port}", f"--max-batch-size={_ROWS}"]
        quiet = os.environ | {"LOG_LEVEL": "error"}
        command = [sys.executable, "-P", "-m", "outrider_router", str(folder), *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=quiet) as router:
            try:
                assert router.stdout is not None
                if not any(line.startswith(b"Serving") for line in router.stdout):
                    raise click.ClickException("the router did not start")
                yield shard, psutil.Process(router.pid), f"http://127.0.0.1:{port}"
            finally:
                server.stop(None).wait()
                router.kill()


async def measure(shard: FakeShard, router: psutil.Process, url: str, case: str) -> float:
    async def cpu_seconds_after(steps: int) -> tuple[float, int]:
        goal = shard.full_steps + steps
        while shard.full_steps < goal:
            if any(task.done() for task in tasks):
                raise click.ClickException("a stream has ended early")
            await asyncio.sleep(0.05)
        return sum(router.cpu_times()[:2]), shard.full_steps

    (prompt_tokens, waiting), target = _CASES[case], Target(url, {}, range(100, 30_001))
    shared = target.random_prompt(prompt_tokens // 2)
    async with open_session() as session:
        shard.running.clear()  # until every request is queued
        prompts = (shared + target.random_prompt(len(shared)) for _ in range(_ROWS + waiting))
        bodies = [target.body(prompt, 3 * _TIMED_STEPS) for prompt in prompts]
        tasks = [asyncio.create_task(stream(session, url, body)) for body in bodies]
        while await asyncio.to_thread(router.cpu_percent, 0.5):
            pass
        shard.running.set()
        start, first = await cpu_seconds_after(50)
        end, last = await cpu_seconds_after(_TIMED_STEPS)
        for task in tasks:
            task.cancel()
    await asyncio.sleep(1)  # for the router to notice
    return (end - start) / (last - first)


@click.command(context_settings={"show_default": True})
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--runs", type=click.IntRange(1), default=3, help="The median run is reported.")
def main(folder: Path, runs: int) -> None:
    """Run a router with FOLDER's tokenizer against a fake shard, with 64 streams decoding."""
    with _router(folder) as served:
        rounds = [[uvloop.run(measure(*served, case)) for case in _CASES] for _ in range(runs)]
    click.echo("| case | prompt tokens | waiting | router CPU a step, ms |\n|---|---|---|---|")
    for (case, (tokens, waiting)), times in zip(
        _CASES.items(), zip(*rounds, strict=True), strict=True
    ):
        click.echo(f"| {case} | {tokens:,} | {waiting} | {statistics.median(times) * 1000:.2f} |")


if __name__ == "__main__":
    main()
