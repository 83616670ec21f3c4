"""Measures the CPU time that a router process spends on a step. See docs/benchmarks.md."""

import asyncio
import statistics
from pathlib import Path

import click
import psutil
import uvloop

from harness.client import Target, open_session, stream
from harness.fake_replicas import VOCAB_SIZE, FakeShard, StepTime, router_for

_ROWS = 64
_TIMED_STEPS = 1000
_STEP_SECONDS = 0.005  # long enough for every token to get a write of its own
_CASES = {  # the tokens of a prompt, and the requests that wait
    "base": (1_000, 90),
    "ten times the context": (10_000, 90),
    "ten times the queue": (1_000, 900),
}


async def measure(shard: FakeShard, router: psutil.Process, url: str, case: str) -> float:
    async def cpu_seconds_after(steps: int) -> tuple[float, int]:
        goal = shard.decoded_tokens.value + steps * _ROWS
        while shard.decoded_tokens.value < goal:
            if any(task.done() for task in tasks):
                raise click.ClickException("a stream has ended early")
            await asyncio.sleep(0.05)
        return sum(router.cpu_times()[:2]), shard.decoded_tokens.value // _ROWS

    (prompt_tokens, waiting), target = _CASES[case], Target(url, {}, range(100, VOCAB_SIZE))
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
    shard = FakeShard(StepTime(_STEP_SECONDS))
    with router_for([shard], folder, f"--max-batch-size={_ROWS}", "--http-workers=0") as served:
        rounds = [
            [uvloop.run(measure(shard, *served, case)) for case in _CASES] for _ in range(runs)
        ]
    click.echo("| case | prompt tokens | waiting | router CPU a step, ms |\n|---|---|---|---|")
    for (case, (tokens, waiting)), times in zip(
        _CASES.items(), zip(*rounds, strict=True), strict=True
    ):
        click.echo(f"| {case} | {tokens:,} | {waiting} | {statistics.median(times) * 1000:.2f} |")


if __name__ == "__main__":
    main()
