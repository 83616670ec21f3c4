"""What a transcription tells telemetry: one report for the recording, and none for its parts."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from outrider_router.engine import span_messages
from outrider_router.engine.request_output import RequestTimes
from outrider_router.engine.transcription.transcript import Transcript, TranscriptionRequest
from outrider_router.engine.transcription.whisper_runner import WhisperRunner
from outrider_router.outputs.chat_events import Text
from outrider_router.telemetry import metrics
from outrider_router.telemetry.content import Content
from outrider_router.telemetry.request_context import RequestContext
from outrider_router.telemetry.spans import SpanSettings

log = logging.getLogger(__name__)


@contextmanager
def observe_transcription(
    context: RequestContext,
    request: TranscriptionRequest,
    transcript: Transcript,
    runner: WhisperRunner,
) -> Iterator[None]:
    """`transcript` is filled within the block."""
    received_at = time.perf_counter()
    try:
        yield
    finally:
        attributes = {
            "gen_ai.request.temperature": request.temperature,
            "outrider.audio.seconds": transcript.seconds or None,
            "outrider.audio.language": transcript.language,
            "outrider.audio.model_runs": runner.count,
        }
        times = _times(received_at, runner, context.usage.output_tokens)
        context.engine_report = _Report(times, attributes, request.prompt, transcript)
    metrics.AUDIO_SECONDS.inc(transcript.seconds)
    metrics.INCOMPLETE_AUDIO_SECONDS.inc(sum(s.end - s.start for s in transcript.incomplete))
    # Any music or cough is `no_speech`, which is no cause for a warning.
    if reasons := sorted({span.reason for span in transcript.incomplete} - {"no_speech"}):
        log.warning("request %s may lack words: %s", context.request_id, ", ".join(reasons))


def _times(received_at: float, runner: WhisperRunner, output_tokens: int) -> RequestTimes:
    """Validation and the queue end when they do for the first part."""
    now, first = time.perf_counter(), runner.first_output
    queued_at = first.queued_at if first else now
    scheduled_at = min(first.outputs[0].scheduled_at, now) if first else now
    return RequestTimes(
        total_time=now - received_at,
        validation_time=queued_at - received_at,
        queue_time=scheduled_at - queued_at,
        inference_time=now - scheduled_at,
        time_per_token=(now - scheduled_at) / max(output_tokens, 1),
    )


@dataclass(frozen=True)
class _Report:
    times: RequestTimes
    attributes: dict[str, Any]
    prompt: str
    transcript: Transcript

    def durations(self) -> Sequence[float]:
        return self.times

    def span_attributes(self, settings: SpanSettings) -> dict[str, Any]:
        return self.attributes | {"gen_ai.response.model": settings.model_name}

    def content(self, *, with_prompts: bool) -> Content:
        """The audio is never exported."""
        reason = "stop" if self.transcript.seconds else "error"
        output = span_messages.output_message([Text(self.transcript.text)], reason)
        prompts = [span_messages.prompt_message(self.prompt)] if self.prompt else []
        return {"gen_ai.input.messages": prompts, "gen_ai.output.messages": [output]}
