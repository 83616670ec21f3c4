"""Transcribes one part, and runs the model again wherever its output loops or leaves out speech.

Whisper's timestamps can be half a second off. So an output is joined to another only in a pause;
where there is none, it is dropped, and the two halves of its part are transcribed anew.
No score tells all speech from all other sound, so sound that gets no text is always reported.
"""

from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

from outrider_router.engine.transcription.transcript import IncompleteSpan, Transcript
from outrider_router.engine.transcription.whisper_runner import ModelRun
from outrider_router.inputs.audio.cutting import AudioPart

RunModel = Callable[[AudioPart, float, str | None], Awaitable[ModelRun]]  # temperature, language

_MAX_DEPTH = 3
_MIN_SPLIT_SECONDS = 6.0
_RETRY_TEMPERATURES = (0.4, 0.8)
_TIMESTAMP_ERROR_SECONDS = 0.5
_MIN_GAP_SECONDS = 0.6  # of sound that no segment covers; less may be a breath
_MIN_TOKENS_PER_SECOND = 1.0  # of sound; speech has three or more
# For a knock, the model writes "you" with good logprobs. Its no-speech probability was then 0.85
# or more, and for a spoken word at most 0.67, in whisper-tiny and whisper-base.
_MAX_SHORT_TEXT_TOKENS = 4
_MAX_NO_SPEECH_OF_SHORT_TEXT = 0.8


class _Gap(NamedTuple):
    """Sound before the segment at this place, or after the last."""

    place: int
    part: AudioPart
    is_announced: bool
    lies_between_pauses: bool


class PartTranscriber:
    """Repairs are few, so each waits for the one before it."""

    def __init__(self, run_model: RunModel, temperature: float) -> None:
        self._run_model, self._temperature = run_model, temperature

    async def transcribe(
        self, part: AudioPart, language: str | None = None, depth: int = 0
    ) -> Transcript:
        run = await self._run_model(part, self._temperature, language)
        if _is_no_speech(part, run):
            return Transcript(incomplete=[_rejected(part, run)])
        return await self._repair(part, run, depth)

    async def _repair(self, part: AudioPart, run: ModelRun, depth: int) -> Transcript:
        may_split = depth < _MAX_DEPTH and part.seconds >= _MIN_SPLIT_SECONDS
        if may_split and (run.loops or run.is_unclosed or not run.segments):
            return await self._in_halves(part, run.language, depth)
        if run.loops and (run := await self._with_noise(part, run)).loops:
            span = IncompleteSpan(part.start, part.end, "repetition")
            return Transcript(run.segments, [span], run.language)
        if not run.segments:  # yet the model is sure of speech
            return Transcript(incomplete=[IncompleteSpan(part.start, part.end, "no_text")])
        transcript, done = Transcript(language=run.language), 0
        for gap in _gaps(part, run):
            if depth == _MAX_DEPTH:
                transcript.incomplete.append(
                    IncompleteSpan(gap.part.start, gap.part.end, "no_text")
                )
                continue
            found = await self._run_model(gap.part, self._temperature, run.language)
            is_doubtful = (
                found.doubts_speech
                or not found.segments
                or (found.doubts_text and _is_sparse(gap.part, found))
            )
            if _is_no_speech(gap.part, found) or (is_doubtful and not gap.is_announced):
                transcript.incomplete.append(_rejected(gap.part, found))
                continue
            if may_split and not gap.lies_between_pauses:
                return await self._in_halves(part, run.language, depth)
            transcript.segments += run.segments[done : gap.place]
            transcript.extend(await self._repair(gap.part, found, depth + 1))
            done = gap.place
        transcript.segments += run.segments[done:]
        return transcript

    async def _in_halves(self, part: AudioPart, language: str, depth: int) -> Transcript:
        transcript = Transcript()
        for half in part.halves():
            transcript.extend(await self.transcribe(half, language, depth + 1))
        return transcript

    async def _with_noise(self, part: AudioPart, looping: ModelRun) -> ModelRun:
        """The first run at a higher temperature that does not loop, if there is one."""
        for temperature in _RETRY_TEMPERATURES:
            run = await self._run_model(part, max(temperature, self._temperature), looping.language)
            if run.segments and not run.loops:
                return run
        return looping


def _is_no_speech(part: AudioPart, run: ModelRun) -> bool:
    """High logprobs prove nothing of a loop, or of a lone "Thank you." for a whole tune."""
    if not run.segments:
        return run.doubts_speech or run.doubts_text
    if (
        run.token_count <= _MAX_SHORT_TEXT_TOKENS
        and run.segments[0].no_speech_probability > _MAX_NO_SPEECH_OF_SHORT_TEXT
    ):
        return True
    return run.doubts_speech and (run.doubts_text or run.loops or _is_sparse(part, run))


def _is_sparse(part: AudioPart, run: ModelRun) -> bool:
    return run.token_count < _MIN_TOKENS_PER_SECOND * part.active_seconds(0, part.seconds)


def _rejected(part: AudioPart, run: ModelRun) -> IncompleteSpan:
    guess = "" if run.loops else Transcript(run.segments).text
    return IncompleteSpan(part.start, part.end, "no_speech", guess)


def _gaps(part: AudioPart, run: ModelRun) -> Iterator[_Gap]:
    segments = run.segments
    for index in range(len(segments) + 1):
        is_last = index == len(segments)
        start = segments[index - 1].end - part.start if index else 0
        end = part.seconds if is_last else segments[index].start - part.start
        is_announced = is_last and run.announces_more
        error = _TIMESTAMP_ERROR_SECONDS
        sound = part.active_seconds(start + error, end if is_last else end - error)
        if not (is_announced or sound >= _MIN_GAP_SECONDS):
            continue
        first, is_paused = part.cut_near(start) if index else (0, True)
        last, resumes_after_pause = (part.frame_count, True) if is_last else part.cut_near(end)
        if (gap := part.between(first, last).trimmed()) is not None:
            yield _Gap(index, gap, is_announced, is_paused and resumes_after_pause)
