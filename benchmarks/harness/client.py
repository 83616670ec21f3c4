"""Times streamed requests to an OpenAI-compatible server."""

import asyncio
import gc
import json
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import wraps
from itertools import cycle
from typing import Any

import aiohttp
import click
import msgspec

# Tokens that are special or part of a character have no text of their own, but they are few.
_MIN_CHARACTERS_PER_TOKEN = 0.5


class _Choice(msgspec.Struct):
    text: str = ""


class _PromptDetails(msgspec.Struct):
    cached_tokens: int = 0


class _Usage(msgspec.Struct):
    completion_tokens: int
    prompt_tokens: int = 0
    prompt_tokens_details: _PromptDetails | None = None


class _Event(msgspec.Struct):
    choices: tuple[_Choice, ...] = ()
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode


@dataclass(frozen=True)
class Target:
    """A server to measure, and how to build its requests."""

    url: str
    fields: dict[str, Any]  # added to every request
    token_ids: range
    models: Iterator[str] | None = None  # each request takes the next

    def random_prompt(self, length: int) -> list[int]:
        """Unseeded, so that no run finds its prompts in the server's cache."""
        return random.choices(self.token_ids, k=length)

    def body(self, prompt: list[int] | str, output_tokens: int, **more: Any) -> bytes:
        return self.encode(output_tokens, prompt=prompt, **more)

    def encode(self, output_tokens: int, **more: Any) -> bytes:
        fields = {
            "max_tokens": output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        named = {"model": next(self.models)} if self.models else {}
        return msgspec.json.encode(fields | named | more | self.fields)


def with_target(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a click command the options that make its `target`."""

    @click.option("--url", default="http://127.0.0.1:3000", help="The server, with or without /v1.")
    @click.option("--model", help="The `model` field. Requests take turns at a list: a,b,c.")
    @click.option("--max-token-id", type=click.IntRange(200), default=30_000, help="In prompts.")
    @click.option(
        "--extra-body", type=json.loads, default="{}", metavar="JSON", help="More fields."
    )
    @wraps(command)
    def run(
        url: str, model: str | None, max_token_id: int, extra_body: object, **others: Any
    ) -> None:
        if not isinstance(extra_body, dict):
            raise click.UsageError("--extra-body must be a JSON object")
        models = cycle(model.split(",")) if model else None
        # The lowest ids are special tokens in many vocabularies.
        token_ids = range(100, max_token_id + 1)
        target = Target(url.rstrip("/").removesuffix("/v1"), extra_body, token_ids, models)
        gc.freeze()  # collecting what the imports made would look like a pause of the server
        try:
            command(target=target, **others)
        except aiohttp.ClientError as error:
            raise click.ClickException(f"{url}: {error}") from error

    return run


def open_session() -> aiohttp.ClientSession:
    # A connection for each request: llama-server closes one after a stream, without notice.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(sock_read=600))


@dataclass
class Timing:
    """What the client saw of one streamed request."""

    sent_at: float
    arrivals: list[float]  # of each event with a choice
    text: str = ""
    output_tokens: int | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0

    @property
    def ttft_seconds(self) -> float:
        return self.arrivals[0] - self.sent_at


async def stream(
    session: aiohttp.ClientSession,
    url: str,
    body: bytes,
    started: asyncio.Event | None = None,
    route: str = "completions",
) -> Timing:
    timing = Timing(time.perf_counter(), [])
    headers = {"Content-Type": "application/json"}
    async with session.post(f"{url}/v1/{route}", data=body, headers=headers) as response:
        if response.status != 200:
            raise click.ClickException(f"HTTP {response.status}: {await response.text()}")
        unfinished = b""
        async for chunk in response.content.iter_any():
            now = time.perf_counter()
            if started is not None:
                started.set()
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
        timing.text += event.choices[0].text
    if event.usage:
        timing.output_tokens = event.usage.completion_tokens
        timing.prompt_tokens = event.usage.prompt_tokens
        timing.cached_tokens = (event.usage.prompt_tokens_details or _PromptDetails()).cached_tokens


def check_complete(timings: list[Timing], output_tokens: list[int]) -> None:
    """A server that stops early, or streams no text, has skipped work that we mean to time."""
    for timing, expected in zip(timings, output_tokens, strict=True):
        if timing.output_tokens != expected:
            raise click.ClickException(
                f"asked for {expected} tokens, and the usage says {timing.output_tokens}"
            )
    characters = sum(len(timing.text) for timing in timings)
    if characters < _MIN_CHARACTERS_PER_TOKEN * sum(output_tokens):
        raise click.ClickException(
            f"only {characters} characters came for {sum(output_tokens)} tokens; "
            "does the tokenizer cover the model's vocabulary?"
        )
