"""Transcribes a recording of any length: its parts are cut as it is decoded, and run as a batch."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from outrider_router.engine.async_engine import AsyncEngine
from outrider_router.engine.transcription.repairs import PartTranscriber
from outrider_router.engine.transcription.telemetry import observe_transcription
from outrider_router.engine.transcription.transcript import (
    IncompleteSpan,
    Transcript,
    TranscriptionRequest,
)
from outrider_router.engine.transcription.whisper_runner import WhisperRunner
from outrider_router.engine.transcription.whisper_tokens import WhisperTokens
from outrider_router.errors import UnavailableError
from outrider_router.inputs.audio.cutting import AudioCutter, AudioPart
from outrider_router.inputs.audio.decoding import SAMPLE_RATE, AudioFile
from outrider_router.telemetry.request_context import current_request_context
from outrider_runtime.config import OutriderConfig

_Result = TypeVar("_Result")
_PartQueue = asyncio.Queue[asyncio.Task[Transcript] | None]  # in the recording's order, then None

# In flight, in equal shares for the open recordings. A part holds about 4 MB.
_MAX_PARTS = 256
_MAX_PARTS_OF_A_RECORDING = 128


class Transcriber:
    """The parts of a recording are one client's requests to the scheduler, which shares fairly.

    transcript = await Transcriber(engine, folder, config).transcribe(TranscriptionRequest(file))
    """

    def __init__(self, engine: AsyncEngine, folder: Path, config: OutriderConfig) -> None:
        self.tokens = WhisperTokens(folder, engine.tokenizer)
        self._engine = engine
        self._max_seconds = config.multimodal.max_audio_seconds
        self._threads = ThreadPoolExecutor(config.request.validation_workers, "audio")
        self._open_recordings = 0

    async def transcribe(
        self,
        request: TranscriptionRequest,
        on_part: Callable[[Transcript], Awaitable[None]] | None = None,
    ) -> Transcript:
        """`on_part` gets each part's final text, in order. Cancelling this aborts all the parts."""
        engine, context, transcript = self._engine, current_request_context(), Transcript()
        with engine.count_request():
            encode = partial(self.tokens.prompt_ids, request.prompt, engine.limits.max_total_tokens)
            prompt_ids = await self._in_thread(encode) if request.prompt else encode()
            runner = WhisperRunner(engine, self.tokens, request, prompt_ids)
            file, queue = AudioFile(request.file, self._max_seconds), _PartQueue()
            self._open_recordings += 1
            try:
                with observe_transcription(context, request, transcript, runner):
                    async with asyncio.TaskGroup() as tasks:
                        reading = tasks.create_task(
                            self._start_parts(request, file, runner, tasks, queue)
                        )
                        while (task := await queue.get()) is not None:
                            transcript.extend(finished := await task)
                            if on_part is not None:
                                await on_part(finished)
                    transcript.seconds = reading.result()
                    transcript.language = runner.language or transcript.language
                    damaged = [IncompleteSpan(time, time, "damaged") for time in file.damaged_at]
                    transcript.incomplete = sorted(transcript.incomplete + damaged)
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
            finally:
                self._open_recordings -= 1
        return transcript

    async def _start_parts(
        self,
        request: TranscriptionRequest,
        file: AudioFile,
        runner: WhisperRunner,
        tasks: asyncio.TaskGroup,
        queue: _PartQueue,
    ) -> float:
        """Returns the recording's length."""
        cutter = AudioCutter(file.samples(), self._engine.info.encoder.audio_samples)
        with current_request_context().trace.span("decode_audio"):
            part = await self._in_thread(cutter.step)
            if not cutter.is_finished:
                steps = file.check_length()
                while await self._in_thread(lambda: next(steps, False)) is not False:
                    pass
        running: set[asyncio.Task[Transcript]] = set()
        progress, started = runner.progress, 0
        while True:
            if part is not None:
                task = tasks.create_task(_transcribe_part(part, request, runner))
                running.add(task)
                task.add_done_callback(running.discard)
                task.add_done_callback(lambda _: progress.set())
                queue.put_nowait(task)
                started += 1
            if cutter.is_finished:
                break
            part = await self._in_thread(cutter.step)
            while len(running) >= self._allowed_parts(request, runner, started - len(running)):
                progress.clear()
                await progress.wait()
        queue.put_nowait(None)
        return cutter.sample_count / SAMPLE_RATE

    def _allowed_parts(
        self, request: TranscriptionRequest, runner: WhisperRunner, finished: int
    ) -> int:
        """A batch's parts end together, so a stream begins with one part, and doubles them."""
        if runner.is_detecting:
            return 1
        share = min(max(_MAX_PARTS // self._open_recordings, 1), _MAX_PARTS_OF_A_RECORDING)
        return min(share, 1 + finished) if request.is_stream else share

    async def _in_thread(self, work: Callable[[], _Result]) -> _Result:
        if self._engine.shutdown_reason is not None:
            raise UnavailableError(self._engine.shutdown_reason)
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)


async def _transcribe_part(
    part: AudioPart, request: TranscriptionRequest, runner: WhisperRunner
) -> Transcript:
    if request.fixed_tokens is None:
        return await PartTranscriber(runner.run, request.temperature).transcribe(part)
    run = await runner.run(part, request.temperature)
    return Transcript(run.segments, language=run.language)
