"""Sends one request many times under changing load, and counts the different answers."""

import asyncio
import random
from typing import Any

import aiohttp
import click
import uvloop

from client import Target, open_session, stream, with_target

_WAVE = 10  # requests, after which the load changes


async def _answer(session: aiohttp.ClientSession, url: str, fields: dict[str, Any]) -> Any:
    async with session.post(f"{url}/v1/completions", json=fields) as response:
        if response.status != 200:
            raise click.ClickException(f"HTTP {response.status}: {await response.text()}")
        logprobs = (await response.json())["choices"][0]["logprobs"]
    return tuple(logprobs["tokens"]), tuple(logprobs["token_logprobs"])


async def _answers(target: Target, count: int, most_others: int, tokens: int) -> list[Any]:
    draw = random.Random(0)
    prompt = draw.choices(target.token_ids, k=300)
    fields = {"prompt": prompt, "max_tokens": tokens, "temperature": 0.8, "top_p": 0.95, "seed": 1}
    fields |= {"logprobs": 0, "ignore_eos": True} | target.fields
    answers = []
    async with open_session() as session:

        async def other() -> None:
            await asyncio.sleep(draw.random() / 10)
            shared = prompt[: draw.choice([0, draw.randrange(len(prompt))])]
            own = target.random_prompt(draw.randint(1, 200))
            await stream(session, target.url, target.body(shared + own, draw.randint(1, tokens)))

        async def ours() -> None:
            await asyncio.sleep(draw.random() / 10)
            uncached = {"cache_salt": str(random.random())} if draw.random() < 0.3 else {}
            answers.append(await _answer(session, target.url, fields | uncached))

        await ours()
        while left := min(count - len(answers), draw.randint(1, 2 * _WAVE)):
            others = (other() for _ in range(draw.randint(0, most_others)))
            await asyncio.gather(*others, *(ours() for _ in range(left)))
    return answers


@click.command(context_settings={"show_default": True})
@with_target
@click.option("--count", type=click.IntRange(1), default=200)
@click.option("--others", type=click.IntRange(0), default=100, help="At most, at a time.")
@click.option("--tokens", type=click.IntRange(1), default=100, help="Of each output.")
def main(target: Target, count: int, others: int, tokens: int) -> None:
    """The request is seeded. Its prompt is cached, partly cached or not cached."""
    answers = uvloop.run(_answers(target, count, others, tokens))
    texts = {tokens for tokens, _ in answers}
    click.echo(f"{len(answers)} answers: {len(texts)} by tokens, {len(set(answers))} with logprobs")


if __name__ == "__main__":
    main()
