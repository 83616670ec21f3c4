"""Measures the CPU time that a router spends on taking in a request. See docs/benchmarks.md."""

import argparse
import asyncio
import inspect
import json
import secrets
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import psutil
import uvloop

from harness.client import Target, Timing, open_session, stream
from harness.fake_replicas import FakeShard, StepTime, router_for

_VOCAB_SIZE = 1 << 19  # over any tokenizer's
_FILE_CHARS = 2400
_HISTORY_CALLS, _TIMED_TURNS = 70, 20
_CODE = "".join(map(inspect.getsource, (argparse, inspect, statistics)))  # what the agent reads
_ARGUMENTS = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "description": "Relative to the root of the project."},
        "offset": {"type": "integer", "description": "The first character to work on."},
    },
    "required": ["path"],
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": f"tool_{i}", "description": text, "parameters": _ARGUMENTS},
    }
    for i, text in enumerate([str(argparse.__doc__)[:400]] * 20)
]

_Message = dict[str, Any]
_Case = tuple[str, list[bytes], int]  # the route, the bodies, and how many are sent at once


def _calls(count: int) -> Iterator[_Message]:
    for i in range(count):
        function = {"name": "tool_0", "arguments": json.dumps({"path": "a.py", "offset": i})}
        call = {"id": f"call{i:05}", "type": "function", "function": function}
        yield {"role": "assistant", "content": "I will read on.", "tool_calls": [call]}
        text = _CODE[i * _FILE_CHARS :][:_FILE_CHARS]
        yield {"role": "tool", "tool_call_id": call["id"], "content": text}


def _turn(target: Target, session: str, calls: int) -> bytes:
    opening = [
        {"role": "system", "content": f"You are a coding agent, in the session {session}."},
        {"role": "user", "content": "Find the bug."},
    ]
    return target.encode(1, messages=[*opening, *_calls(calls)], tools=_TOOLS)


def _short(target: Target) -> _Case:
    return "completions", [target.body(target.random_prompt(256), 1) for _ in range(513)], 32


def _new_chats(target: Target) -> _Case:
    calls = _HISTORY_CALLS + _TIMED_TURNS // 2
    return "chat/completions", [_turn(target, secrets.token_hex(4), calls) for _ in range(6)], 1


def _next_turns(target: Target) -> _Case:
    session, counts = secrets.token_hex(4), range(_HISTORY_CALLS, _HISTORY_CALLS + _TIMED_TURNS + 1)
    return "chat/completions", [_turn(target, session, calls) for calls in counts], 1


_CASES: dict[str, Callable[[Target], _Case]] = {
    "a completion of token ids": _short,
    "a chat that is all new": _new_chats,
    "an agent's next turn": _next_turns,
}


def _cpu_seconds(router: psutil.Process) -> float:
    return sum(sum(one.cpu_times()[:2]) for one in (router, *router.children()))


async def measure(router: psutil.Process, url: str, case: _Case) -> tuple[float, float]:
    """A request's mean prompt tokens and CPU seconds. The first body is not counted."""
    route, (first, *bodies), concurrency = case
    slots = asyncio.Semaphore(concurrency)
    async with open_session() as session:

        async def send(body: bytes) -> Timing:
            async with slots:
                return await stream(session, url, body, route=route)

        await send(first)
        start = _cpu_seconds(router)
        timings = await asyncio.gather(*map(send, bodies))
        seconds = _cpu_seconds(router) - start
    return statistics.fmean(timing.prompt_tokens for timing in timings), seconds / len(bodies)


@click.command(context_settings={"show_default": True})
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--runs", type=click.IntRange(1), default=3, help="The median run is reported.")
@click.option("--http-workers", type=click.IntRange(0), default=0, help="Their time is included.")
def main(folder: Path, runs: int, http_workers: int) -> None:
    """Run a router with FOLDER's tokenizer and chat template against a fake shard."""
    shard = FakeShard(StepTime(0.001), _VOCAB_SIZE)
    shard.running.set()
    flags = (f"--http-workers={http_workers}", "--max-total-tokens=131072")
    with router_for([shard], folder, *flags) as (router, url):
        target = Target(url, {}, range(100, 30_001))
        click.echo("| request | prompt tokens | router CPU, ms |\n|---|---|---|")
        for name, make in _CASES.items():
            results = [uvloop.run(measure(router, url, make(target))) for _ in range(runs)]
            tokens, seconds = map(statistics.median, zip(*results, strict=True))
            click.echo(f"| {name} | {tokens:,.0f} | {seconds * 1000:.2f} |")


if __name__ == "__main__":
    main()
