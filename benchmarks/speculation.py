"""Compares a server that speculates with one that does not. See docs/benchmarks.md."""

import asyncio
import statistics
import time
from typing import NamedTuple

import aiohttp
import click
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from client import Target, open_session, stream
from texts import TEXTS

_AT_ONCE = {"chat-16": 16}
_MOST_TOKENS = 160


class _Run(NamedTuple):
    tokens_per_second: float
    tokens: int
    drafted: float
    accepted: float


async def _counters(session: aiohttp.ClientSession, url: str) -> tuple[float, float]:
    async with session.get(f"{url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    values = {family.name: family.samples[0].value for family in families if family.samples}
    return values["outrider_draft_tokens"], values["outrider_accepted_draft_tokens"]


async def _run(url: str, name: str, temperature: float) -> _Run:
    target, slots = Target(url, {}, range(0)), asyncio.Semaphore(_AT_ONCE.get(name, 1))
    async with open_session() as session:

        async def body(seed: int, text: str, opening: str) -> bytes:
            chat = {"messages": [{"role": "user", "content": text}]}
            async with session.post(f"{url}/chat_tokenize", json=chat) as response:
                prompt = (await response.json())["templated_text"] + opening
            fields = {"temperature": temperature, "seed": seed, "cache_salt": str(time.time())}
            return target.body(prompt, _MOST_TOKENS, ignore_eos=False, **fields)

        async def send(content: bytes) -> int:
            async with slots:
                return (await stream(session, url, content)).output_tokens or 0

        bodies = [await body(seed, *text) for seed, text in enumerate(TEXTS[name])]
        before, start = await _counters(session, url), time.perf_counter()
        tokens = sum(await asyncio.gather(*map(send, bodies)))
        seconds, after = time.perf_counter() - start, await _counters(session, url)
    return _Run(tokens / seconds, tokens, after[0] - before[0], after[1] - before[1])


@click.command(context_settings={"show_default": True})
@click.argument("plain_url")
@click.argument("speculating_url")
@click.argument("names", metavar="[TEXTS]...", nargs=-1, type=click.Choice(list(TEXTS)))
@click.option("--temperature", type=click.FloatRange(0), default=0.0)
@click.option("--runs", type=click.IntRange(1), default=3, help="The median is reported.")
def main(
    plain_url: str, speculating_url: str, names: tuple[str, ...], temperature: float, runs: int
) -> None:
    """Send the same texts to two servers in turn. No prompt is found in the cache."""
    click.echo(
        "| texts | plain, tok/s | speculating | ratio | drafts accepted | tokens from drafts |"
    )
    click.echo("|---|---|---|---|---|---|")
    for name in names or TEXTS:
        urls = [plain_url.rstrip("/"), speculating_url.rstrip("/")] * runs
        try:
            results = [uvloop.run(_run(url, name, temperature)) for url in urls]
        except aiohttp.ClientError as error:
            raise click.ClickException(str(error)) from error
        plain, fast = (
            statistics.median(r.tokens_per_second for r in results[i::2]) for i in (0, 1)
        )
        _, tokens, drafted, accepted = map(sum, zip(*results[1::2], strict=True))
        shares = f"{accepted / max(drafted, 1):.0%} | {accepted / tokens:.0%}"
        click.echo(f"| {name} | {plain:.1f} | {fast:.1f} | {fast / plain:.2f} | {shares} |")


if __name__ == "__main__":
    main()
