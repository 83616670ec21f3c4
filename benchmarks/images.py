"""Measures a vision model over streamed /v1/chat/completions. See docs/benchmarks.md."""

import asyncio
import base64
import secrets
import statistics
import time
from collections.abc import Callable
from io import BytesIO
from typing import Any

import click
import numpy as np
import uvloop
from PIL import Image

from harness.client import Target, Timing, open_session, stream, with_target
from pause import beside_streams

Messages = list[dict[str, Any]]
Peer = Callable[[str], tuple[int, float]]  # from a photo to its prompt's tokens, and the seconds


def _photo(side: int) -> str:
    """A JPEG of about a photo's size. Unseeded, so that no run finds it in the server's cache."""
    rng = np.random.default_rng()
    colours = Image.fromarray(rng.integers(24, 232, (12, 12, 3), np.uint8)).resize((side, side))
    grain = rng.integers(0, 24, (side, side, 1), np.uint8)
    Image.fromarray(np.asarray(colours) // 8 * 7 + grain).save(
        file := BytesIO(), "JPEG", quality=85
    )
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _messages(photo: str, prefix: str = "") -> Messages:
    parts = [
        {"type": "text", "text": prefix},
        {"type": "image_url", "image_url": {"url": photo}},
        {
            "type": "text",
            "text": f"{secrets.randbelow(10**6)}: what is at the top of this picture?",
        },
    ]
    return [{"role": "user", "content": parts}]


def _question(target: Target, photo: str, prefix: str = "") -> bytes:
    return target.encode(1, messages=_messages(photo, prefix))


def _transformers(model_id: str, dtype: str, threads: int) -> Peer:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    torch.set_num_threads(threads)
    processor = AutoProcessor.from_pretrained(model_id)
    model = AutoModelForImageTextToText.from_pretrained(model_id, dtype=dtype)

    def first_token(photo: str) -> tuple[int, float]:
        inputs = processor.apply_chat_template(
            _messages(photo),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        ).to(model.dtype)
        start = time.perf_counter()
        model.generate(**inputs, max_new_tokens=1, do_sample=False)
        return inputs["input_ids"].numel(), time.perf_counter() - start

    return first_token


async def _send(target: Target, *bodies: bytes) -> list[Timing]:
    async with open_session() as session:
        requests = (stream(session, target.url, one, route="chat/completions") for one in bodies)
        return await asyncio.gather(*requests)


async def _measure(
    target: Target,
    peer: Peer | None,
    side: int,
    images: int,
    streams: int,
    stream_tokens: int,
    runs: int,
) -> None:
    ((warm_up,), ms) = await _send(target, _question(target, _photo(side))), []
    click.echo(f"a question about {side} x {side} pixels has {warm_up.prompt_tokens:,} tokens")
    if peer:
        click.echo(f"in transformers it has {peer(_photo(side))[0]:,}")
    peer_ms = []
    for _ in range(runs):
        photo = _photo(side)
        bodies = [_question(target, photo, prefix) for prefix in ("", "", "Look.")]
        ms.append([1000 * (await _send(target, one))[0].ttft_seconds for one in bodies])
        if peer:
            peer_ms.append(1000 * peer(photo)[1])
    cold, cached, encoded = map(statistics.median, zip(*ms, strict=True))
    click.echo(f"first token, cold: {cold:,.1f} ms")
    if peer:
        theirs = statistics.median(peer_ms)
        click.echo(
            f"transformers, from tiles: {theirs:,.1f} ms (we take {cold / theirs:.2f} of it)"
        )
    click.echo(f"a second question: {cached:,.1f} ms ({cold / cached:.1f}x sooner)")
    click.echo(f"the same picture after other text: {encoded:,.1f} ms")

    photos = [_photo(side) for _ in range(images)]
    for name in ("cold", "cached") if images else ():
        bodies = [_question(target, photo) for photo in photos]
        start = time.perf_counter()
        await _send(target, *bodies)
        click.echo(
            f"{images} at once, {name}: {images / (time.perf_counter() - start):,.2f} a second"
        )

    if streams:
        bodies = [_question(target, _photo(side)) for _ in range(max(images // 8, 1))]
        _, gaps = await beside_streams(
            target, lambda: _send(target, *bodies), streams, stream_tokens
        )
        p99, longest = 1000 * np.percentile(gaps, [99, 100])
        click.echo(f"streams' gaps beside {len(bodies)}: p99 {p99:,.1f} ms, longest {longest:,.1f}")


@click.command(context_settings={"show_default": True})
@with_target
@click.option("--side", type=click.IntRange(1), default=1000, help="In pixels.")
@click.option("--images", type=click.IntRange(0), default=64, help="To send at once.")
@click.option("--streams", type=click.IntRange(0), default=16, help="To run beside some.")
@click.option("--stream-tokens", type=click.IntRange(2), default=256)
@click.option("--runs", type=click.IntRange(1), default=5, help="A first token is their median.")
@click.option(
    "--transformers", "model_id", help="A model to run on the CPU, in turns with the server."
)
@click.option("--dtype", default="bfloat16", help="transformers'. Give the server the same.")
@click.option("--threads", type=click.IntRange(1), default=2, help="transformers'.")
def main(target: Target, model_id: str | None, dtype: str, threads: int, **options: int) -> None:
    """Ask about fresh pictures, and about the same ones again, for one token each."""
    peer = _transformers(model_id, dtype, threads) if model_id else None
    uvloop.run(_measure(target, peer, **options))


if __name__ == "__main__":
    main()
