"""Sends one request many times under changing load, and counts the different answers."""

import asyncio
import random
from typing import Any

import aiohttp
import click
import uvloop

from harness.client import Target, open_session, stream, with_target

_WAVE = 10  # requests, after which the load changes


async def _complete(session: aiohttp.ClientSession, url: str, fields: dict[str, Any]) -> Any:
    async with session.post(f"{url}/v1/completions", json=fields) as response:
        if response.status != 200:
            raise click.ClickException(f"HTTP {response.status}: {await response.text()}")
        logprobs = (await response.json())["choices"][0]["logprobs"]
    return tuple(logprobs["tokens"]), tuple(logprobs["token_logprobs"])


async def _completions(
    target: Target, count: int, max_others: int, tokens: int, prompt_tokens: int
) -> list[Any]:
    rng = random.Random(0)
    prompt = rng.choices(target.token_ids, k=prompt_tokens)
    fields = {"prompt": prompt, "max_tokens": tokens, "temperature": 0.8, "top_p": 0.95, "seed": 1}
    fields |= {"logprobs": 0, "ignore_eos": True} | target.fields
    answers = []
    async with open_session() as session:

        async def other() -> None:
            await asyncio.sleep(rng.random() / 10)
            shared = prompt[: rng.choice([0, rng.randrange(len(prompt))])]
            suffix = target.random_prompt(rng.randint(1, 200))
            await stream(session, target.url, target.body(shared + suffix, rng.randint(1, tokens)))

        async def measured() -> None:
            await asyncio.sleep(rng.random() / 10)
            uncached = {"cache_salt": str(random.random())} if rng.random() < 0.3 else {}
            answers.append(await _complete(session, target.url, fields | uncached))

        await measured()
        while left := min(count - len(answers), rng.randint(1, 2 * _WAVE)):
            others = (other() for _ in range(rng.randint(0, max_others)))
            await asyncio.gather(*others, *(measured() for _ in range(left)))
    return answers


@click.command(context_settings={"show_default": True})
@with_target
@click.option("--count", type=click.IntRange(1), default=200)
@click.option("--others", type=click.IntRange(0), default=100, help="At most, at a time.")
@click.option("--tokens", type=click.IntRange(1), default=100, help="Of each output.")
@click.option("--prompt-tokens", type=click.IntRange(1), default=300)
def main(target: Target, count: int, others: int, tokens: int, prompt_tokens: int) -> None:
    """The request is seeded. Its prompt is cached, partly cached or not cached."""
    answers = uvloop.run(_completions(target, count, others, tokens, prompt_tokens))
    texts = {tokens for tokens, _ in answers}
    click.echo(f"{len(answers)} answers: {len(texts)} by tokens, {len(set(answers))} with logprobs")


if __name__ == "__main__":
    main()
