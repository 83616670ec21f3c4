"""The speed of a running server's /v1/audio/transcriptions, and of faster-whisper beside it."""

import asyncio
import io
import statistics
import time
import wave
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import aiohttp
import click
import numpy as np
import uvloop
from numpy.typing import NDArray

from harness.client import open_session
from outrider_router.inputs.audio.cutting import AudioCutter
from outrider_router.inputs.audio.decoding import SAMPLE_RATE, AudioFile

_CLIP_SAMPLES = 30 * SAMPLE_RATE
_PREFIX_TOKENS = 2  # the language and the task, which the server counts as output

_Clip = NDArray[np.int16]


class _Result(NamedTuple):
    seconds: float
    words: int


def _bursts() -> _Clip:
    """Noise in the rhythm of syllables, since the server skips what is steady."""
    envelope = np.sin(np.arange(_CLIP_SAMPLES) * (4 * np.pi / SAMPLE_RATE)) ** 4
    return np.array(
        np.random.default_rng().uniform(-8000, 8000, len(envelope)) * envelope, np.int16
    )


def _speech(path: Path, count: int) -> list[_Clip]:
    """The recording's first parts, cut at pauses."""
    cutter = AudioCutter(AudioFile(path.read_bytes(), 1 << 30).samples(), _CLIP_SAMPLES)
    clips: list[_Clip] = []
    while len(clips) < count:
        if cutter.is_finished:
            raise click.UsageError(f"{path} has only {len(clips)} clips")
        if part := cutter.step():
            clips.append(np.frombuffer(part.pcm(), np.int16))
    return clips


def _wav(clip: _Clip) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        writer.writeframes(clip.tobytes())
    return file.getvalue()


async def _over_http(url: str, files: list[bytes], tokens: int | None) -> _Result:
    # A new salt, so that no run finds a clip in the server's cache.
    fields = {"language": "en", "cache_salt": str(time.time_ns())}
    if tokens:
        fields |= {"ignore_eos": "true", "max_completion_tokens": str(tokens)}

    async def send(session: aiohttp.ClientSession, file: bytes) -> int:
        form = aiohttp.FormData(fields)
        form.add_field("file", file, filename="clip.wav")
        async with session.post(f"{url}/v1/audio/transcriptions", data=form) as response:
            if response.status != 200:
                raise click.ClickException(await response.text())
            count = int(response.headers["x-generated-tokens"]) - _PREFIX_TOKENS
            if tokens and count != tokens:
                raise click.ClickException(f"a clip got {count} tokens, not {tokens}")
            return len((await response.json())["text"].split())

    async with open_session() as session:
        started_at = time.perf_counter()
        counts = await asyncio.gather(*(send(session, file) for file in files))
        return _Result(time.perf_counter() - started_at, sum(counts))


def _faster_whisper(
    folder: str, dtype: str, threads: int, clips: list[_Clip]
) -> dict[str, Callable[[], _Result]]:
    """Greedy and with timestamps, as the server is, and with no retries."""
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    model = WhisperModel(folder, compute_type=dtype, cpu_threads=threads)
    options = {"language": "en", "beam_size": 1, "temperature": 0.0, "without_timestamps": False}
    floats = [clip.astype(np.float32) / 2**15 for clip in clips]
    ends = np.cumsum([len(clip) for clip in clips]) / SAMPLE_RATE
    spans = [{"start": a, "end": b} for a, b in zip([0.0, *ends[:-1]], ends, strict=True)]

    def one_by_one() -> _Result:
        started_at = time.perf_counter()
        texts = [s.text for clip in floats for s in model.transcribe(clip, **options)[0]]
        return _Result(time.perf_counter() - started_at, len("".join(texts).split()))

    def batched() -> _Result:
        started_at = time.perf_counter()
        segments, _ = BatchedInferencePipeline(model).transcribe(
            np.concatenate(floats), clip_timestamps=spans, batch_size=len(clips), **options
        )
        texts = [segment.text for segment in segments]
        return _Result(time.perf_counter() - started_at, len("".join(texts).split()))

    return {"faster-whisper, one by one": one_by_one, "faster-whisper, batched": batched}


@click.command(context_settings={"show_default": True})
@click.option("--url", default="http://127.0.0.1:3000")
@click.option("--clips", default=64, help="Sent at once, each in a request of its own.")
@click.option("--tokens", default=100, help="For each clip, past EOS. Not with --speech.")
@click.option(
    "--speech",
    type=click.Path(exists=True, path_type=Path),
    help="An English recording to take the clips from, which are then transcribed to their ends.",
)
@click.option(
    "--faster-whisper", "peer", help="A converted model, to run in turns with the server."
)
@click.option("--dtype", default="float32", help="faster-whisper's. Give the server the same.")
@click.option("--threads", default=2, help="faster-whisper's.")
@click.option("--runs", default=3, help="After one to warm up. The median is shown.")
def main(
    url: str,
    clips: int,
    tokens: int,
    speech: Path | None,
    peer: str | None,
    dtype: str,
    threads: int,
    runs: int,
) -> None:
    if peer and not speech:
        raise click.UsageError("--faster-whisper needs --speech")
    samples = _speech(speech, clips) if speech else [_bursts() for _ in range(clips)]
    files, audio_seconds = list(map(_wav, samples)), sum(map(len, samples)) / SAMPLE_RATE
    runners: dict[str, Callable[[], _Result]] = {
        "server": lambda: uvloop.run(_over_http(url, files, None if speech else tokens))
    }
    if peer:
        runners |= _faster_whisper(peer, dtype, threads, samples)
    rounds = [{name: run() for name, run in runners.items()} for _ in range(1 + runs)][1:]
    click.echo(f"{clips} clips, {audio_seconds:,.0f} s of audio")
    for name in runners:
        seconds = statistics.median(one[name].seconds for one in rounds)
        words = f", {rounds[-1][name].words:,} words" if speech else ""
        click.echo(
            f"{name}: {audio_seconds / seconds:,.1f} times real time ({seconds:.2f} s{words})"
        )


if __name__ == "__main__":
    main()
