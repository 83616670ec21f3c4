"""Runs the model once on a part, and reads its output."""

import asyncio
import math
import zlib
from dataclasses import replace
from typing import NamedTuple

from outrider_proto import generate_pb2 as pb
from outrider_router.engine.async_engine import AsyncEngine
from outrider_router.engine.request_output import CompletionOutput, RequestOutput
from outrider_router.engine.transcription.transcript import Segment, TranscriptionRequest
from outrider_router.engine.transcription.whisper_tokens import WhisperTokens
from outrider_router.inputs.audio.cutting import AudioPart
from outrider_router.inputs.generate_request import GenerateRequest
from outrider_router.outputs.detokenizer import FinishReason, OutputToken
from outrider_router.outputs.repetition import RepetitionLimit

# The thresholds of Whisper's paper (Radford et al., 2022, section 4.5).
_MAX_NO_SPEECH = 0.6
_MIN_LOGPROB = -1.0
_MAX_COMPRESSION_RATIO = 2.4

_LOOP = RepetitionLimit(min_size=1, max_size=12, min_count=16)
_MIN_LANGUAGE_PROBABILITY = 0.5
_MAX_DETECTIONS = 3


class ModelRun(NamedTuple):
    """What the model made of a part."""

    segments: list[Segment]
    language: str
    doubts_speech: bool  # the no-speech probability is high
    doubts_text: bool  # the tokens' logprobs are low
    loops: bool  # it repeated itself, or did not end
    is_unclosed: bool  # its last text has no timestamp to say how far it got
    announces_more: bool  # it says that speech follows, which it has left out

    @property
    def token_count(self) -> int:
        """Of its text."""
        return sum(len(segment.token_ids) for segment in self.segments)


class WhisperRunner:
    """For one recording. The first part with clear speech sets the language of the later ones."""

    def __init__(
        self,
        engine: AsyncEngine,
        tokens: WhisperTokens,
        request: TranscriptionRequest,
        prompt_ids: list[int],
    ) -> None:
        self.language = tokens.language_code(request.language)
        self.progress = asyncio.Event()  # set whenever a part's language has been detected
        self.count = 0
        self.first_output: RequestOutput | None = None
        tokens.rules(request.task, self.language)  # refuses a task before any audio is read
        self._engine, self._tokens, self._request = engine, tokens, request
        self._detections = 0
        self._template = GenerateRequest(
            [prompt_ids],
            pb.Sampling(),
            # A fixed seed for retries, so that a greedy request always gets the same text.
            seed=0 if request.seed is None and not request.temperature else request.seed,
            ignore_eos=request.fixed_tokens is not None,
            repetition=None if request.fixed_tokens else _LOOP,
            cache_salt=request.cache_salt,
            priority=request.priority,
            model=request.model,
        )

    @property
    def is_detecting(self) -> bool:
        """Whether later parts wait for the language. If it stays unclear, each has its own."""
        return self.language is None and self._detections < _MAX_DETECTIONS

    async def run(
        self, part: AudioPart, temperature: float, language: str | None = None
    ) -> ModelRun:
        language = language or self.language
        rules = self._tokens.rules(self._request.task, language)
        prefix_length = rules.detects_language + len(rules.prefix_ids)
        request = replace(
            self._template,
            sampling=pb.Sampling(temperature=temperature, whisper=rules),
            audio=[part.pcm()],
        )
        if fixed := self._request.fixed_tokens:
            count = prefix_length + fixed
            request = replace(request, max_new_tokens=count, required_new_tokens=count)
        async with self._engine.generate(request) as output:
            self.first_output = self.first_output or output
            self.count += 1
            (_, first), *_ = await output.output_queue.take()
            language = language or self._detect(first)
            while not output.finished:
                await output.output_queue.take()
        return self._read(part, output.outputs[0], prefix_length, language)

    def _detect(self, first: OutputToken) -> str:
        language = self._tokens.language_of(first.id)
        self._detections += 1
        is_clear = (
            _no_speech_probability(first) <= _MAX_NO_SPEECH
            and math.exp(first.logprob) >= _MIN_LANGUAGE_PROBABILITY
        )
        if is_clear:
            self.language = self.language or language
        self.progress.set()
        return language

    def _read(
        self, part: AudioPart, output: CompletionOutput, prefix_length: int, language: str
    ) -> ModelRun:
        tokens = output.tokens[prefix_length:]
        has_ended = output.tokens[-1].finish is FinishReason.EOS
        token_ids = [token.id for token in tokens[: len(tokens) - has_ended]]
        texts = list(self._tokens.timed_texts(token_ids))
        text = "".join(one.text for one in texts).encode()
        ratio = len(text) / len(zlib.compress(text))
        logprob = sum(token.logprob for token in tokens) / max(len(tokens), 1)
        no_speech = _no_speech_probability(output.tokens[0])
        of_the_run = (part.start, round(output.sampling.temperature, 6), logprob, ratio, no_speech)

        def clock(time: float | None) -> float:
            return round(part.start + min(math.inf if time is None else time, part.seconds), 3)

        return ModelRun(
            [
                Segment(clock(t.start), clock(t.end), t.text, t.token_ids, *of_the_run)
                for t in texts
            ],
            language,
            doubts_speech=no_speech > _MAX_NO_SPEECH,
            doubts_text=logprob < _MIN_LOGPROB,
            loops=not has_ended or ratio > _MAX_COMPRESSION_RATIO,
            is_unclosed=bool(texts) and texts[-1].end is None,
            announces_more=self._tokens.announces_more(token_ids),
        )


def _no_speech_probability(first: OutputToken) -> float:
    assert first.top is not None
    return math.exp(first.top.logprobs[0])
