"""Times streamed requests to an OpenAI-compatible /v1/completions."""

import time
from dataclasses import dataclass
from typing import Any

import aiohttp
import click
import msgspec

# Tokens that are special or part of a character have no text of their own, but they are few.
_CHARACTERS_PER_TOKEN_AT_LEAST = 0.5


class _Choice(msgspec.Struct):
    text: str = ""


class _Usage(msgspec.Struct):
    completion_tokens: int


class _Event(msgspec.Struct):
    choices: tuple[_Choice, ...] = ()
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode


@dataclass
class Timing:
    sent_at: float
    arrivals: list[float]  # of each event with a choice
    characters: int = 0
    output_tokens: int | None = None


async def stream(session: aiohttp.ClientSession, url: str, body: bytes) -> Timing:
    timing = Timing(time.perf_counter(), [])
    headers = {"Content-Type": "application/json"}
    async with session.post(f"{url}/v1/completions", data=body, headers=headers) as response:
        if response.status != 200:
            raise click.ClickException(f"HTTP {response.status}: {await response.text()}")
        unfinished = b""
        async for chunk in response.content.iter_any():
            now = time.perf_counter()
            *lines, unfinished = (unfinished + chunk).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    _record(timing, _decode(line[5:]), now)
    return timing


def _record(timing: Timing, event: _Event, now: float) -> None:
    if event.error:
        raise click.ClickException(f"the stream failed: {event.error}")
    if event.choices:
        timing.arrivals.append(now)
        timing.characters += len(event.choices[0].text)
    if event.usage:
        timing.output_tokens = event.usage.completion_tokens


def check_complete(timings: list[Timing], output_tokens: list[int]) -> None:
    """A server that stops early, or streams no text, has skipped work that we mean to time."""
    for timing, expected in zip(timings, output_tokens, strict=True):
        if timing.output_tokens != expected:
            raise click.ClickException(
                f"asked for {expected} tokens, and the usage says {timing.output_tokens}"
            )
    characters = sum(timing.characters for timing in timings)
    if characters < _CHARACTERS_PER_TOKEN_AT_LEAST * sum(output_tokens):
        raise click.ClickException(
            f"only {characters} characters came for {sum(output_tokens)} tokens; "
            "does the tokenizer cover the model's vocabulary?"
        )
