"""A request to transcribe, and its result, whichever dialect it came in."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class TranscriptionRequest:
    """What `Transcriber.transcribe` takes."""

    file: bytes
    task: Literal["transcribe", "translate"] = "transcribe"
    language: str | None = None  # a code or an English name; by default it is detected
    prompt: str = ""
    temperature: float = 0
    seed: int | None = None
    # For benchmarks: each part gets so many tokens, past EOS, and its output is not checked.
    fixed_tokens: int | None = None
    is_stream: bool = False  # then the first text should come early, at some cost in throughput
    cache_salt: str | None = None
    priority: int = 0
    model: str | None = None


class Segment(NamedTuple):
    """Some text between two timestamps. Times are seconds from the start of the recording."""

    start: float
    end: float
    text: str  # with the space before it, in a language that has spaces
    token_ids: list[int]
    # Those of the model's run that wrote it:
    part_start: float
    temperature: float
    mean_logprob: float
    compression_ratio: float
    no_speech_probability: float


class IncompleteSpan(NamedTuple):
    """A stretch of the recording whose words may be missing from the text."""

    start: float
    end: float
    reason: Literal["no_speech", "no_text", "repetition", "damaged"]
    guess: str = ""  # what the model wrote for it, and was not trusted with


@dataclass
class Transcript:
    """Of a recording, or of one part of it."""

    segments: list[Segment] = field(default_factory=list)
    incomplete: list[IncompleteSpan] = field(default_factory=list)
    language: str | None = None  # its code; None if there was no speech to detect it from
    seconds: float = 0

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).lstrip()

    def extend(self, other: "Transcript") -> None:
        self.segments += other.segments
        self.incomplete += other.incomplete
        self.language = self.language or other.language
