"""Measures the prefix cache's hit rate on many-turn chats. See docs/benchmarks.md."""

import asyncio
import random
from itertools import cycle

import click
import uvloop

from harness.client import Target, Timing, open_session, stream


async def _chat(
    urls: tuple[str, ...], chats: int, turns: int, turn_tokens: int, at_once: int
) -> list[Timing]:
    target, next_url = Target("", {}, range(100, 30_001)), cycle(urls)
    system_prompt = target.random_prompt(turn_tokens)
    texts, locks = (
        [list(system_prompt) for _ in range(chats)],
        [asyncio.Lock() for _ in range(chats)],
    )
    order = iter(random.Random(0).sample([*range(chats)] * turns, chats * turns))
    timings = []

    async def client() -> None:
        for chat in order:
            async with locks[chat]:
                texts[chat] += target.random_prompt(turn_tokens)
                timings.append(await stream(session, next(next_url), target.body(texts[chat], 1)))

    async with open_session() as session:
        await asyncio.gather(*(client() for _ in range(at_once)))
    return timings


@click.command(context_settings={"show_default": True})
@click.argument("urls", nargs=-1, required=True)
@click.option("--chats", type=click.IntRange(1), default=24)
@click.option("--turns", type=click.IntRange(1), default=8)
@click.option("--turn-tokens", type=click.IntRange(1), default=80, help="Also the system prompt's.")
@click.option("--at-once", type=click.IntRange(1), default=4)
def main(urls: tuple[str, ...], **options: int) -> None:
    """Send the chats' turns in a random order, to the URLS in turn."""
    timings = uvloop.run(_chat(urls, **options))
    cached = sum(timing.cached_tokens for timing in timings)
    click.echo(f"hit rate: {cached / sum(timing.prompt_tokens for timing in timings):.3f}")


if __name__ == "__main__":
    main()
