"""Writes a transcript in each `response_format`, as stream events, and for the Hub's client."""

import html
import math
import re
from collections.abc import Iterator
from typing import Any

from fastapi import Response

from outrider_router.api.generation import json_response
from outrider_router.engine.transcription.transcript import IncompleteSpan, Segment, Transcript

_Json = dict[str, Any]

_SEEKS_PER_SECOND = 100  # OpenAI's `seek` counts log-mel frames
_MAX_LISTED_IN_HEADER = 100


def openai_response(
    transcript: Transcript, response_format: str, task: str, language_name: str
) -> Response:
    """`language_name` is of the text."""
    headers = _headers(transcript)
    if response_format == "text":
        return Response(transcript.text + "\n", headers=headers, media_type="text/plain")
    if response_format == "srt":
        return Response(_srt(transcript), headers=headers, media_type="text/plain")
    if response_format == "vtt":
        return Response(_vtt(transcript), headers=headers, media_type="text/vtt")
    body = _text(transcript) | {
        "usage": {"type": "duration", "seconds": math.ceil(transcript.seconds)}
    }
    if response_format == "verbose_json":
        segments = [_segment(*numbered) for numbered in enumerate(transcript.segments)]
        about = {"task": task, "language": language_name, "duration": transcript.seconds}
        body = about | body | {"segments": segments}
    return json_response(body, headers)


def hub_response(transcript: Transcript, *, with_chunks: bool) -> Response:
    body = _text(transcript)
    if with_chunks:
        body["chunks"] = [
            {"text": s.text, "timestamp": [s.start, s.end]} for s in transcript.segments
        ]
    return json_response(body, _headers(transcript))


def delta_events(part: Transcript, *, is_first: bool) -> Iterator[_Json]:
    """Joined, the deltas of all parts are the whole text."""
    for number, segment in enumerate(part.segments):
        delta = segment.text.lstrip() if is_first and not number else segment.text
        yield {"type": "transcript.text.delta", "delta": delta}


def done_event(transcript: Transcript) -> _Json:
    languages = [{"code": transcript.language}] if transcript.language else []
    return {"type": "transcript.text.done", **_text(transcript), "languages": languages}


def _text(transcript: Transcript) -> _Json:
    incomplete = [_incomplete(span) for span in transcript.incomplete]
    return {"text": transcript.text} | ({"incomplete": incomplete} if incomplete else {})


def _incomplete(span: IncompleteSpan) -> _Json:
    fields = {"start": span.start, "end": span.end, "reason": span.reason}
    return fields | ({"guess": span.guess} if span.guess else {})


def _headers(transcript: Transcript) -> dict[str, str]:
    spans = [f"{span.start}-{span.end}" for span in transcript.incomplete[:_MAX_LISTED_IN_HEADER]]
    return {"x-incomplete-audio": ",".join(spans)} if spans else {}


def _segment(number: int, segment: Segment) -> _Json:
    return {
        "id": number,
        "seek": round(segment.part_start * _SEEKS_PER_SECOND),
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "tokens": segment.token_ids,
        "temperature": segment.temperature,
        "avg_logprob": segment.mean_logprob,
        "compression_ratio": segment.compression_ratio,
        "no_speech_prob": segment.no_speech_probability,
    }


def _srt(transcript: Transcript) -> str:
    """SubRip has no escapes, so only what would read as a cue's times is changed."""
    return "".join(
        f"{number}\n{_times(segment, ',')}\n{re.sub('--+>', '->', _line(segment))}\n\n"
        for number, segment in enumerate(transcript.segments, 1)
    )


def _vtt(transcript: Transcript) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{_times(segment, '.')}\n{html.escape(_line(segment), quote=False)}\n\n"
        for segment in transcript.segments
    )


def _line(segment: Segment) -> str:
    return " ".join(segment.text.split())  # a blank line would end the cue


def _times(segment: Segment, decimal_mark: str) -> str:
    def clock(time: float) -> str:
        seconds, millis = divmod(round(time * 1000), 1000)
        minutes, seconds = divmod(seconds, 60)
        return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}{decimal_mark}{millis:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
