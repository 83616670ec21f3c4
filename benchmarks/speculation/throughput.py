"""Compares throughput with and without speculative decoding. See docs/benchmarks.md."""

import asyncio
import time
from collections.abc import Sequence
from functools import reduce
from operator import add, eq
from typing import Any, NamedTuple

import aiohttp
import click
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from harness.client import Target, open_session, stream
from harness.texts import TEXTS
from speculation.eagle3.prompts import prompts

_TEXTS = TEXTS | {"held-out": [(text, "") for text in prompts("held_out")[:16]]}
_CONCURRENCY = {"chat-16": 16}
_MAX_TOKENS = 160


class _Run(NamedTuple):
    seconds: float
    tokens: int
    drafted: float
    accepted: float
    answers: tuple[str, ...]


async def _counters(session: aiohttp.ClientSession, url: str) -> tuple[float, float]:
    async with session.get(f"{url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    values = {family.name: family.samples[0].value for family in families if family.samples}
    return values["outrider_draft_tokens"], values["outrider_accepted_draft_tokens"]


async def _run(url: str, texts: Sequence[tuple[str, str]], temperature: float) -> _Run:
    target = Target(url, {}, range(0))
    async with open_session() as session:

        async def body(seed: int, text: str, opening: str) -> bytes:
            chat = {"messages": [{"role": "user", "content": text}]}
            async with session.post(f"{url}/chat_tokenize", json=chat) as response:
                prompt = (await response.json())["templated_text"] + opening
            fields = {"temperature": temperature, "seed": seed, "cache_salt": str(time.time())}
            return target.body(prompt, _MAX_TOKENS, ignore_eos=False, **fields)

        bodies = [await body(seed, *text) for seed, text in enumerate(texts)]
        before, start = await _counters(session, url), time.perf_counter()
        timings = await asyncio.gather(*(stream(session, url, content) for content in bodies))
        seconds, after = time.perf_counter() - start, await _counters(session, url)
    tokens = sum(timing.output_tokens or 0 for timing in timings)
    answers = tuple(timing.text for timing in timings)
    return _Run(seconds, tokens, after[0] - before[0], after[1] - before[1], answers)


def _compare(urls: Sequence[str], name: str, temperature: float, rounds: int) -> list[_Run]:
    """Each server's totals. They take turns at every request, since a host's speed drifts."""
    texts, at_once = _TEXTS[name], _CONCURRENCY.get(name, 1)
    groups = [texts[start : start + at_once] for start in range(0, len(texts), at_once)]
    turns = [
        [uvloop.run(_run(url, group, temperature)) for url in urls] for group in groups * rounds
    ]
    return [
        _Run(*(reduce(add, field) for field in zip(*runs, strict=True)))
        for runs in zip(*turns, strict=True)
    ]


@click.command(context_settings={"show_default": True})
@click.argument("plain_url")
@click.argument("speculating_url")
@click.argument("names", metavar="[TEXTS]...", nargs=-1, type=click.Choice(list(_TEXTS)))
@click.option("--temperature", type=click.FloatRange(0), default=0.0)
@click.option("--rounds", type=click.IntRange(1), default=3, help="Times that each text is sent.")
def main(plain_url: str, speculating_url: str, names: tuple[str, ...], **options: Any) -> None:
    """Send the same texts to two servers in turn. No prompt is found in the cache."""
    click.echo("| texts | plain, tok/s | speculating | ratio | drafts accepted | same text |")
    click.echo("|---|---|---|---|---|---|")
    for name in names or _TEXTS:
        try:
            runs = _compare([plain_url.rstrip("/"), speculating_url.rstrip("/")], name, **options)
        except aiohttp.ClientError as error:
            raise click.ClickException(str(error)) from error
        plain, fast = (run.tokens / run.seconds for run in runs)
        share = runs[1].accepted / max(runs[1].drafted, 1)
        same = f"{sum(map(eq, runs[0].answers, runs[1].answers))} of {len(runs[0].answers)}"
        speeds = f"{plain:.1f} | {fast:.1f} | {fast / plain:.2f}"
        click.echo(f"| {name} | {speeds} | {share:.0%} | {same} |")


if __name__ == "__main__":
    main()
