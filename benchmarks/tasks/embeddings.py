"""The throughput of a running server's /v1/embeddings, and of sentence-transformers beside it."""

import base64
import math
import random
import statistics
import time
from functools import cache
from typing import Any

import aiohttp
import click
import msgspec
import numpy as np
import numpy.typing as npt
import requests

from harness.client import Timing
from harness.client_processes import ClientProcesses, client_processes

# Each is one token in the usual vocabularies.
_WORDS = [
    "the",
    "of",
    "and",
    "to",
    "in",
    "is",
    "was",
    "for",
    "on",
    "with",
    "as",
    "by",
    "at",
    "from",
    "that",
    "this",
    "have",
    "not",
    "are",
    "they",
    "which",
    "one",
    "all",
    "were",
    "when",
    "there",
    "can",
    "said",
    "each",
    "time",
    "many",
    "then",
    "them",
    "these",
    "some",
    "would",
    "make",
    "like",
    "into",
    "has",
    "look",
    "two",
    "more",
    "write",
    "number",
    "way",
    "could",
    "people",
    "than",
    "first",
    "water",
    "been",
    "call",
    "who",
    "oil",
    "now",
    "find",
    "long",
    "down",
    "day",
    "did",
    "get",
    "come",
    "made",
    "may",
    "part",
    "over",
    "new",
    "sound",
    "take",
    "only",
    "little",
    "work",
    "know",
    "place",
    "year",
    "live",
    "back",
    "give",
    "most",
    "very",
    "after",
    "thing",
    "name",
    "good",
    "man",
    "think",
    "say",
    "great",
    "where",
    "help",
    "through",
    "much",
    "before",
    "line",
]
_SPECIAL_TOKENS = 2  # at most, around a text
_MIXED_TOKENS = (8, 256)
_MIN_COSINE = 0.999  # the two sides must compute the same thing


class _Item(msgspec.Struct):
    embedding: msgspec.Raw


class _Response(msgspec.Struct):
    data: list[_Item]
    usage: dict[str, Any]


@click.command(context_settings={"show_default": True})
@click.option("--url", default="http://127.0.0.1:3000", help="The server, with or without /v1.")
@click.option("--model", help="The `model` field.")
@click.option(
    "--tokens",
    type=click.IntRange(_SPECIAL_TOKENS + 1),
    help="In each text. By default mixed: from 8 to 256, log-uniformly.",
)
@click.option("--texts", "count", type=click.IntRange(1), default=1024, help="In each run.")
@click.option("--batch", type=click.IntRange(1), default=32, help="Texts in a request or a batch.")
@click.option("--clients", type=click.IntRange(1), default=4, help="Requests in flight.")
@click.option("--processes", type=click.IntRange(1), default=1, help="That share the clients.")
@click.option("--runs", type=click.IntRange(1), default=3, help="After one that warms up.")
@click.option(
    "--sentence-transformers",
    "peer_model",
    metavar="MODEL",
    help="Take turns with this model in process. It gets all of a run's texts in one call.",
)
def main(
    url: str,
    model: str | None,
    tokens: int | None,
    count: int,
    batch: int,
    clients: int,
    processes: int,
    runs: int,
    peer_model: str | None,
) -> None:
    """Embed new random texts in each run, and print input tokens and texts a second.

    Vectors come as base64, as the openai client asks for them.
    """
    url, server_rates, peer_rates = url.rstrip("/").removesuffix("/v1"), [], []
    if peer_model:
        _check_agreement(url, model, peer_model)
    with client_processes(processes) as pool:
        for run in range(runs + 1):
            texts = _random_texts(count, tokens)
            bodies = [_body(texts[at : at + batch], model) for at in range(0, count, batch)]
            total, seconds = _time_server(pool, url, bodies, clients, count)
            line = f"server {total / seconds:,.0f} tok/s, {count / seconds:,.1f} texts/s"
            server_rates.append(total / seconds)
            if peer_model:
                started_at = time.perf_counter()
                _encode(peer_model, texts, batch)
                peer_rates.append(total / (time.perf_counter() - started_at))
                line += f"; sentence-transformers {peer_rates[-1]:,.0f} tok/s"
            click.echo(f"{f'run {run}' if run else 'warm-up'}: {line}")
    median = statistics.median(server_rates[1:])
    click.echo(f"median: {median:,.0f} tok/s, with {total / count:.0f} tokens a text")
    if peer_model:
        click.echo(f"{median / statistics.median(peer_rates[1:]):.2f} times sentence-transformers")


def _random_texts(count: int, tokens: int | None) -> list[str]:
    """Only the lengths are seeded, so no run finds its texts in the server's cache."""
    lengths, logs = random.Random(0), [math.log(limit) for limit in _MIXED_TOKENS]
    counts = (tokens or round(math.exp(lengths.uniform(*logs))) for _ in range(count))
    return [" ".join(random.choices(_WORDS, k=one - _SPECIAL_TOKENS)) for one in counts]


def _body(texts: list[str], model: str | None) -> bytes:
    named = {"model": model} if model else {}
    return msgspec.json.encode({"input": texts, "encoding_format": "base64", **named})


def _time_server(
    pool: ClientProcesses, url: str, bodies: list[bytes], clients: int, count: int
) -> tuple[int, float]:
    """The tokens that the server counted, and the seconds."""
    pool.prepare(url, [[body] for body in bodies], clients, _embed)
    run = pool.run()
    timings = [timing for of_client in run.timings.values() for timing in of_client]
    if (vectors := sum(len(timing.arrivals) for timing in timings)) != count:
        raise click.ClickException(f"{vectors} vectors came for {count} texts")
    return sum(timing.prompt_tokens for timing in timings), run.ended_at - run.started_at


async def _embed(session: aiohttp.ClientSession, url: str, body: bytes) -> Timing:
    """Each vector counts as an arrival."""
    sent_at, headers = time.perf_counter(), {"Content-Type": "application/json"}
    async with session.post(f"{url}/v1/embeddings", data=body, headers=headers) as response:
        if response.status != 200:
            raise click.ClickException(f"HTTP {response.status}: {await response.text()}")
        answer = msgspec.json.decode(await response.read(), type=_Response)
    arrivals = [time.perf_counter()] * len(answer.data)
    return Timing(sent_at, arrivals, prompt_tokens=answer.usage["prompt_tokens"])


@cache
def _load(name: str) -> Any:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name)


def _encode(name: str, texts: list[str], batch: int) -> npt.NDArray[np.float32]:
    return np.asarray(_load(name).encode(texts, batch_size=batch, normalize_embeddings=True))


def _check_agreement(url: str, model: str | None, peer_model: str) -> None:
    texts, headers = _random_texts(8, None), {"Content-Type": "application/json"}
    try:
        response = requests.post(f"{url}/v1/embeddings", _body(texts, model), headers=headers)
        response.raise_for_status()
    except requests.RequestException as error:
        raise click.ClickException(f"{url}: {error}") from error
    raw = b"".join(base64.b64decode(item["embedding"]) for item in response.json()["data"])
    ours, theirs = np.frombuffer(raw, "<f4").reshape(len(texts), -1), _encode(peer_model, texts, 8)
    if ours.shape != theirs.shape:
        raise click.ClickException(f"the server's vectors are not as wide as those of {peer_model}")
    cosine = ((ours * theirs).sum(1) / np.linalg.norm(ours, axis=1)).min()
    if not cosine >= _MIN_COSINE:
        raise click.ClickException(f"the server and {peer_model} differ: a cosine is {cosine:.4f}")
    click.echo(f"lowest cosine with sentence-transformers: {cosine:.6f}")


if __name__ == "__main__":
    main()
